"""Slices and concatenations of halves or pairs of columns, as in gates and rotary."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch.fx import Node

import qgemm.language as ql
from qgemm.torch.backend.frames import Frame, extent
from qgemm.torch.backend.nodes import SPLITS, Shape, argument, op_of, shape_of


class Split(NamedTuple):
    """One of the two parts of a dimension of the columns."""

    dim: int
    side: int
    split: Callable[[ql.Value], tuple[ql.Value, ql.Value]]
    join: Callable[[ql.Value, ql.Value], ql.Value]

    def take(self, value: ql.Value) -> ql.Value:
        return self.split(value)[self.side]

    def put(self, whole: ql.Value, part: ql.Value) -> ql.Value:
        first, second = self.split(whole)
        return self.join(first, part) if self.side else self.join(part, second)


def split_of(wide: Frame, shape: Shape, dim: int, part: slice) -> Split | None:
    """`part` of a tensor of this shape, if that is a half or every other column."""
    dim %= len(shape)
    dims = [factor.dim for factor in wide.columns]
    bounds = part.start, part.stop, part.step, extent(wide.columns)
    if dim not in dims or not all(isinstance(x, int | None) for x in bounds) or shape[dim] % 2:
        return None
    size, position = shape[dim], dims.index(dim)
    taken, block = range(size)[part], extent(wide.columns[position:])
    for side in range(2):
        if block == size and taken == range(side, size, 2):
            return Split(dim, side, ql.split_pairs, ql.join_pairs)
        if taken == range(side * size // 2, (side + 1) * size // 2):
            halves: dict[str, Any] = {"block": block if position else None}
            split, join = partial(ql.split_halves, **halves), partial(ql.join_halves, **halves)
            return Split(dim, side, split, join)
    return None


def sliced(node: Node, first: int) -> tuple[int, slice]:
    """The dimension and the range of a slice or a slice_scatter, whose `dim` is at `first`."""
    start, end = argument(node, first + 1, "start"), argument(node, first + 2, "end")
    return argument(node, first, "dim", 0), slice(start, end, argument(node, first + 3, "step", 1))


def part_taken(node: Node) -> tuple[int, slice] | None:
    """The dimension and the range that a view takes of its source."""
    if op_of(node) == "aten.slice":
        return sliced(node, 1)
    if op_of(node) == "aten.select" and isinstance(index := argument(node, 2, "index"), int):
        return argument(node, 1, "dim"), slice(index, index + 1 or None)
    if op_of(node) not in SPLITS or node.target is not operator.getitem:
        return None
    split, side = node.all_input_nodes[0], argument(node, 1, "")
    dim = argument(split, 2, "dim", 0)
    size = shape_of(node)[dim]
    if len(split.meta["val"]) != 2 or size * 2 != shape_of(split.all_input_nodes[0])[dim]:
        return None
    return dim, slice(side % 2 * size, (side % 2 + 1) * size)
