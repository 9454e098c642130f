"""Hopper's mainloops. Rows and columns here are the instruction's: swapped, its rows are B's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from cutlass import Float32, cute
from cutlass.cute.nvgpu import warpgroup

from qgemm.backends.common.accumulator import Accumulator, RoundedSums, sum_type
from qgemm.backends.common.consumer.warps import Mainloop
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.convert.affine import SHRINKAGE
from qgemm.backends.common.convert.code_fragments import fragments_of_b
from qgemm.backends.common.dsl import codec
from qgemm.backends.common.dsl.flow import Cell, loop, repeat_while, switch
from qgemm.backends.common.work import WorkTile
from qgemm.backends.sm90.dequant_mma import multiply_stage
from qgemm.backends.sm90.dequant_wgmma import (
    DequantWgmma,
    PipelinedDequantWgmma,
    first_lines,
)
from qgemm.backends.sm90.transposing_wgmma import TransposingWgmma
from qgemm.backends.sm90.wgmma import DSL_TYPES, InlineWgmma, MmaTile, Wgmma
from qgemm.frontend.ir.program import output_name
from qgemm.planner.config.kernel import STRIP_ROWS


class WgmmaMainloop(Mainloop):
    def __init__(self, context: Context, mma_group: MmaGroup) -> None:
        super().__init__(context, mma_group)
        config, (m, n, _) = context.config, context.config.tile
        if config.swap_ab:
            rows = n * 4 // mma_group.warps  # of one warpgroup
            self.whole = MmaTile((mma_group.warp >> 2) * rows if rows < n else 0, rows, 0, m)
        else:
            self.whole = MmaTile(mma_group.first_row, config.mma_group_rows, 0, n)

    def wgmma(self, work: WorkTile, mma_tile: MmaTile) -> Wgmma | InlineWgmma | DequantWgmma:
        if self.context.config.dequantizes_in_registers:
            return DequantWgmma(self.context, mma_tile, work)
        inline = self.context.desc.arithmetic.a.staged.name not in DSL_TYPES
        return (InlineWgmma if inline else Wgmma)(self.context, mma_tile)

    @property
    def first_column(self) -> Any:
        return self.whole.first_row + (self.mma_group.warp & 3) * STRIP_ROWS


class AccumulatingMainloop(WgmmaMainloop):
    """The tensor cores sum the whole of K, with one group of instructions always in flight."""

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        return self._multiply(work, issued, self.whole)

    def _multiply(self, work: WorkTile, issued: Callable[[], None], part: MmaTile) -> Accumulator:
        stages, state, wgmma = self.context.stages, self.state, self.wgmma(work, part)
        sums = Accumulator(part.strips, part.columns, sum_type(self.context.desc))
        stages.wait_until_full(state)
        wgmma.issue(sums, state.index.value, overwrite=True)
        in_flight = Cell(state.index.value)
        state.advance()
        for _ in self._repeat(work.k_tiles(self.context.arguments) - 1):
            stages.wait_until_full(state)
            wgmma.issue(sums, state.index.value, overwrite=False)
            warpgroup.wait_group(1)
            stages.release(in_flight.value)
            in_flight.value = state.index.value
            state.advance()
        issued()
        warpgroup.wait_group(0)
        stages.release(in_flight.value)
        return sums

    def _repeat(self, count: Any) -> Iterator[Any]:
        return loop(0, count)


class TrimmingMainloop(AccumulatingMainloop):
    """The same with a loop for each trim, since an instruction's width is part of its name."""

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        context, whole = self.context, self.whole
        config, result = context.config, context.desc.storage[output_name(0)].dtype
        # Each loop has its later strips in other registers. Moving them all unrounded would spill.
        rounds = whole.strips > 1 and config.stores_transposed and not config.tiling.divides_k
        shape = whole.strips, whole.columns
        sums = RoundedSums(*shape) if rounds else Accumulator(*shape, sum_type(context.desc))

        def without(trim: int) -> None:
            part = self._multiply(work, issued, whole._replace(columns=whole.columns - trim))
            for strip in range(sums.strips):
                held = codec.pack(part.get(strip), result) if rounds else part.get(strip)
                sums.put(strip, 0, held + [sums.dtype(0)] * (sums.columns // 2 - len(held)))

        switch(context.arguments.sizes.trim, context.config.trims, without)
        return sums

    def _repeat(self, count: Any) -> Iterator[Any]:
        """The vote keeps LLVM from adding a branch round each loop. With four of those, ptxas
        gives up its uniform registers, and kernels that split K spill."""
        left = Cell(count)
        for _ in repeat_while(lambda: cute.arch.vote_any_sync(left.value > 0)):
            left.value -= 1
            yield


class DequantMainloop(WgmmaMainloop):
    """The same for a narrow B, whose fragments' registers allow one stage at a time."""

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        stages, state = self.context.stages, self.state
        wgmma = DequantWgmma(self.context, self.whole, work)
        sums = Accumulator(self.whole.strips, self.whole.columns, Float32).filled()
        for _ in loop(0, work.k_tiles(self.context.arguments)):
            wgmma.look_ahead()
            stages.wait_until_full(state)
            wgmma.accumulate(sums, state.index.value)
            stages.release(state.index.value)
            state.advance()
        issued()
        return sums


class PipelinedDequantMainloop(WgmmaMainloop):
    """The same for many rows: a stage's last WGMMAs run while the next stage is decoded."""

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        stages, state = self.context.stages, self.state
        wgmma = PipelinedDequantWgmma(self.context, self.whole, work)
        sums = Accumulator(self.whole.strips, self.whole.columns, Float32).filled()
        wgmma.look_ahead()
        stages.wait_until_full(state)
        wgmma.begin_stage(sums, state.index.value, lambda: None)
        for _ in loop(1, work.k_tiles(self.context.arguments)):
            previous = state.index.value
            wgmma.end_stage(sums, previous)
            state.advance()
            wgmma.look_ahead()
            stages.wait_until_full(state)
            wgmma.begin_stage(sums, state.index.value, partial(stages.wait_until_full, state))
            stages.release(previous)
        wgmma.end_stage(sums, state.index.value)
        issued()
        warpgroup.wait_group(0)
        stages.release(state.index.value)
        state.advance()
        return sums


class WarpDequantMainloop(WgmmaMainloop):
    """The same for few rows, by warp MMA, for which no warp waits for another."""

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        context, state = self.context, self.state
        weights = fragments_of_b(context, work, first_lines(context, self.whole))
        sums = Accumulator(self.whole.strips, self.whole.columns, Float32).filled()
        for _ in loop(0, work.k_tiles(context.arguments)):
            weights.look_ahead()
            context.stages.wait_until_full(state)
            stage = state.index.value
            weights.decode(stage, partial(multiply_stage, context, sums, stage))
            cute.arch.sync_warp()
            context.stages.release(stage)
            state.advance()
        issued()
        if context.config.decodes_in_one_fma:
            for strip in range(sums.strips):
                sums.put(strip, 0, [x * SHRINKAGE for x in sums.get(strip)])
        return sums


class TransposingMainloop(WgmmaMainloop):
    """The same for fp32 across K. While one warpgroup loads its fragments, another multiplies."""

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        stages, state = self.context.stages, self.state
        wgmma = TransposingWgmma(self.context, self.whole)
        sums = Accumulator(self.whole.strips, self.whole.columns, Float32).filled()
        for _ in loop(0, work.k_tiles(self.context.arguments)):
            stages.wait_until_full(state)
            wgmma.accumulate(sums, state.index.value)
            stages.release(state.index.value)
            state.advance()
        issued()
        return sums
