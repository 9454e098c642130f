"""Passes a tensor of the graph to an epilogue, in the role that its frame gives it."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

import qgemm.language as ql
from qgemm.torch.backend.editor import Editor
from qgemm.torch.backend.frames import Axis, Factor, Frame, extent, is_full, varies
from qgemm.torch.backend.nodes import Size, shape_of

_ROLES = {(True, True): "Tile", (True, False): "PerRow", (False, True): "PerColumn"}
_INDICES = ql.group_index, ql.row_index, ql.column_index


def _run(axis: Axis) -> tuple[Axis, Axis, Axis]:
    """The factors outside those that a tensor varies along, those and any between, and the rest."""
    own = [i for i, factor in enumerate(axis) if factor.dim is not None]
    return axis[: own[0]], axis[own[0] : own[-1] + 1], axis[own[-1] + 1 :]


def role_of(frame: Frame) -> str | None:
    """A tensor that repeats along an axis, as rotary's tables do for each head, is a `Table`."""
    axes = list(filter(varies, frame))
    if not axes:
        return "Scalar"
    role = _ROLES.get((varies(frame.rows), varies(frame.columns)))
    if role and all(map(is_full, axes)):
        return role
    return "Table" if all(is_full(_run(axis)[1]) for axis in axes) else None


def block_of(frame: Frame) -> tuple[int, int] | None:
    """If a `Table` has one entry for each block of a matrix, as a weight's scales have."""
    if not (varies(frame.rows) and varies(frame.columns)):
        return None
    runs = [_run(frame.rows), _run(frame.columns)]
    rows, columns = (extent(inner) for _, _, inner in runs)
    whole = is_full(frame.batch) or not varies(frame.batch)
    fixed = isinstance(rows, int) and isinstance(columns, int)
    return (rows, columns) if whole and fixed and not any(outer for outer, *_ in runs) else None


def _own(axis: Axis) -> list[Factor]:
    return [factor for factor in axis if factor.dim is not None]


def as_argument(editor: Editor, node: Node, frame: Frame) -> Node:
    """With one dimension for each axis that it varies along."""
    order = frame.dims
    order += [dim for dim in range(len(shape_of(node))) if dim not in order]
    shape = [extent(_own(axis)) for axis in frame if varies(axis)]
    return editor.reshape(editor.permute(node, order), shape)


def table_sizes(frame: Frame) -> list[Size]:
    """Those that `look_up` will ask for."""
    return [extent(part) for axis in frame if varies(axis) for part in _run(axis)[1:]]


def look_up(table: ql.Table, frame: Frame, number: Callable[[Size], Any]) -> ql.Value:
    indices = []
    for axis, position in zip(frame, _INDICES, strict=True):
        if varies(axis):
            outer, own, inner = _run(axis)
            index = _quotient(position(), number(extent(inner))) if inner else position()
            indices.append(_remainder(index, number(extent(own))) if outer else index)
    return table[tuple(indices)]


def _is_power_of_two(size: Any) -> bool:
    return isinstance(size, int) and size.bit_count() == 1


def _quotient(index: ql.Value, size: Any) -> ql.Value:
    return index >> size.bit_length() - 1 if _is_power_of_two(size) else index // size


def _remainder(index: ql.Value, size: Any) -> ql.Value:
    return index & size - 1 if _is_power_of_two(size) else index % size
