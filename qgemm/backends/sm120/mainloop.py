"""RTX Blackwell's mainloop. Every fragment is loaded one block of K before it is multiplied."""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, cute

from qgemm.backends.common.accumulator import Accumulator, sum_type
from qgemm.backends.common.consumer import Mainloop
from qgemm.backends.common.flow import loop
from qgemm.backends.common.stage_scales import StageFactors
from qgemm.backends.common.work import Work
from qgemm.backends.sm120 import instructions
from qgemm.backends.sm120.fragments import LINES, Fragments, Scales
from qgemm.planner.blueprint import K_BLOCKS, STRIP_ROWS

Block = tuple[Any, int]  # a stage, and a block of its K


class WarpMainloop(Mainloop):
    def multiply(self, work: Work, issued: Callable[[], None]) -> Accumulator:
        context, blueprint, strips = self.context, self.context.blueprint, list(self.strips)
        (a, b), n = blueprint.feeds, blueprint.tile[1]
        apart = self.crew.warps * STRIP_ROWS
        self._a = Fragments(context, a, strips[0], range(0, blueprint.crew_rows, apart))
        self._b = Fragments(context, b, 0, range(0, n, LINES))
        self._scales = [Scales(context, feed, strips) for feed in blueprint.microscale_feeds]
        self._sums = Accumulator(len(strips), n, sum_type(context.form)).filled()
        promotes = context.form.arithmetic.promotes
        self._totals = Accumulator(len(strips), n, Float32).filled() if promotes else None

        context.stages.wait_until_full(self.cursor)
        self._refill_a((self.cursor.index.value, 0))
        for index in range(n // LINES):
            self._b.refill(index, self.cursor.index.value, 0)
        for _ in loop(1, work.k_tiles(context.arguments)):
            self._stage(self._wait_for_next)
        self._stage(issued)
        return self._totals or self._sums

    def _wait_for_next(self) -> Block:
        self.context.stages.wait_until_full(self.cursor)
        return self.cursor.index.value, 0

    def _stage(self, find_next: Callable[[], Block | None]) -> None:
        stage = self.cursor.index.value
        for block in range(K_BLOCKS - 1):
            self._block(block, (stage, block + 1))
        factors = [StageFactors(self.context, stage, row) for row in self.strips]
        if factors[0].all_read:
            self._release(stage)
        self.cursor.advance()
        self._block(K_BLOCKS - 1, find_next())
        if self._totals:
            for strip, each in enumerate(factors):
                self._totals.promote(strip, 0, self._sums.get(strip), each.at)
            self._sums.filled()
        if not factors[0].all_read:
            self._release(stage)

    def _release(self, stage: Any) -> None:
        """TMA overwrites what these threads have read, and one lane speaks for them all."""
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        self.context.stages.release(stage)

    def _refill_a(self, following: Block) -> None:
        for strip in range(self._sums.strips):
            self._a.refill(strip, *following)
        for scales in self._scales:
            scales.refill(*following)

    def _block(self, block: int, following: Block | None) -> None:
        """B's registers are refilled as soon as they are used, so they are held only once."""
        arithmetic, sums = self.context.form.arithmetic, self._sums
        elements = [arithmetic.staged(name) for name in "ab"]
        rows = [self._a[strip] for strip in range(sums.strips)]
        scales = [each.of_block(block) for each in self._scales]
        if following:
            self._refill_a(following)
        for index in range(sums.columns // LINES):
            b = self._b[index]
            for strip, a in enumerate(rows):
                for half in (0, 1):
                    column = index * LINES + 8 * half
                    operands = sums.get(strip, column, 8), a, b[2 * half : 2 * half + 2]
                    if scales:
                        chosen = scales[0][strip], scales[1][column // 8]
                        kind = str(arithmetic.a.scale)
                        results = instructions.multiply_scaled(elements, kind, *operands, chosen)
                    else:
                        results = instructions.multiply(elements, *operands)
                    sums.put(strip, column, results)
            if following:
                self._b.refill(index, *following)
