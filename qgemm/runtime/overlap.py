"""Keeps a kernel from reading what it writes, when `out` shares memory with an input."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from qgemm.compat import reach_of
from qgemm.environment import log
from qgemm.frontend.call import Call
from qgemm.frontend.ir.program import output_name
from qgemm.frontend.memory import check_apart
from qgemm.frontend.prologue import unqualified
from qgemm.values import BoundedCache


def _same_elements(x: Tensor, y: Tensor) -> bool:
    return (x.shape, x.stride(), x.element_size()) == (y.shape, y.stride(), y.element_size())


def _is_in_place(call: Call, name: str, position: int) -> bool:
    """A warp reads a `Tile` just before it writes the same elements, so that needs no copy."""
    node, output = call.program.arguments.get(name), call.program.outputs[position]
    if node is None or node.op != "tile" or output.reduction or call.spec.scatter:
        return False
    tile, out = call.arguments[name], call.arguments[output_name(position)]
    return node.columns == output.columns and _same_elements(tile, out)


class Footprints:
    """Everything about overlap that does not depend on the tensors' addresses."""

    def __init__(self, call: Call, inputs: Sequence[str]) -> None:
        given = [position for position, result in enumerate(call.results) if result.given]
        self._outputs = [(output_name(i), reach_of(call.arguments[output_name(i)])) for i in given]
        self._apart: BoundedCache[bool] = BoundedCache(1024)  # outputs that only interleave
        self._pairs = [
            (i, j, key, reach_of(call.arguments[key]), _is_in_place(call, name, position))
            for j, position in enumerate(given)
            for i, name in enumerate(inputs)
            for key in [unqualified(name)]
        ]

    def separate(self, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        """Replaces each input that an output would overwrite by a copy, and says if any was."""
        starts, replaced = list(map(Tensor.data_ptr, outputs)), False
        for i, j in combinations(range(len(starts)), 2):
            (first, reach), (second, other_reach) = self._outputs[i], self._outputs[j]
            distance = starts[j] - starts[i]
            if -other_reach < distance < reach and (i, j, distance) not in self._apart:
                check_apart(first, outputs[i], second, outputs[j])
                self._apart.keep((i, j, distance), True)
        for i, j, name, reach, in_place in self._pairs:
            distance = inputs[i].data_ptr() - starts[j]
            if -reach < distance < self._outputs[j][1] and (distance or not in_place):
                log(f"copy {name} ({reach:,} bytes): {self._outputs[j][0]} shares its memory")
                inputs[i], replaced = _clone_with_strides(inputs[i], reach), True
        return replaced


def _clone_with_strides(tensor: Tensor, reach: int) -> Tensor:
    with torch.no_grad():
        span = tensor.as_strided((reach // tensor.element_size(),), (1,))
        return span.clone().as_strided(tensor.shape, tensor.stride())
