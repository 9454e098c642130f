"""The FP8 recipe of the modules, after DeepSeek-V3's: 1x128 blocks times 128x128 blocks."""

from typing import Any

from qgemm.frontend.sizes import known
from qgemm.frontend.spec import Spec, variant
from qgemm.torch.quantizing import tracked_quantize


def with_fp8_operands(spec: Spec, tensors: dict[str, Any]) -> tuple[Spec, dict[str, Any]]:
    if known(tensors["a"].shape[-1] == 0):
        return spec, tensors
    out_dtype = spec.out_dtype or tensors["a"].dtype
    a, a_scale = tracked_quantize(tensors["a"].detach(), "1x128", "e4m3", -1, "ceil", None, None)
    b, b_scale = tensors["b"], tensors.get("b_scale")
    if b_scale is None:  # else `quantize_once` has done it
        b, b_scale = tracked_quantize(b.detach(), "128x128", "e4m3", -2, "ceil", None, None)
    spec = variant(spec, a_scale="1x128", b_scale="128x128", out_dtype=out_dtype, constant_b=False)
    return spec, tensors | {"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale}
