"""The values that an epilogue program starts from: its arguments and its positions."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.dsl import codec, ptx
from qgemm.backends.common.epilogue.fragments import ROWS, Pair
from qgemm.backends.common.epilogue.subtile import BufferAddresses, SubTile
from qgemm.frontend.ir.program import Node


def uniform_leaf(node: Node, sub: SubTile) -> Pair:
    """A leaf that is the same in every column."""
    arguments, batch = sub.arguments, sub.work.batch
    if node.op in ("row_index", "per_row"):
        rows = [(sub.lane >> 2) + row for row in ROWS]
        top, bottom = (sub.tensor_row() + row for row in rows)
        if node.op == "per_row":
            tensor = arguments.tensors[node.detail]
            top = tensor.load(tensor.address(batch, top), rows[0] < sub.rows_left())
            bottom = tensor.load(tensor.address(batch, bottom), rows[1] < sub.rows_left())
        return top, bottom
    value = batch if node.op == "group_index" else scalar_leaf(node, arguments)
    return value, value


def scalar_leaf(node: Node, arguments: Arguments) -> Any:
    if node.op == "constant":
        return _constant(node)
    if node.op != "scalar":
        raise KeyError(node.op)
    if node.detail in arguments.numbers:
        return codec.convert(arguments.numbers[node.detail], node.kind)
    tensor = arguments.tensors[node.detail]
    return codec.convert(tensor.load(tensor.base), node.kind)


def _constant(node: Node) -> Any:
    integer = Int32 if abs(node.constant) < 2**31 else Int64
    kind = {"float": Float32, "int": integer, "bool": Boolean}[node.kind]
    return kind(kind(node.constant).ir_value())  # traced, or the DSL would compute in Python


def look_up(node: Node, arguments: Arguments, batch: Any, indices: Sequence[Any]) -> Any:
    return arguments.tensors[node.detail].load(*table_entry(node, arguments, batch, indices))


def look_up_pairs(node: Node, sub: SubTile, indices: Sequence[Pair]) -> list[Pair]:
    """The entries at these indices, and those that follow them."""

    def load(indices: Sequence[Any]) -> list[Any]:
        entry = table_entry(node, sub.arguments, sub.work.batch, indices)
        return sub.arguments.tensors[node.detail].load_pair(*entry)

    tops, bottoms = zip(*indices, strict=True)
    top = load(tops)
    return list(zip(top, top if all(x is y for x, y in indices) else load(bottoms), strict=True))


def table_entry(
    node: Node, arguments: Arguments, batch: Any, indices: Sequence[Any]
) -> tuple[Any, Any]:
    """The address of an entry of a `Table` or of `Blocks`, and whether there is one."""
    table = arguments.tensors[node.detail]
    extents = (table.view.matrices, table.view.rows, table.view.columns)[-len(indices) :]
    valid = True
    for index, extent in zip(indices, extents, strict=True):
        valid = (index >= 0) & (index < extent) & valid
    matrix, row, column = (0, 0, *indices)[-3:]
    matrix = table.matrix(batch) if node.op == "blocks" else matrix
    return table.base + table.offset(row, column, matrix), valid


def loads_pairs(node: Node, arguments: Arguments, spread: int) -> bool:
    """Whether a lane's neighbouring columns are an aligned pair of a `PerColumn` or a `Table`."""
    desc, nodes = arguments.desc, arguments.desc.program.nodes
    if node.op not in ("per_column", "table") or not (spread and node.columns):
        return False
    if not desc.storage[node.detail].aligned or node.columns.per_segment(desc.grain) % 2:
        return False
    if node.op == "per_column":
        return True
    *others, last = (nodes[i] for i in node.inputs)
    if last.op == "mod":
        last, period = (nodes[i] for i in last.inputs)
        if period.op != "constant" or period.constant <= 0 or period.constant % 2:
            return False
    return last.op == "column_index" and not any(other.columns for other in others)


class ColumnLeaf:
    """Reads one segment of a leaf that has columns, at one spread."""

    def __init__(self, node: Node, sub: SubTile, buffer: Any, spread: int, segment: int) -> None:
        assert node.columns is not None
        self._node, self._segment = node, segment
        self._runs: dict[tuple[int, int], list[Any]] = {}  # by their row and first column
        lane_row, lane_column = sub.lane >> 2, (sub.lane & 3) << spread
        self._first = sub.first_column(node.columns, segment) + lane_column
        if node.op == "column_index":
            return
        if node.op not in ("per_column", "tile"):
            raise KeyError(node.op)
        self._tensor = sub.arguments.tensors[node.detail]
        self._transfer = next((x for x in sub.epi_tile.loads if x.name == node.detail), None)
        if self._transfer:
            self._addresses = BufferAddresses(self._transfer, buffer, lane_row, lane_column)
            box = self._transfer.box
            self._run = min(1 << spread, 16 // box.element_bytes) if box.order == "row" else 1
            return
        self._left = sub.columns_left(node.columns) - lane_column
        self._in_pairs = loads_pairs(node, sub.arguments, spread)
        if node.op == "per_column":
            # As in `row_scales`, an empty K reads no scale.
            valid = node.detail != "b_scale" or sub.work.depth(sub.arguments) > 0
            self._lines = [(self._tensor.address(sub.work.batch, 0, self._first), valid)]
        else:
            self._lines = []
            for ahead in ROWS:
                row = sub.tensor_row() + lane_row + ahead
                address = self._tensor.address(sub.work.batch, row, self._first)
                self._lines.append((address, lane_row + ahead < sub.rows_left()))

    def read(self, column: int) -> Pair:
        if self._node.op == "column_index":
            values = [self._first + column]
        elif self._transfer:
            values = [self._from_buffer(row, column) for row in ROWS]
        elif self._in_pairs:
            values = [self._pair(column & ~1)[column & 1]]
        else:
            offset, exists = self._tensor.offset(0, column), self._left > column
            values = [self._tensor.load(at + offset, exists & valid) for at, valid in self._lines]
        return values[0], values[-1]

    def _pair(self, column: int) -> list[Any]:
        if (0, column) not in self._runs:
            ((line, valid),) = self._lines
            address = line + self._tensor.offset(0, column)
            self._runs[0, column] = self._tensor.load_pair(address, (self._left > column) & valid)
        return self._runs[0, column]

    def _from_buffer(self, row: int, column: int) -> Any:
        storage, first = self._tensor.storage, column - column % self._run
        if (row, first) not in self._runs:
            address = self._addresses.at(self._segment, row, first)
            words = ptx.load_shared(address, self._run * storage.element_bytes)
            self._runs[row, first] = codec.unpack(words, storage.dtype, self._run)
        return self._runs[row, first][column - first]
