"""Keeps a kernel from reading what it writes, when `out` shares memory with an input."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from qgemm.environment import log
from qgemm.errors import SpecError
from qgemm.frontend.call import Call
from qgemm.frontend.ir import output_name


def _reach(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _same_elements(x: Tensor, y: Tensor) -> bool:
    return (x.shape, x.stride(), x.element_size()) == (y.shape, y.stride(), y.element_size())


class Footprints:
    """Everything about overlap that does not depend on the tensors' addresses."""

    def __init__(self, call: Call, names: Sequence[str], outputs: Sequence[str]) -> None:
        arguments, program = call.arguments, call.program
        self._reach = {name: _reach(arguments[name]) for name in names if name in arguments}
        self._outputs = outputs
        self._inputs = [name for name in self._reach if name not in outputs]
        # A warp reads a `Tile` just before it writes the same elements, so that needs no copy.
        self._in_place = {
            (name, out)
            for position, output in enumerate(program.outputs)
            if (out := output_name(position)) in outputs and not (output.reduction or call.spec.scatter)
            for name, node in program.arguments.items()
            if node.op == "tile"
            and node.columns == output.columns
            and _same_elements(arguments[name], arguments[out])
        }

    def separate(self, bound: dict[str, Any]) -> None:
        """Replaces each input that an output would overwrite by a copy."""
        reach = self._reach
        for first, second in combinations(self._outputs, 2):
            if reach[first] and reach[second] and bound[first].data_ptr() == bound[second].data_ptr():
                raise SpecError(f"{first} and {second} are the same memory; each needs its own")
        for out in self._outputs:
            start = bound[out].data_ptr()
            for name in self._inputs:
                distance = bound[name].data_ptr() - start
                overlaps = -reach[name] < distance < reach[out]
                if overlaps and (distance or (name, out) not in self._in_place):
                    log(f"copy {name} ({reach[name]:,} bytes): {out} shares its memory")
                    bound[name] = _clone_with_strides(bound[name], reach[name])


def _clone_with_strides(tensor: Tensor, reach: int) -> Tensor:
    with torch.no_grad():
        span = tensor.as_strided((reach // tensor.element_size(),), (1,))
        return span.clone().as_strided(tensor.shape, tensor.stride())
