"""Reductions whose results the epilogue goes on using, where a tile or a cluster holds their input.

A row of a tile lies in four lanes, so the warp sweeps its strip once for each link of a chain of
reductions, and trades only the totals.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from cutlass import Float32, cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl.flow import when
from qgemm.backends.common.epilogue.evaluator import Evaluator, block_key, uniform_values
from qgemm.backends.common.epilogue.fragments import NATIVE_SPREAD, ROWS, held_columns
from qgemm.backends.common.epilogue.inputs import TileInputs
from qgemm.backends.common.epilogue.maths import OPERATIONS
from qgemm.backends.common.epilogue.reducers import REDUCERS, State
from qgemm.backends.common.epilogue.reductions import StateCell, empty_state, start_state
from qgemm.backends.common.epilogue.row_exchange import RowExchange
from qgemm.backends.common.epilogue.subtile import SubTile, Uniform
from qgemm.frontend.ir.reductions import REDUCTIONS
from qgemm.frontend.ir.sweeps import sweeps_within_tile
from qgemm.planner.config.kept import ROW_TOTALS

_ROW_LANES = (1, 2)  # the distances between them


class KeptReductions:
    """All the sweeps over a warp's strips that come before the one that stores."""

    def __init__(self, context: Context, inputs: TileInputs) -> None:
        config = context.config
        self._exchange = RowExchange(context) if ROW_TOTALS in config.region else None
        program, staged = config.desc.program, bool(config.staging.load_buffer_bytes)
        self._inputs, self._epi_tiles = inputs, len(config.staging.epi_tiles)
        self._sweeps = [
            (reductions, staged and any(program.nodes[i].op == "tile" for i in read))
            for reductions, read in sweeps_within_tile(program)
        ]

    def _strips(self, subs: Sequence[SubTile]) -> list[list[SubTile]]:
        return [list(subs[i : i + self._epi_tiles]) for i in range(0, len(subs), self._epi_tiles)]

    def visits(self, subs: Sequence[SubTile]) -> list[SubTile]:
        """The sub-tiles whose `Tile` inputs these sweeps wait for, in order."""
        times = sum(loads for _, loads in self._sweeps)
        return [sub for strip in self._strips(subs) for sub in strip * times]

    def run(self, subs: Sequence[SubTile], accumulator: Accumulator) -> list[SubTile]:
        """The same sub-tiles, with the results."""
        visits, visit, results = [*self.visits(subs), *subs], 0, []
        for strip in self._strips(subs):
            known: Uniform = {}
            for indices, loads in self._sweeps:
                known = uniform_values(replace(strip[0], known=known))
                reductions = [_KeptReduction(index, strip) for index in indices]
                for sub in strip:
                    buffer = self._inputs.wait(visit) if loads else None
                    with when(sub.is_needed()):
                        values = Evaluator(sub, accumulator, buffer, known)
                        for reduction in reductions:
                            reduction.take(values)
                        if loads:  # TMA overwrites what was just read
                            cute.arch.fence_proxy("async.shared", space="cta")
                            cute.arch.sync_warp()
                    if loads:
                        self._inputs.refill(visit, visits)
                        visit += 1
                for reduction in reductions:
                    reduction.finish(known, self._exchange)
            results += [replace(sub, known=known) for sub in strip]
        return results


class _KeptReduction:
    """One of them, over one strip."""

    def __init__(self, index: int, subs: Sequence[SubTile]) -> None:
        """`subs` are the strip's sub-tiles."""
        nodes = subs[0].arguments.desc.program.nodes
        self._index, self._node, self._first = index, nodes[index], subs[0]
        self._name, self._block = self._node.reduction, self._node.reduced_block
        columns = nodes[self._node.inputs[0]].columns
        assert columns is not None
        self._columns = columns
        keys = (self._key(sub, *place) for sub in subs for place in self._places(sub))
        self._totals = {
            key: [StateCell(empty_state(self._name)) for _ in ROWS] for key in dict.fromkeys(keys)
        }

    def _places(self, sub: SubTile, spread: int = NATIVE_SPREAD) -> list[tuple[int, int]]:
        """The segments and columns that a lane holds."""
        held = held_columns(self._columns.per_segment(sub.epi_tile.width), spread)
        return [(segment, column) for segment in range(self._columns.segments) for column in held]

    def _key(self, sub: SubTile, segment: int, column: int) -> Hashable:
        return block_key(self._node, sub, segment, column) if self._block else self._index

    def take(self, values: Evaluator) -> None:
        sub, source = values.sub, self._node.inputs[0]
        spread = values.spread_of(source)
        if self._block and self._columns.block_run(self._block) % (4 << spread):
            spread = NATIVE_SPREAD  # so that a row's four lanes are within one block
        left = sub.columns_left(self._columns) - ((sub.lane & 3) << spread)
        terms: dict[Hashable, list[list[State]]] = defaultdict(list)
        for segment, column in self._places(sub, spread):
            # A block lies wholly on one side of the edge, so padding never meets a real column.
            exists = bool(self._block) or left > column
            pair = values.value(source, spread, segment, column)
            states = [start_state(self._name, exists, value, None) for value in pair]
            terms[self._key(sub, segment, column)].append(states)
        for key, pairs in terms.items():
            for cell, row in zip(self._totals[key], zip(*pairs, strict=True), strict=True):
                cell.set(REDUCERS[self._name].merge([cell.get(), *row]))

    def finish(self, uniform: Uniform, exchange: RowExchange | None) -> None:
        reducer = REDUCERS[self._name]
        for key, cells in self._totals.items():
            totals = [reducer.merge_lanes(cell.get(), _ROW_LANES) for cell in cells]
            if exchange and not self._block:
                shares = exchange.share(self._name, totals, self._first)
                totals = [reducer.merge_lanes(share, _ROW_LANES) for share in shares]
            top, bottom = map(reducer.finish, totals)
            if REDUCTIONS[self._name].averages:
                count = Float32(self._block or self._columns.width(self._first.arguments.sizes.n))
                top, bottom = (OPERATIONS["div"](total, count) for total in (top, bottom))
            uniform[key] = top, bottom
