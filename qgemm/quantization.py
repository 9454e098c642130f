"""`quantize` and `dequantize`: between wide tensors and narrow elements with their scales."""

from typing import Any

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend import dtypes, formats, scales
from qgemm.frontend.quantizer import Quantizer, check_quantizer
from qgemm.frontend.scales import BLOCKS, Geometry


def quantize(
    x: Tensor,
    scale: str,
    dtype: torch.dtype | str,
    axis: int = -1,
    *,
    rounding: str = "ceil",
    cu_seqlens: Tensor | None = None,
    index: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`(values, scales)`, and for "nvfp4" also its global scale. `axis` is the K axis.

    Values round to nearest even and saturate. They come back contiguous along K, as kernels want
    them. With `cu_seqlens`, blocks restart at each group; `index` gathers along K first.
    """
    quantizer = check_quantizer(scale, dtype, rounding, SpecError)
    lying = _k_last("x", x, axis).detach()
    if dtypes.name_of(x.dtype) not in dtypes.FLOATS:
        raise SpecError(f"x has dtype {x.dtype}; it needs one of {', '.join(dtypes.FLOATS)}")
    _check_ragged(x, cu_seqlens=cu_seqlens, index=index)
    k = lying.shape[-1] if index is None else len(index)
    if k * formats.bits_of(quantizer.element) % 8:
        raise SpecError(f"x has {k} elements along K; {quantizer.element} needs them to fill bytes")

    whole = _global_scale(lying) if scale == "nvfp4" else None
    values, factors = _quantize_in_torch(lying, quantizer, whole, cu_seqlens, index)
    if dtypes.name_of(dtype) == formats.FP4_PAIRS:
        values = values.view(torch.float4_e2m1fn_x2)
    factors = factors if scale == "tensor" else _k_last("x", factors, axis)
    return (_k_last("x", values, axis), factors, *([] if whole is None else [whole]))


def dequantize(
    values: Tensor,
    scales: Tensor,
    scale: str,
    dtype: torch.dtype | str | None = None,
    axis: int = -1,
    *,
    global_scale: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Undoes `quantize`, to fp32. `dtype` is needed only for elements packed in uint8."""
    lying = _k_last("values", values, axis)
    element = check_quantizer(scale, dtype or values.dtype, "ceil", SpecError).element
    stored = ("uint8", formats.FP4_PAIRS) if element in formats.PACKED else (element,)
    bits = formats.bits_of(element)
    if dtypes.name_of(values.dtype) not in stored or lying.shape[-1] * 8 % bits:
        raise SpecError(
            f"values has shape {tuple(values.shape)} and dtype {values.dtype}; {element} needs "
            f"whole elements in {' or '.join(stored)}"
        )
    _check_ragged(values, cu_seqlens=cu_seqlens)
    groups = () if cu_seqlens is None else ("k", len(cu_seqlens) - 1)
    geometry = Geometry(
        tuple(lying.shape[:-2]), lying.shape[-2], lying.shape[-1] * 8 // bits, *groups
    )
    factors = _checked_scales(values, scales, global_scale, scale, axis, geometry)
    return _k_last(
        "values",
        _dequantize_in_torch(lying, factors, scale, element, global_scale, cu_seqlens),
        axis,
    )


def _k_last(name: str, tensor: Any, axis: int) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dim() < 2:
        found = f"shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor)
        raise SpecError(f"{name} has {found}; it needs to be a tensor of at least two dimensions")
    if axis not in (-1, -2, tensor.dim() - 1, tensor.dim() - 2):
        raise SpecError(f"axis is {axis!r}; K needs to be one of the last two dimensions")
    return tensor if axis in (-1, tensor.dim() - 1) else tensor.mT


def _check_ragged(x: Tensor, **lists: Any) -> None:
    for name, value in lists.items():
        if value is None:
            continue
        indices = isinstance(value, Tensor) and dtypes.name_of(value.dtype) in dtypes.INDICES
        if not indices or value.dim() != 1 or (name == "cu_seqlens" and len(value) == 0):
            raise SpecError(f"{name} needs to be an int32 or int64 tensor of one dimension")
        if value.device != x.device:
            raise SpecError(f"{name} is on {value.device}; it needs to be on {x.device}")


def _checked_scales(
    values: Tensor, factors: Any, whole: Any, kind: str, axis: int, geometry: Geometry
) -> Tensor:
    """The scales with K last."""
    for name, tensor in {
        "scales": factors,
        "global_scale": values if whole is None else whole,
    }.items():
        if not isinstance(tensor, Tensor) or tensor.device != values.device:
            raise SpecError(f"{name} needs to be a tensor on {values.device}, with values")
    if whole is not None:
        scales.check_scale("global_scale", whole, "tensor", False, geometry)
    transposed = axis not in (-1, values.dim() - 1)
    scales.check_scale("scales", factors, kind, False, geometry, transposed)
    return factors.reshape(()) if kind == "tensor" else _k_last("scales", factors, axis)


def _largest(x: Tensor, dimensions: tuple[int, ...]) -> Tensor:
    if x.numel() == 0:
        return x.sum(dimensions, keepdim=True).float()
    return torch.linalg.vector_norm(x, float("inf"), dimensions, keepdim=True).float()


def _global_scale(x: Tensor) -> Tensor:
    """It brings the largest block scale to e4m3's largest."""
    largest = _largest(x, tuple(range(x.dim()))).reshape(())
    reach = formats.LARGEST["e2m1"] * formats.LARGEST["float8_e4m3fn"]
    return torch.where(largest == 0, 1.0, largest / torch.full_like(largest, reach))


def _quantize_in_torch(
    x: Tensor,
    quantizer: Quantizer,
    whole: Tensor | None,
    cu_seqlens: Tensor | None,
    index: Tensor | None,
) -> tuple[Tensor, Tensor]:
    x, kind = x.float(), quantizer.kind
    if index is not None:
        x = scales.take(x, index.long(), index >= 0)
    rows, k = x.shape[-2:]
    bounds = None if cu_seqlens is None else scales.boundaries({"cu_seqlens": cu_seqlens}, k)
    if bounds is not None:
        x = torch.where(scales.locate(bounds[:-1], bounds.diff(), k)[2], x, 0)
    if kind in BLOCKS:
        height, block = BLOCKS[kind]
        spread = x if bounds is None else scales.spread_groups(x, bounds, block)
        spread = torch.nn.functional.pad(spread, (0, -spread.shape[-1] % block, 0, -rows % height))
        blocks = spread.unflatten(-1, (spread.shape[-1] // block, block))
        blocks = blocks.unflatten(-3, (spread.shape[-2] // height, height))
        largest = _largest(blocks, (-3, -1))[..., 0, :, 0]
    else:
        largest = (
            _largest(x, (-1,))
            if kind == "channel"
            else _largest(x, tuple(range(x.dim()))).reshape(())
        )
    factors = quantizer.scales_for(largest, whole)
    divisors = scales.expand(factors, kind, rows, k, bounds) * (1 if whole is None else whole)
    return formats.encode(
        torch.where(divisors == 0, 0, x / divisors).contiguous(), quantizer.element
    ), factors


def _dequantize_in_torch(
    values: Tensor,
    factors: Tensor,
    kind: str,
    element: str,
    whole: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Tensor:
    decoded = formats.decode(values, element)
    rows, k = decoded.shape[-2:]
    bounds = None if cu_seqlens is None else scales.boundaries({"cu_seqlens": cu_seqlens}, k)
    decoded = decoded * scales.expand(factors, kind, rows, k, bounds)
    return decoded if whole is None else decoded * whole.reshape(())
