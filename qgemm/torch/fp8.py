"""The FP8 recipe of the modules, after DeepSeek-V3's.

Activations and gradients are in blocks of 128 along each product's K, and weights in 128x128.
So is the input, where it is multiplied for a dense weight's gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qgemm.frontend.epilogue import SPREAD
from qgemm.frontend.formats.scales import boundaries, spread_groups
from qgemm.frontend.sizes import known
from qgemm.frontend.spec import Spec, variant
from qgemm.lowering.arithmetic import GROUP_ALIGNMENT
from qgemm.torch.quantizing import quantize_for_product

ELEMENT, ACTIVATIONS, WEIGHTS = "e4m3", "1x128", "128x128"


def with_fp8_operands(
    spec: Spec, tensors: dict[str, Any], b_scale: str = WEIGHTS
) -> tuple[Spec, dict[str, Any]]:
    """An operand that comes with its scales was quantised earlier."""
    if known(tensors["b"].shape[-2] == 0):
        return spec, tensors
    out_dtype = spec.out_dtype or tensors["a"].dtype
    if spec.varlen == "k":
        spec, tensors, b_scale = variant(spec, gather=False), _spread(tensors), ACTIVATIONS
    for name, kind in (("a", ACTIVATIONS), ("b", b_scale)):
        if tensors.get(f"{name}_scale") is None:
            tensors = tensors | quantized_operand(name, tensors[name], kind)
    scaled = {"a_scale": ACTIVATIONS, "b_scale": b_scale, "out_dtype": out_dtype}
    return variant(spec, **scaled, constant_b=False), tensors


def quantized_operand(
    name: str, x: Tensor, kind: str, index: Tensor | None = None
) -> dict[str, Tensor]:
    axis = -1 if name == "a" else -2
    values, scales = quantize_for_product(x, kind, ELEMENT, axis, index)
    return {name: values, f"{name}_scale": scales}


def _spread(tensors: dict[str, Any]) -> dict[str, Any]:
    """Quantises a ragged K with its groups already apart, which saves copying both operands."""
    total, index = tensors["b"].shape[0], tensors.get("a_index")
    bounds = boundaries(tensors, total)
    rows = torch.arange(total, device=bounds.device)
    sources = torch.stack([rows if index is None else index.long(), rows])
    of_a, of_b = spread_groups(sources + 1, bounds, GROUP_ALIGNMENT) - 1  # a gap reads zeros
    found = tensors | quantized_operand("a", tensors["a"], ACTIVATIONS, of_a)
    found |= quantized_operand("b", tensors["b"], ACTIVATIONS, of_b)
    spare = bounds.shape[0] - 1  # a ragged K has one more block for each group
    found["a_scale"] = F.pad(found["a_scale"].mT, (0, 0, 0, spare)).mT
    found["b_scale"] = F.pad(found["b_scale"], (0, 0, 0, spare))
    return found | {"a_index": None, SPREAD: True}
