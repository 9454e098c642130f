"""The consumers' side: they move sums from TMEM to registers, and free it at once.

The next tile's product then overlaps the epilogue, even where only one accumulator fits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cutlass import Float32, Int64, cute

from qgemm.backends.common.accumulator import Accumulator, sum_type
from qgemm.backends.common.consumer.warps import Mainloop
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.dsl.flow import loop
from qgemm.backends.common.producer.block_scales import StageScales
from qgemm.backends.common.smem import shared_pointer
from qgemm.backends.common.work import WorkTile
from qgemm.backends.sm100 import pair, tcgen05
from qgemm.planner.arch.sm100 import PROMOTED_COLUMNS
from qgemm.planner.config.kernel import STRIP_ROWS, WARP

# In columns. ptxas cannot always find registers for wide loads whose sums a loop updates.
_WIDEST_LOAD, _WIDEST_SPLIT_LOAD = 64, 8


def _arrive(barrier: Any) -> None:
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(shared_pointer(Int64, barrier, 8))


class DrainingMainloop(Mainloop):
    def __init__(self, context: Context, mma_group: MmaGroup, tmem: Any) -> None:
        super().__init__(context, mma_group)
        self._pipeline = context.pipelines["accumulator"]
        self._sums = self._pipeline.state(producer=False)
        self._strip = tmem + (self.strips[0] << 16)

    @property
    def strips(self) -> Sequence[Any]:
        """A warp reaches only its own quarter of the lanes, which two warps share."""
        return [(self.mma_group.warp & 3) * WARP + (self.mma_group.warp >> 2) * STRIP_ROWS]

    @contextmanager
    def _accumulator(self) -> Iterator[None]:
        self._pipeline.wait_until_full(self._sums)
        tcgen05.fence("after")
        yield
        tcgen05.wait_for_loads()
        tcgen05.fence("before")
        cute.arch.sync_warp()
        signal = pair.signal_first if self.context.config.paired else _arrive
        signal(self._pipeline.empty_address(self._sums.index.value))
        self._sums.advance()

    @contextmanager
    def _scales(self) -> Iterator[Any]:
        """Holds a stage while its block scales are read. Only this CTA's threads load those."""
        stages = self.context.stages
        stages.wait_until_full(self.state)
        yield self.state.index.value
        cute.arch.sync_warp()
        _arrive(stages.empty_address(self.state.index.value))
        self.state.advance()

    def _load(self, widest: int) -> Iterator[tuple[int, list[Any]]]:
        """The accumulator, a power of two of columns at a time."""
        n, dtype, first = self.context.config.tile[1], sum_type(self.context.desc), 0
        while first < n:
            width = min(widest, 1 << (n - first).bit_length() - 1)
            words = tcgen05.load(self._strip + self._sums.index.value * n + first, width)
            yield first, [word.bitcast(dtype) for word in words]
            first += width

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        context, n = self.context, self.context.config.tile[1]
        if not context.desc.arithmetic.promotes:
            sums = Accumulator(1, n, sum_type(context.desc))
            widest = _WIDEST_SPLIT_LOAD if context.config.splits else _WIDEST_LOAD
            with self._accumulator():
                for first, values in self._load(widest):
                    sums.put(0, first, values)
            return sums
        totals = Accumulator(1, n, Float32).filled()
        for _ in loop(0, work.k_tiles(context.arguments)):
            with self._scales() as stage:
                factors = StageScales(context, stage, self.strips[0])
                with self._accumulator():
                    for first, values in self._load(PROMOTED_COLUMNS):
                        totals.promote(0, first, values, factors.at)
        return totals

    def pass_over(self, work: WorkTile) -> None:
        if not self.context.desc.arithmetic.promotes:
            with self._accumulator():
                return
        for _ in loop(0, work.k_tiles(self.context.arguments)):
            with self._scales(), self._accumulator():
                pass
