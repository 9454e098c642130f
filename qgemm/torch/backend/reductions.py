"""Reductions in an epilogue.

One over a whole axis can be returned, and Inductor then reduces any other dimensions. One over a
few adjacent columns, which a tile holds, can also be spread back for the epilogue to go on with.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

import qgemm.language as ql
from qgemm.torch.backend.editor import Editor
from qgemm.torch.backend.frames import Frame, extent
from qgemm.torch.backend.nodes import argument, op_of, shape_of, value_of

aten = torch.ops.aten

# What an epilogue does along its axis, and what merges the results along other dimensions.
_STEPS: dict[str, tuple[Callable[..., Any], Any]] = {
    "aten.sum": (ql.sum, aten.sum.dim_IntList),
    "aten.mean": (ql.sum, aten.sum.dim_IntList),
    "aten.amax": (ql.max, aten.amax.default),
    "aten.amin": (ql.min, aten.amin.default),
}
_WIDEST_TILE = 256  # a wider row takes a second pass, which is no faster than Inductor's kernel
_BLOCK_UNIT = 8


class Reduction(NamedTuple):
    node: Node
    frame: Frame  # of its input
    dims: frozenset[int]
    axis: int
    returns: bool
    spreads: bool
    shift: Node | None = None  # the maximum, if this is a softmax's sum(exp(x - maximum))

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
        return whole and not self.shift and value_of(self.node).dtype == torch.float32

    def compute(self, value: ql.Value) -> Any:
        return (ql.logsumexp if self.shift else _STEPS[op_of(self.node)][0])(value, self.axis)

    def spread(self, value: ql.Value) -> ql.Value:
        columns = self.frame.columns
        reduced = [factor for factor in columns if factor.dim in self.dims]
        block = extent(reduced) if len(reduced) < len(columns) else None
        reduce = ql.mean if op_of(self.node) == "aten.mean" else _STEPS[op_of(self.node)][0]
        return reduce(value, 1, keepdim=True, block=block)

    def denominator(self) -> "Reduction | None":
        """If this is the maximum of a softmax along the columns, that softmax's sum."""
        x, whole = self.node.all_input_nodes[0], self.dims.isdisjoint(self._kept.dims)
        if (
            op_of(self.node) != "aten.amax"
            or not self.returns
            or not (self.axis and whole)
            or self.spreads
        ):
            return None
        if len(shape_of(self.node)) != len(shape_of(x)):
            return None
        shifted = [y for y in _users(self.node, "aten.sub") if y.args == (x, self.node)]
        powers = [z for y in shifted if not y.kwargs for z in _users(y, "aten.exp")]
        for total in (total for power in powers for total in _users(power, "aten.sum")):
            found = read_reduction(total, self.frame)
            if found and found.dims == self.dims and value_of(x).dtype == torch.float32:
                return found._replace(shift=self.node, spreads=False)
        return None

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
        if self.shift:
            shift = editor.reshape(self.shift, shape_of(result))
            result = editor.call(aten.exp.default, editor.call(aten.sub.Tensor, result, shift))
        if op_of(self.node) == "aten.mean":
            count = editor.size(math.prod(shape[dim] for dim in self.dims))
            result = editor.call(aten.div.Tensor, result, count)
        return editor.reshape(editor.cast(result, value_of(self.node).dtype), shape_of(self.node))


def _users(node: Node, op: str) -> list[Node]:
    return [user for user in node.users if op_of(user) == op]


def read_reduction(node: Node, frame: Frame) -> Reduction | None:
    source, result = value_of(node.all_input_nodes[0]), value_of(node)
    narrows = result.dtype not in (source.dtype, torch.float32)  # torch casts before it sums
    if op_of(node) not in _STEPS or not result.is_floating_point() or narrows:
        return None
    if not frame.is_full or result.dtype == torch.float64 or not source.dim():
        return None
    dims = frozenset(dim % source.dim() for dim in argument(node, 1, "dim") or range(source.dim()))
    spreads = result.dim() == source.dim() and _fits_a_tile(frame, dims)
    for axis, factors in ((1, frame.columns), (0, frame.rows)):
        if factors and dims >= {factor.dim for factor in factors}:
            return Reduction(node, frame, dims, axis, True, spreads)
    return Reduction(node, frame, dims, 1, False, True) if spreads else None


def _fits_a_tile(frame: Frame, dims: frozenset[int]) -> bool:
    count = len(dims.intersection(frame.dims))
    last = frame.columns[-count:]
    width, whole = extent(last), len(last) == len(frame.columns)
    if not count or len(last) != count or not all(factor.dim in dims for factor in last):
        return False
    return isinstance(width, int) and width <= _WIDEST_TILE and (whole or width % _BLOCK_UNIT == 0)
