"""Hopper's mainloops that sum each stage apart, and promote it to fp32."""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, cute
from cutlass.cute.nvgpu import warpgroup

from qgemm.backends.common.accumulator import Accumulator, sum_type
from qgemm.backends.common.dsl.flow import loop, when
from qgemm.backends.common.producer.block_scales import StageScales
from qgemm.backends.common.work import WorkTile
from qgemm.backends.sm90.dequant_wgmma import (
    ByteWgmma,
    DequantWgmma,
    HeldFragments,
)
from qgemm.backends.sm90.loaded_scales import LoadedScales
from qgemm.backends.sm90.mainloop import WgmmaMainloop
from qgemm.backends.sm90.wgmma import MmaTile
from qgemm.planner.arch.sm90 import WGMMA_ROWS
from qgemm.planner.config.kernel import STRIP_ROWS


class PromotingMainloop(WgmmaMainloop):
    """Each stage is summed apart, a part of the tile at a time, then scaled and added in fp32.

    While one warpgroup adds, the tensor cores work for the others.
    """

    def _parts(self, work: WorkTile) -> list[tuple[int, MmaTile, Any]]:
        """The strip, the rectangle and the instructions of each."""
        whole, width = self.whole, self.context.config.mma_columns
        mma_tiles = [
            (strip, MmaTile(whole.first_row + strip * WGMMA_ROWS, WGMMA_ROWS, first, width))
            for strip in range(whole.strips)
            for first in range(0, whole.columns, width)
        ]
        return [(strip, part, self.wgmma(work, part)) for strip, part in mma_tiles]

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        context, whole, state = self.context, self.whole, self.state
        parts, waits_ahead = self._parts(work), context.config.waits_a_stage_ahead
        totals = Accumulator(whole.strips, whole.columns, Float32).filled()
        sums, count = self._new_sums(), work.k_tiles(context.arguments)
        if waits_ahead:
            context.stages.wait_until_full(state)
        for k_tile in loop(0, count):
            for *_, wgmma in parts:
                if isinstance(wgmma, DequantWgmma):
                    wgmma.look_ahead()
            if not waits_ahead:
                context.stages.wait_until_full(state)
            stage = state.index.value
            for number, (strip, part, wgmma) in enumerate(parts, 1):
                wgmma.issue(sums, stage, overwrite=True)
                if context.config.tile_warps > 8:
                    cute.arch.sync_warp()  # or ptxas may wait for the scales before the last WGMMA
                factors = self._stage_scales(stage, part)
                if number == len(parts) and waits_ahead:
                    self._advance_and_wait(k_tile, count)
                warpgroup.wait_group(0)
                if number == len(parts) and factors.all_read:
                    self._release(stage)
                totals.promote(strip, part.first_column, sums.get(0), factors.at)
            if not factors.all_read:
                self._release(stage)
            if not waits_ahead:
                state.advance()
        issued()
        return totals

    def _new_sums(self) -> Accumulator:
        return Accumulator(1, self.context.config.mma_columns, sum_type(self.context.desc))

    def _stage_scales(self, stage: Any, part: MmaTile) -> StageScales:
        row = part.first_row + (self.context.warp & 3) * STRIP_ROWS
        return StageScales(self.context, stage, row)

    def _advance_and_wait(self, k_tile: Any, end: Any) -> None:
        """Even a barrier that is complete takes time to test, so a running WGMMA hides that."""
        self.state.advance()
        with when(k_tile + 1 < end):
            self.context.stages.wait_until_full(self.state)

    def _release(self, stage: Any) -> None:
        cute.arch.sync_warp()  # every lane has read its scales
        self.context.stages.release(stage)


class DoubleBufferedMainloop(PromotingMainloop):
    """The same for a small tile: a stage is promoted while the next is summed in other registers.

    Each WGMMA ends before the next is issued. With two in flight across the loop's back edge,
    ptxas would serialise them all.
    """

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        stages, state, ((_, part, wgmma),) = self.context.stages, self.state, self._parts(work)
        totals = Accumulator(1, part.columns, Float32).filled()
        first, second = self._new_sums(), self._new_sums()
        count = work.k_tiles(self.context.arguments)

        def begin(sums: Accumulator) -> None:
            stages.wait_until_full(state)
            wgmma.issue(sums, state.index.value, overwrite=True)

        def promote(sums: Accumulator, following: Accumulator | None = None) -> None:
            stage = state.index.value
            factors = self._stage_scales(stage, part)
            state.advance()
            if following:
                stages.wait_until_full(state)
            warpgroup.wait_group(0)
            if following:
                wgmma.issue(following, state.index.value, overwrite=True)
            if factors.all_read:
                self._release(stage)
            totals.promote(0, 0, sums.get(0), factors.at)
            if not factors.all_read:
                self._release(stage)

        with when(count & 1 == 0):  # the rest takes an odd number of stages
            begin(second)
            promote(second)
        begin(first)
        for _ in loop(0, (count - 1) >> 1):
            promote(first, second)
            promote(second, first)
        promote(first)
        issued()
        return totals


class ScaleLoadingMainloop(PromotingMainloop):
    """The same for the widest tile, whose scales do not pass through shared memory."""

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        context, whole, parts = self.context, self.whole, self._parts(work)
        totals = Accumulator(whole.strips, whole.columns, Float32).filled()
        sums, scales = self._new_sums(), LoadedScales(context, work, self.strips[0])
        scales.load(work.first_k_tile)
        first, end = work.k_range(context.arguments)
        context.stages.wait_until_full(self.state)
        for k_tile in loop(first, end):
            stage = self.state.index.value
            for number, (strip, part, wgmma) in enumerate(parts, 1):
                wgmma.issue(sums, stage, overwrite=True)
                if number == 1:
                    factors = scales.factors()
                    scales.load(k_tile + 1)
                if number == len(parts):
                    self._advance_and_wait(k_tile, end)
                warpgroup.wait_group(0)
                if number == len(parts):
                    context.stages.release(stage)
                totals.promote(strip, part.first_column, sums.get(0), factors)
        issued()
        return totals


class TallByteMainloop(PromotingMainloop):
    """The same for 4-bit weights by many rows of an 8-bit A, whose halves share each decoding."""

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        context, whole, state = self.context, self.whole, self.state
        wgmma, half = ByteWgmma(context, whole, work), context.config.mma_columns
        totals = Accumulator(1, whole.columns, Float32).filled()
        sums = self._new_sums()
        for _ in loop(0, work.k_tiles(context.arguments)):
            context.stages.wait_until_full(state)
            stage = state.index.value
            fragments = wgmma.decode(stage)
            wgmma.issue(sums, stage, fragments)
            wgmma.look_ahead()
            factors = StageScales(context, stage, self.first_column, wgmma.scales())
            warpgroup.wait_group(0)
            totals.promote(0, 0, sums.get(0), factors.at)
            wgmma.issue(sums, stage, fragments, first_column=half)
            warpgroup.wait_group(0)
            totals.promote(0, half, sums.get(0), factors.at)
            self._release(stage)
            state.advance()
        issued()
        return totals


class ByteMainloop(PromotingMainloop):
    """The same for fewer rows. A strip is decoded while the last is multiplied."""

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        context, whole, stages, state = self.context, self.whole, self.context.stages, self.state
        rows = (whole.first_row + strip * WGMMA_ROWS for strip in range(whole.strips))
        parts = [ByteWgmma(context, MmaTile(x, WGMMA_ROWS, 0, whole.columns), work) for x in rows]
        totals = Accumulator(whole.strips, whole.columns, Float32).filled()
        sums, held = self._new_sums(), HeldFragments(context)

        def multiply_stage(is_last: bool) -> None:
            stage = state.index.value
            for strip, part in enumerate(parts):
                ends_stage, following = part is parts[-1], None
                part.issue(sums, stage, held.get())
                part.look_ahead()
                factors = StageScales(context, stage, self.first_column, part.scales())
                if ends_stage:
                    state.advance()
                if not (ends_stage and is_last):
                    stages.wait_until_full(state)
                    following = parts[(strip + 1) % len(parts)].decode(state.index.value)
                    # Without the end of a basic block here, ptxas would decode after the wait.
                    stages.wait_until_full(state)
                warpgroup.wait_group(0)
                if following:
                    held.set(following)
                if ends_stage and factors.all_read:
                    self._release(stage)
                totals.promote(strip, 0, sums.get(0), factors.at)
            if not factors.all_read:
                self._release(stage)

        stages.wait_until_full(state)
        held.set(parts[0].decode(state.index.value))
        for _ in loop(1, work.k_tiles(context.arguments)):
            multiply_stage(is_last=False)
        multiply_stage(is_last=True)
        issued()
        return totals
