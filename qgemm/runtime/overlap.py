"""Keeps a kernel from reading what it writes, when `out` shares memory with an input."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from qgemm.environment import log
from qgemm.errors import SpecError
from qgemm.frontend.call import Call
from qgemm.frontend.ir import output_name


def reach_of(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.numel() == 0:
        return 0
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.element_size()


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
        self._pairs = [
            (i, j, name, reach_of(call.arguments[name]), _is_in_place(call, name, position))
            for j, position in enumerate(given)
            for i, name in enumerate(inputs)
        ]

    def separate(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Replaces each input that an output would overwrite by a copy."""
        starts = list(map(Tensor.data_ptr, outputs))
        for i, j in combinations(range(len(starts)), 2):
            (first, reach), (second, other_reach) = self._outputs[i], self._outputs[j]
            if starts[i] == starts[j] and reach and other_reach:
                raise SpecError(f"{first} and {second} are the same memory; each needs its own")
        for i, j, name, reach, in_place in self._pairs:
            distance = inputs[i].data_ptr() - starts[j]
            if -reach < distance < self._outputs[j][1] and (distance or not in_place):
                log(f"copy {name} ({reach:,} bytes): {self._outputs[j][0]} shares its memory")
                inputs[i] = _clone_with_strides(inputs[i], reach)


def _clone_with_strides(tensor: Tensor, reach: int) -> Tensor:
    with torch.no_grad():
        span = tensor.as_strided((reach // tensor.element_size(),), (1,))
        return span.clone().as_strided(tensor.shape, tensor.stride())
