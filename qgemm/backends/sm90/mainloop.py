"""Hopper's mainloops. Rows and columns here are the instruction's: swapped, its rows are B's."""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, cute
from cutlass.cute.nvgpu import warpgroup

from qgemm.backends.common.accumulator import Accumulator, sum_type
from qgemm.backends.common.consumer import Mainloop
from qgemm.backends.common.context import Context, Crew
from qgemm.backends.common.flow import Cell, loop
from qgemm.backends.common.stage_scales import StageFactors
from qgemm.backends.common.work import Work
from qgemm.backends.sm90.narrow_weights import WideningWgmma
from qgemm.backends.sm90.space import WGMMA_ROWS
from qgemm.backends.sm90.transposition import transposed
from qgemm.backends.sm90.wgmma import InlineWgmma, Rectangle, Wgmma
from qgemm.planner.blueprint import STRIP_ROWS


class _WgmmaMainloop(Mainloop):
    def __init__(self, context: Context, crew: Crew) -> None:
        super().__init__(context, crew)
        blueprint, (m, n, _) = context.blueprint, context.blueprint.tile
        if blueprint.swapped:
            self.whole = Rectangle((crew.warp >> 2) * (n // 2), n // 2, 0, m)
        else:
            self.whole = Rectangle(crew.first_row, blueprint.crew_rows, 0, n)

    def wgmma(self, work: Work, rectangle: Rectangle) -> Wgmma | InlineWgmma | WideningWgmma:
        if self.context.blueprint.widens_in_registers:
            return WideningWgmma(self.context, rectangle, work)
        inline = self.context.form.arithmetic.staged("a") in InlineWgmma.TYPES
        return (InlineWgmma if inline else Wgmma)(self.context, rectangle)

    def as_strips(self, sums: Accumulator) -> Accumulator:
        if not self.context.blueprint.swapped:
            return sums
        return transposed(self.context, self.crew, sums, self.whole.first_row)


class AccumulatingMainloop(_WgmmaMainloop):
    """The tensor cores sum the whole of K, with one group of instructions always in flight."""

    def multiply(self, work: Work, issued: Callable[[], None]) -> Accumulator:
        stages, cursor, wgmma = self.context.stages, self.cursor, self.wgmma(work, self.whole)
        sums = Accumulator(self.whole.strips, self.whole.columns, sum_type(self.context.form))
        stages.wait_until_full(cursor)
        wgmma.issue(sums, cursor.index.value, overwrite=True)
        in_flight = Cell(cursor.index.value)
        cursor.advance()
        for _ in loop(1, work.k_tiles(self.context.arguments)):
            stages.wait_until_full(cursor)
            wgmma.issue(sums, cursor.index.value, overwrite=False)
            warpgroup.wait_group(1)
            stages.release(in_flight.value)
            in_flight.value = cursor.index.value
            cursor.advance()
        issued()
        warpgroup.wait_group(0)
        stages.release(in_flight.value)
        return sums


class WideningMainloop(_WgmmaMainloop):
    """The same for a narrow B, whose fragments' registers allow one stage at a time."""

    def multiply(self, work: Work, issued: Callable[[], None]) -> Accumulator:
        stages, cursor = self.context.stages, self.cursor
        wgmma = WideningWgmma(self.context, self.whole, work)
        sums = Accumulator(self.whole.strips, self.whole.columns, Float32).filled()
        for _ in loop(0, work.k_tiles(self.context.arguments)):
            wgmma.look_ahead()
            stages.wait_until_full(cursor)
            wgmma.accumulate(sums, cursor.index.value)
            stages.release(cursor.index.value)
            cursor.advance()
        return sums


class PromotingMainloop(_WgmmaMainloop):
    """Each stage is summed apart, a part of the tile at a time, then scaled and added in fp32.

    While one warpgroup adds, the tensor cores work for the others.
    """

    def multiply(self, work: Work, issued: Callable[[], None]) -> Accumulator:
        context, whole, width = self.context, self.whole, self.context.blueprint.mma_columns
        rectangles = [
            (strip, Rectangle(whole.first_row + strip * WGMMA_ROWS, WGMMA_ROWS, first, width))
            for strip in range(whole.strips)
            for first in range(0, whole.columns, width)
        ]
        parts = [(strip, part, self.wgmma(work, part)) for strip, part in rectangles]
        totals = Accumulator(whole.strips, whole.columns, Float32).filled()
        sums = Accumulator(1, width, sum_type(context.form))
        for _ in loop(0, work.k_tiles(context.arguments)):
            for *_, wgmma in parts:
                if isinstance(wgmma, WideningWgmma):
                    wgmma.look_ahead()
            context.stages.wait_until_full(self.cursor)
            stage = self.cursor.index.value
            for number, (strip, part, wgmma) in enumerate(parts, 1):
                wgmma.issue(sums, stage, overwrite=True)
                row = part.first_row + (context.warp & 3) * STRIP_ROWS
                factors = StageFactors(context, stage, row)
                warpgroup.wait_group(0)
                if number == len(parts) and factors.all_read:
                    self._release(stage)
                totals.promote(strip, part.first_column, sums.get(0), factors.at)
            if not factors.all_read:
                self._release(stage)
            self.cursor.advance()
        issued()
        return totals

    def _release(self, stage: Any) -> None:
        cute.arch.sync_warp()  # one lane speaks for the scales that all have read
        self.context.stages.release(stage)
