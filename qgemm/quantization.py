"""`quantize` and `dequantize`: between wide tensors and low-precision elements with scales."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qgemm.runtime.modes import involves_torch
from qgemm.runtime.quantize import (
    check_dequantize,
    launch_dequantize,
    launch_quantize,
    run_quantize,
    with_k_last,
)


def quantize(
    x: Tensor,
    scale: str,
    dtype: torch.dtype | str,
    axis: int = -1,
    *,
    rounding: str = "ceil",
    cu_seqlens: Tensor | None = None,
    index: Tensor | None = None,
    scale_layout: str = "plain",
    cu_rows: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`(values, scales)`, and for "nvfp4" also its global scale. `axis` is the K axis.

    Values round to nearest even and saturate. They come back contiguous along K, as kernels want
    them. With `cu_seqlens`, blocks restart at each group; `index` gathers along K first.
    `scale_layout="blocked"` gives MX or NVFP4 scales in 128x4 tiles; for the `a` of a product with
    `varlen="m"`, `cu_rows` then takes its offsets. A backward pass through the results raises.
    """
    arguments = x, scale, dtype, axis, rounding, cu_seqlens, index, scale_layout, cu_rows
    if is_dynamo_compiling() or involves_torch((x, cu_seqlens, index, cu_rows)):
        from qgemm.torch.quantizing import tracked_quantize

        return tracked_quantize(*arguments)
    return run_quantize(*arguments, launch=launch_quantize)


def dequantize(
    values: Tensor,
    scales: Tensor,
    scale: str,
    dtype: torch.dtype | str | None = None,
    axis: int = -1,
    *,
    global_scale: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale_layout: str = "plain",
    cu_rows: Tensor | None = None,
) -> Tensor:
    """Undoes `quantize`, to fp32. `dtype` is needed only for elements packed in uint8."""
    arguments = values, scales, scale, dtype, axis, global_scale, cu_seqlens, scale_layout, cu_rows
    if is_dynamo_compiling() or involves_torch((values, scales, global_scale, cu_seqlens, cu_rows)):
        from qgemm.torch.quantizing import tracked_dequantize

        return tracked_dequantize(*arguments)
    return with_k_last("values", launch_dequantize(*check_dequantize(*arguments)), axis)
