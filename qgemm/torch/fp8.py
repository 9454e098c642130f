"""The FP8 recipe of the modules, after DeepSeek-V3's: 1x128 blocks times 128x128 blocks."""

from typing import Any

import torch

from qgemm.frontend.sizes import known
from qgemm.frontend.spec import Spec, variant
from qgemm.planner.plan import Plan
from qgemm.quantization import quantize
from qgemm.runtime.dispatch import run
from qgemm.torch.operators import as_tuple


def multiply(
    spec: Spec, tensors: dict[str, Any], fp8: bool, plan: Plan | None = None
) -> tuple[torch.Tensor, ...]:
    """A product of wide operands, which with `fp8` are quantised on their way in."""
    if fp8 and not known(tensors["a"].shape[-1] == 0):
        out_dtype = spec.out_dtype or tensors["a"].dtype
        a, a_scale = quantize(tensors["a"].detach(), "1x128", "e4m3")
        b, b_scale = quantize(tensors["b"].detach(), "128x128", "e4m3", axis=-2)
        spec = variant(spec, a_scale="1x128", b_scale="128x128", out_dtype=out_dtype)
        tensors = tensors | {"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale}
    return as_tuple(run(spec, tensors, plan))
