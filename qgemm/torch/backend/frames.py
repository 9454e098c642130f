"""How a tensor's dimensions lie along a product's batch, rows and columns.

A (batch, tokens, heads, head_dim) view of an (m, n) result has rows (0, 1) and columns (2, 3).
Frames follow a result through views, so that the work on any view of it can join its epilogue.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from qgemm.torch.backend.nodes import Shape, Size


class Factor(NamedTuple):
    """The tensor is broadcast along it if `dim` is None, or a dimension of size 1."""

    dim: int | None
    size: Size


Axis = tuple[Factor, ...]  # outermost first, without sizes of 1


class Frame(NamedTuple):
    batch: Axis
    rows: Axis
    columns: Axis

    @staticmethod
    def of_result(shape: Shape) -> "Frame":
        axes = [(Factor(dim, size),) * (size != 1) for dim, size in enumerate(shape)]
        return Frame(*[()] * (3 - len(axes)), *axes)

    @property
    def dims(self) -> list[int]:
        return [factor.dim for axis in self for factor in axis if factor.dim is not None]

    @property
    def is_full(self) -> bool:
        return all(map(is_full, self))

    def moved(self, move: Callable[[int], int | None]) -> "Frame":
        def along(axis: Axis) -> Axis:
            return tuple(Factor(None if dim is None else move(dim), size) for dim, size in axis)

        return Frame(*map(along, self))

    def varying(self, shape: Shape) -> "Frame":
        """With None for every factor along which a tensor of this shape is broadcast."""
        return self.moved(lambda dim: None if shape[dim] == 1 else dim)

    def aligned(self, shape: Shape, other: Shape) -> "Frame":
        """For a tensor that meets this one under the rules of broadcasting."""
        shift = len(other) - len(shape)
        return self.moved(lambda dim: dim + shift if dim + shift >= 0 else None)

    def covers(self, shape: Shape) -> bool:
        sizes = {dim: size for axis in self for dim, size in axis}
        return all(size == 1 or sizes.get(dim) == size for dim, size in enumerate(shape))

    def permuted(self, order: Sequence[int]) -> "Frame":
        return self.moved(list(order).index)

    def reshaped(self, old: Shape, new: Shape) -> "Frame | None":
        """None if a new dimension would lie across two axes, or against an axis's order."""
        groups = _groups(old, new)
        if groups is None:
            return None
        axes = []
        for axis in self.varying(old):
            factors: list[Factor] = []
            while axis:
                dim, taken = axis[0].dim, 1
                if dim is None:
                    factors.append(axis[0])
                else:
                    sources, targets = groups.get(dim, ((), ()))
                    taken = len(sources)
                    if not taken or sources != tuple(factor.dim for factor in axis[:taken]):
                        return None
                    factors += [Factor(target, new[target]) for target in targets]
                axis = axis[taken:]
            axes.append(tuple(factors))
        return Frame(*axes)

    def with_column(self, dim: int, size: Size) -> "Frame":
        """With another size for one dimension of the columns."""
        resized = (Factor(dim, size) if x.dim == dim else x for x in self.columns)
        return self._replace(columns=tuple(x for x in resized if x.size != 1))


def extent(axis: Sequence[Factor]) -> Size:
    return math.prod(factor.size for factor in axis)


def is_full(axis: Axis) -> bool:
    return all(factor.dim is not None for factor in axis)


def varies(axis: Axis) -> bool:
    return any(factor.dim is not None for factor in axis)


def _groups(old: Shape, new: Shape) -> dict[int, tuple[tuple[int, ...], tuple[int, ...]]] | None:
    """The shortest runs of old and of new dimensions with equal sizes, by their first old one."""
    sources, targets = (tuple(d for d, size in enumerate(x) if size != 1) for x in (old, new))
    groups = {}
    while sources and targets:
        for i, j in product(range(1, len(sources) + 1), range(1, len(targets) + 1)):
            if math.prod(old[d] for d in sources[:i]) == math.prod(new[d] for d in targets[:j]):
                groups[sources[0]] = sources[:i], targets[:j]
                sources, targets = sources[i:], targets[j:]
                break
        else:
            return None
    return None if sources or targets else groups
