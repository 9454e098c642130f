"""A reduction over a whole axis of a product. Inductor reduces any other dimensions afterwards."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

import qgemm.language as ql
from qgemm.torch.backend.editor import Editor
from qgemm.torch.backend.frames import Frame
from qgemm.torch.backend.nodes import argument, op_of, shape_of, value_of

aten = torch.ops.aten

# What an epilogue does along its axis, and what merges the results along other dimensions.
_STEPS: dict[str, tuple[Callable[..., Any], Any]] = {
    "aten.sum": (ql.sum, aten.sum.dim_IntList),
    "aten.mean": (ql.sum, aten.sum.dim_IntList),
    "aten.amax": (ql.max, aten.amax.default),
}


class Reduction(NamedTuple):
    node: Node
    frame: Frame  # of its input
    dims: frozenset[int]
    axis: int

    @property
    def selects(self) -> bool:
        return _STEPS[op_of(self.node)][0] is not ql.sum

    @property
    def _kept(self) -> Frame:
        return self.frame._replace(**{"columns" if self.axis else "rows": ()})

    @property
    def is_finished(self) -> bool:
        """Whether the kernel's result is the node's value."""
        whole = self.dims.isdisjoint(self._kept.dims) and op_of(self.node) != "aten.mean"
        return whole and value_of(self.node).dtype == torch.float32

    def compute(self, value: ql.Value) -> Any:
        return _STEPS[op_of(self.node)][0](value, self.axis)

    def finish(self, editor: Editor, result: Node) -> Node:
        """From the kernel's fp32 result to the node's value."""
        dims, shape = self._kept.dims, shape_of(self.node.all_input_nodes[0])
        order = sorted(range(len(dims)), key=dims.__getitem__)
        result = editor.reshape(result, [shape[dim] for dim in dims])
        if order != sorted(order):
            result = editor.permute(result, order)
            result = editor.call(aten.clone.default, result, memory_format=torch.contiguous_format)
        if rest := [i for i, dim in enumerate(sorted(dims)) if dim in self.dims]:
            result = editor.call(_STEPS[op_of(self.node)][1], result, rest)
        if op_of(self.node) == "aten.mean":
            count = editor.size(math.prod(shape[dim] for dim in self.dims))
            result = editor.call(aten.div.Tensor, result, count)
        return editor.reshape(editor.cast(result, value_of(self.node).dtype), shape_of(self.node))


def read_reduction(node: Node, frame: Frame) -> Reduction | None:
    """None unless it covers all of the columns or all of the rows."""
    source, result = value_of(node.all_input_nodes[0]), value_of(node)
    narrows = result.dtype not in (source.dtype, torch.float32)  # torch casts before it sums
    if op_of(node) not in _STEPS or not result.is_floating_point() or narrows:
        return None
    if not frame.is_full or result.dtype == torch.float64 or not source.dim():
        return None
    dims = frozenset(dim % source.dim() for dim in argument(node, 1, "dim") or range(source.dim()))
    for axis, factors in ((1, frame.columns), (0, frame.rows)):
        if factors and dims >= {factor.dim for factor in factors}:
            return Reduction(node, frame, dims, axis)
    return None
