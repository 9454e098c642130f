"""Reductions within a tile. Each leaves partial results, which `finalize` then merges."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

from cutlass import Float32, Int32, Int64

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, select
from qgemm.backends.common.epilogue.evaluator import Evaluator
from qgemm.backends.common.epilogue.fragments import ROWS, held_columns
from qgemm.backends.common.epilogue.reducers import REDUCERS, Element, State
from qgemm.backends.common.epilogue.subtile import SubTile
from qgemm.frontend.ir.reductions import REDUCTIONS
from qgemm.planner.config.kernel import STRIP_ROWS
from qgemm.planner.config.signature import TOP_HEADER_WORDS, partials_name, partials_shape

WORD_BYTES = 4


def empty_state(reduction: str) -> State:
    return tuple({float: Float32, int: Int32}[type(x)](x) for x in REDUCTIONS[reduction].state)


def start_state(reduction: str, exists: Any, value: Any, index: Any) -> State:
    """Masks padding here, after the user's arithmetic, which may change its zeros."""
    words = zip(REDUCERS[reduction].start(value, index), empty_state(reduction), strict=True)
    return tuple(select(exists, word, empty) for word, empty in words)


class StateCell:
    """A `Cell` for each word of a state."""

    def __init__(self, initial: State) -> None:
        self._cells = [Cell(word) for word in initial]

    def get(self) -> State:
        return tuple(cell.value for cell in self._cells)

    def set(self, state: State) -> None:
        for cell, word in zip(self._cells, state, strict=True):
            cell.value = word


def partial_address(arguments: Arguments, position: int, *index: Any) -> Any:
    output = arguments.desc.program.outputs[position]
    _, middle, inner, words = partials_shape(arguments.config, output, arguments.sizes)
    offset = (Int64(index[0]) * middle + index[1]) * inner + index[2]
    return arguments.pointers[partials_name(position)] + offset * (words * WORD_BYTES)


def column_partials_of(arguments: Arguments, group: Any, start: Any) -> tuple[Any, Any]:
    """Where a group's partials begin. Ragged groups get a spare strip each, so none overlap."""
    return (0, start // STRIP_ROWS + group) if arguments.desc.varlen == "m" else (group, 0)


class StripReduction:
    """One returned reduction, over one strip."""

    def __init__(self, arguments: Arguments, position: int) -> None:
        self._arguments, self._position = arguments, position
        self._output = arguments.desc.program.outputs[position]
        self._name = str(self._output.reduction)
        self._reducer = REDUCERS[self._name]
        self._start = partial(start_state, self._name)
        self._rows = [StateCell(empty_state(self._name)) for _ in range(2)]

    def take(self, values: Evaluator) -> None:
        sub, columns, node = values.sub, self._output.columns, self._output.node
        spread, scan = values.spread_of(node), self._reducer.scan
        lane_column = (sub.lane & 3) << spread
        left = sub.columns_left(columns) - lane_column
        terms = [[cell.get()] for cell in self._rows]
        for segment in range(columns.segments):
            first = sub.first_column(columns, segment) + lane_column
            runs: tuple[list[Element], ...] = [], []
            for column in held_columns(columns.per_segment(sub.epi_tile.width), spread):
                pair, exists = values.value(node, spread, segment, column), left > column
                if self._output.axis == 0:
                    self._store_column(sub, pair, first + column, exists)
                elif scan:
                    for run, value in zip(runs, pair, strict=True):
                        run.append(Element(value, exists, column))
                else:
                    for row, value in zip(terms, pair, strict=True):
                        row.append(self._start(exists, value, first + column))
            if scan and self._output.axis == 1:
                for row, run in zip(terms, runs, strict=True):
                    row.append(scan(run, first))
        if self._output.axis == 1:
            for cell, row in zip(self._rows, terms, strict=True):
                cell.set(self._reducer.merge(row))
        if self._output.k:
            self._store_values(values)

    def _store_values(self, values: Evaluator) -> None:
        """For `topk`: a row's record has the tile's segments one after another, with padding."""
        sub, columns, node = values.sub, self._output.columns, self._output.node
        spread, tile_run = (
            values.spread_of(node),
            columns.per_segment(sub.arguments.config.epilogue_width),
        )
        run, held = 1 << spread, held_columns(columns.per_segment(sub.epi_tile.width), spread)
        first = TOP_HEADER_WORDS + columns.per_segment(sub.epi_tile.offset)
        for side, (index, exists) in enumerate(self._records(sub)):
            record = partial_address(self._arguments, self._position, *index)
            record += ((sub.lane & 3) << spread) * WORD_BYTES
            for segment, column in product(range(columns.segments), held[::run]):
                pairs = (values.value(node, spread, segment, column + i) for i in range(run))
                words = [pair[side].bitcast(Int32) for pair in pairs]
                address = record + (first + segment * tile_run + column) * WORD_BYTES
                ptx.store_global(address, run * WORD_BYTES, words, exists)

    def _records(self, sub: SubTile) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """The index of the partial results of this lane's two rows, and whether each exists."""
        tile = sub.work.column // self._arguments.config.epilogue_width
        batch = 0 if self._arguments.desc.varlen == "m" else sub.work.batch
        for ahead in ROWS:
            row = (sub.lane >> 2) + ahead
            exists = row < sub.rows_left()
            yield (tile, batch, sub.tensor_row() + row), exists

    def _store_column(self, sub: SubTile, pair: Any, column: Any, exists: Any) -> None:
        rows_left = sub.rows_left() - (sub.lane >> 2)
        top, rows = sub.row + (sub.lane >> 2), zip(ROWS, pair, strict=True)
        owned = [self._start(rows_left > row, value, top + row) for row, value in rows]
        total = self._reducer.merge_lanes(self._reducer.merge(owned), (4, 8, 16))
        matrix, strip = column_partials_of(self._arguments, sub.work.batch, sub.work.start)
        index = matrix, strip + sub.row // STRIP_ROWS, column
        self._store(index, total, exists & (sub.lane < 4))

    def finish(self, sub: SubTile) -> None:
        if self._output.axis == 0:
            return
        for (index, exists), cell in zip(self._records(sub), self._rows, strict=True):
            valid = ((sub.lane & 3) == 0) & exists
            self._store(index, self._reducer.merge_lanes(cell.get(), (1, 2)), valid)

    def _store(self, index: tuple[Any, ...], state: State, valid: Any) -> None:
        address = partial_address(self._arguments, self._position, *index)
        for i, word in enumerate(state):
            ptx.store_global(address + i * WORD_BYTES, WORD_BYTES, [word.bitcast(Int32)], valid)
