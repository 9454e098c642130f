"""The copies that follow a product's offsets. They run on the device and never wait for it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qgemm.frontend.call import Call
from qgemm.frontend.formats import scales
from qgemm.frontend.formats.scales import k_last
from qgemm.frontend.storage import Copy
from qgemm.lowering.arithmetic import GROUP_ALIGNMENT


class Rearranger:
    def __init__(self, call: Call) -> None:
        self._operands = {x.name: (x, call.geometry(x)) for x in call.operands}
        self._total = call.shapes.k if call.spec.varlen == "k" else call.shapes.m

    @torch.no_grad()
    def __call__(self, copy: Copy, tensor: Tensor, tensors: Mapping[str, Any]) -> Tensor:
        operand, geometry = self._operands[copy.name[0]]
        element, kind = operand.element, operand.scale
        if copy.name == operand.scale_key:
            plain, bounds = operand.plain_scales(tensor, geometry, tensors)
            if copy.rearrangement == "spread groups" and bounds is not None:
                plain = scales.spread_scales(
                    plain, bounds, self._total, kind.block, GROUP_ALIGNMENT
                )
            return k_last(copy.name, plain)
        bounds = scales.boundaries(tensors, self._total)
        values = element.unpack(k_last(copy.name, tensor))
        index = tensors.get("a_index") if copy.name == "a" else None
        values = scales.spread_groups(values, bounds, GROUP_ALIGNMENT, index)
        return k_last(copy.name, element.pack(values))
