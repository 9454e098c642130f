"""The consumers' side: they move sums from TMEM to registers, and free it at once.

The next tile's product then overlaps the epilogue, and most of the draining too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from cutlass import Float32, cute

from qgemm.backends.common.accumulator import Accumulator, sum_type
from qgemm.backends.common.consumer.warps import Mainloop
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.convert.code_fragments import fragments_of_b
from qgemm.backends.common.convert.staged_lines import Groups
from qgemm.backends.common.dsl.flow import either, loop
from qgemm.backends.common.producer.block_scales import StageScales
from qgemm.backends.common.work import WorkTile
from qgemm.backends.sm100 import pair, tcgen05
from qgemm.backends.sm100.accumulators import first_column, shared_columns
from qgemm.backends.sm100.decoded import BLOCK_COLUMNS, DecodedStages
from qgemm.planner.arch.sm100 import PROMOTED_COLUMNS
from qgemm.planner.config.kernel import STRIP_ROWS, WARP

# In columns. ptxas cannot always find registers for wide loads whose sums a loop updates.
_WIDEST_LOAD, _WIDEST_SPLIT_LOAD = 64, 8


class DrainingMainloop(Mainloop):
    def __init__(self, context: Context, mma_group: MmaGroup, tmem: Any) -> None:
        super().__init__(context, mma_group)
        self._pipeline = context.pipelines["accumulator"]
        self._sums = self._pipeline.state(producer=False)
        # A warp reaches only its own quarter of the lanes, which two warps share.
        self._first_lane = (mma_group.warp & 3) * WARP + (mma_group.warp >> 2) * STRIP_ROWS
        self._strip = tmem + (self._first_lane << 16)

    @property
    def strips(self) -> Sequence[Any]:
        return super().strips if self.context.config.swap_ab else [self._first_lane]

    @property
    def first_column(self) -> Any:
        return self._first_lane

    @contextmanager
    def _accumulator(self) -> Iterator[Any]:
        """Holds the next full one, and gives the address of this warp's lanes in it."""
        self._pipeline.wait_until_full(self._sums)
        tcgen05.fence("after")
        yield self._strip + first_column(self.context.config, self._sums, producer=False)
        tcgen05.wait_for_loads()
        tcgen05.fence("before")
        cute.arch.sync_warp()
        signal = pair.signal_first if self.context.config.paired else pair.signal_own
        signal(self._pipeline.empty_address(self._sums.index.value))
        self._sums.advance()

    @contextmanager
    def _scales(self) -> Iterator[Any]:
        """Holds a stage while its block scales are read. Only this CTA's threads load those."""
        stages = self.context.stages
        stages.wait_until_full(self.state)
        yield self.state.index.value
        cute.arch.sync_warp()
        pair.signal_own(stages.empty_address(self.state.index.value))
        self.state.advance()

    def _load(self, address: Any, columns: range) -> Iterator[tuple[int, list[Any]]]:
        """A power of two of the columns at a time, and at most their `step`."""
        dtype, first = sum_type(self.context.desc), columns.start
        while first < columns.stop:
            width = min(columns.step, 1 << (columns.stop - first).bit_length() - 1)
            yield first, [word.bitcast(dtype) for word in tcgen05.load(address + first, width)]
            first += width

    def _drain(self) -> Accumulator:
        config, n = self.context.config, self.context.config.mma_columns
        sums, shared = Accumulator(1, n, sum_type(self.context.desc)), shared_columns(config)
        widest = _WIDEST_SPLIT_LOAD if config.splits else _WIDEST_LOAD

        def take(address: Any, first: int, end: int) -> None:
            for column, values in self._load(address, range(first, end, widest)):
                sums.put(0, column, values)

        def take_in_turn(before: tuple[int, int], after: tuple[int, int]) -> None:
            with self._accumulator() as address:
                take(address, *before)
            take(address, *after)

        if not shared:
            take_in_turn((0, n), (n, n))
            return sums
        # The first accumulator shares its last columns, and the second its first ones.
        head, tail = (0, shared), (n - shared, n)
        address = self._strip + first_column(config, self._sums, producer=False)
        is_first = self._sums.phase.value == 0
        either(is_first, partial(take_in_turn, tail, head), partial(take_in_turn, head, tail))
        take(address, shared, n - shared)
        tcgen05.wait_for_loads()
        return sums

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        context, n = self.context, self.context.config.mma_columns
        if not context.desc.arithmetic.promotes:
            return self._drain()
        totals = Accumulator(1, n, Float32).filled()
        for _ in loop(0, work.k_tiles(context.arguments)):
            with self._scales() as stage:
                factors = StageScales(context, stage, self._first_lane)
                with self._accumulator() as address:
                    for first, values in self._load(address, range(0, n, PROMOTED_COLUMNS)):
                        totals.promote(0, first, values, factors.at)
        return totals

    def pass_over(self, work: WorkTile) -> None:
        if not self.context.desc.arithmetic.promotes:
            with self._accumulator():
                return
        for _ in loop(0, work.k_tiles(self.context.arguments)):
            with self._scales(), self._accumulator():
                pass


class DequantMainloop(DrainingMainloop):
    """Swapped, with a narrow B. The issuer takes its rows from TMEM, as CUTLASS's does."""

    def __init__(self, context: Context, mma_group: MmaGroup, tmem: Any) -> None:
        super().__init__(context, mma_group, tmem)
        self._decoded = DecodedStages(context, producer=True)

    def _store(self, stage_column: Any, groups: Groups) -> None:
        for _, block, fragments in groups:
            words = [word for fragment in fragments for word in fragment]
            tcgen05.store(self._strip + stage_column + block * BLOCK_COLUMNS, words)

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        """The issuer's commit frees each stage, since it follows these warps' reads."""
        b = fragments_of_b(self.context, work, [self._first_lane])
        for _ in loop(0, work.k_tiles(self.context.arguments)):
            b.look_ahead()
            self.context.stages.wait_until_full(self.state)
            with self._decoded.filling() as column:
                b.decode(self.state.index.value, partial(self._store, column))
            self.state.advance()
        return self._drain()

    def pass_over(self, work: WorkTile) -> None:
        for _ in loop(0, work.k_tiles(self.context.arguments)):
            with self._decoded.filling():
                self.state.advance()
        super().pass_over(work)
