"""Scales in blocks of 128 that each consumer thread loads for itself, a stage ahead."""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Float32, Int64, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl.flow import Cell, larger, quotient_up, when
from qgemm.backends.common.dsl.ptx import assemble, load_global
from qgemm.backends.common.epilogue.fragments import Pair
from qgemm.backends.common.producer.block_scales import first_scale, scale_step
from qgemm.backends.common.work import WorkTile


class _OperandScales:
    """Of some rows or columns. One past the edge takes the first's, since its sums are masked."""

    def __init__(self, context: Context, work: WorkTile, name: str, lines: Sequence[Any]) -> None:
        arguments = context.arguments
        sources = (larger(work.source_line(arguments, name, line), 0) for line in lines)
        starts = (first_scale(arguments, work, name, source) for source in sources)
        # Shuffled, or ptxas would compute them again for every stage. The zero hides that all lanes
        # load one scale of B, which ptxas would wait for at once, to put it in a uniform register.
        lane = cute.arch.lane_idx()
        zero = Int64(cute.arch.shuffle_sync(lane, lane) >> 5)
        self._starts = [cute.arch.shuffle_sync(x + zero, lane) for x in starts]
        self._step = scale_step(arguments, name)
        self.values = [Cell(Float32(0)) for _ in lines]

    def load(self, k_tile: Any) -> None:
        for start, cell in zip(self._starts, self.values, strict=True):
            address = start + Int64(k_tile) * self._step
            cell.value = load_global(address, 4)[0].bitcast(Float32)


class LoadedScales:
    """For a warp whose one strip starts at `first_row` of the tile. A stage is one block deep."""

    def __init__(self, context: Context, work: WorkTile, first_row: Any) -> None:
        self._run, top = context.config.scale_loads[1].run, first_row + (cute.arch.lane_idx() >> 2)
        self._a = _OperandScales(context, work, "a", (top, top + 8))
        self._b = _OperandScales(context, work, "b", range(0, context.config.tile[1], self._run))
        self._end = quotient_up(work.depth(context.arguments), context.config.tile[2])

    def load(self, k_tile: Any) -> None:
        """Behind a branch, so that ptxas cannot move the last `factors` below these loads. They
        would share a scoreboard, and wait for them, which costs 4%."""
        with when(k_tile < self._end):
            self._a.load(k_tile)
            self._b.load(k_tile)

    def factors(self) -> Callable[[int], Pair]:
        """For each column of the tile, from the scales that were loaded last."""
        top, bottom = (cell.value for cell in self._a.values)
        columns = (cell.value for cell in self._b.values)
        pairs = [(_multiply_here(top, x), _multiply_here(bottom, x)) for x in columns]
        return lambda column: pairs[column // self._run]


def _multiply_here(x: Any, y: Any) -> Any:
    """LLVM would sink plain arithmetic to where it is used."""
    return assemble("mul.f32 $0, $1, $2;", [Float32], x, y)[0]
