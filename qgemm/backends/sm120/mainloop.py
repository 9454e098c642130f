"""RTX Blackwell's mainloops. Each fragment is loaded a step before its use, across stages too.

A and B, and rows and columns, are the instruction's here. A swapped tile exchanges them.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from cutlass import Float32, cute

from qgemm.backends.common.accumulator import Accumulator, sum_type
from qgemm.backends.common.consumer.warps import Mainloop
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.convert.code_fragments import fragments_of_b
from qgemm.backends.common.convert.staged_lines import Groups
from qgemm.backends.common.dsl import warp_mma
from qgemm.backends.common.dsl.flow import loop
from qgemm.backends.common.producer.block_scales import StageScales
from qgemm.backends.common.work import WorkTile
from qgemm.backends.sm120 import instructions
from qgemm.backends.sm120.fragments import LINES, Fragments, Scales
from qgemm.planner.config.kernel import BLOCK_DEPTH, K_BLOCKS, STRIP_ROWS

NextStage = Callable[[], Any]  # waits for it and gives its index, or None after the last


class _WarpMainloop(Mainloop):
    def __init__(self, context: Context, mma_group: MmaGroup) -> None:
        super().__init__(context, mma_group)
        config = context.config
        # Counted from the first strip. A swapped tile gives each warp one.
        height = config.tile[1] if config.swap_ab else config.mma_group_rows
        self.rows = range(0, height, mma_group.warps * STRIP_ROWS)
        self.columns = range(0, config.in_mma_order(config.tile[:2])[1], LINES)
        self.first_rows = [mma_group.warp * STRIP_ROWS] if config.swap_ab else list(self.strips)
        self.elements = [x.staged for x in config.in_mma_order(context.desc.arithmetic.operands)]
        in_fp8 = self.elements[0].narrow_float
        self.unscaled = instructions.multiply_unit_scaled if in_fp8 else warp_mma.multiply

    def make_room(self, of_a: int, of_b: int) -> None:
        a, b = self.context.config.in_mma_order(self.context.config.loads)
        self.a = Fragments(self.context, a, self.first_rows[0], of_a)
        self.b = Fragments(self.context, b, 0, of_b)

    def zeros(self, dtype: Any) -> Accumulator:
        return Accumulator(len(self.rows), self.columns.stop, dtype).filled()

    @property
    def first_column(self) -> Any:
        return self.first_rows[0]

    def run_stages(
        self, work: WorkTile, multiply: Callable[[NextStage], None], issued: Callable[[], None]
    ) -> None:
        for _ in loop(1, work.k_tiles(self.context.arguments)):
            multiply(self.wait_for_stage)
        multiply(issued)

    def wait_for_stage(self) -> Any:
        self.context.stages.wait_until_full(self.state)
        return self.state.index.value

    def release(self, stage: Any) -> None:
        """TMA will overwrite what these threads have read, and one lane releases for the warp."""
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        self.context.stages.release(stage)


class AccumulatingMainloop(_WarpMainloop):
    """One block of K at a time, across the whole tile."""

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        context, config = self.context, self.context.config
        self.make_room(len(self.rows), len(self.columns))
        scale_loads = config.in_mma_order(config.microscale_loads)
        self._scales = [Scales(context, load, self.first_rows) for load in scale_loads]
        self._sums = self.zeros(sum_type(context.desc))
        first = self.wait_for_stage()
        self._refill_a(first, 0)
        for index, column in enumerate(self.columns):
            self.b.refill(index, first, column, 0)
        self.run_stages(work, self._stage, issued)
        return self._sums

    def _stage(self, find_next: NextStage) -> None:
        stage = self.state.index.value
        for block in range(K_BLOCKS - 1):
            self._block(block, stage)
        self.release(stage)
        self.state.advance()
        self._block(K_BLOCKS - 1, find_next())

    def _refill_a(self, stage: Any, block: int) -> None:
        for strip, row in enumerate(self.rows):
            self.a.refill(strip, stage, row, block)
        for scales in self._scales:
            scales.refill(stage, block)

    def _block(self, block: int, source: Any) -> None:
        """The next block comes from the stage `source`; B's fragments as each is used up."""
        sums, kind = self._sums, self.context.desc.arithmetic.a.scale
        rows = [self.a[strip] for strip in range(sums.strips)]
        scales, following = [each.of_block(block) for each in self._scales], (block + 1) % K_BLOCKS
        if source is not None:
            self._refill_a(source, following)
        for index, first in enumerate(self.columns):
            for (strip, a), (column, b) in product(enumerate(rows), _halves(self.b[index], first)):
                operands = sums.get(strip, column, 8), a, b
                if scales:
                    chosen = scales[0][strip], scales[1][column // 8]
                    results = instructions.multiply_scaled(self.elements, kind, *operands, chosen)
                else:
                    results = self.unscaled(self.elements, *operands)
                sums.put(strip, column, results)
            if source is not None:
                self.b.refill(index, source, first, following)


class PromotingMainloop(_WarpMainloop):
    """16 columns at a time, through a whole stage, so that few sums wait for their scales."""

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        self.make_room(K_BLOCKS * len(self.rows), K_BLOCKS)
        self._totals = self.zeros(Float32)
        first = self.wait_for_stage()
        for block in range(K_BLOCKS):
            self._refill(first, 0, block)
        self.run_stages(work, self._stage, issued)
        return self._totals

    def _refill(self, stage: Any, column: int, block: int) -> None:
        """A's fragments serve all the columns of a stage."""
        self.b.refill(block, stage, column, block)
        if column == 0:
            for strip, row in enumerate(self.rows):
                self.a.refill(strip * K_BLOCKS + block, stage, row, block)

    def _stage(self, find_next: NextStage) -> None:
        stage = self.state.index.value
        factors = [StageScales(self.context, stage, row) for row in self.first_rows]
        for first in self.columns[:-1]:
            self._promote(first, factors, stage)
        if factors[0].all_read:
            self.release(stage)
        self.state.advance()
        self._promote(self.columns[-1], factors, find_next())
        if not factors[0].all_read:
            self.release(stage)

    def _promote(self, first: int, factors: list[StageScales], source: Any) -> None:
        """The next columns come from the stage `source`."""
        sums = Accumulator(len(self.rows), LINES, sum_type(self.context.desc)).filled()
        for block in range(K_BLOCKS):
            for strip, (column, b) in product(range(sums.strips), _halves(self.b[block], 0)):
                operands = sums.get(strip, column, 8), self.a[strip * K_BLOCKS + block], b
                sums.put(strip, column, self.unscaled(self.elements, *operands))
            if source is not None:
                self._refill(source, (first + LINES) % self.columns.stop, block)
        for strip, each in enumerate(factors):
            self._totals.promote(strip, first, sums.get(strip), each.at)


class DequantMainloop(_WarpMainloop):
    """Swapped, with narrow weights, which each warp decodes as it multiplies them."""

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        weights, sums = fragments_of_b(self.context, work, self.first_rows), self.zeros(Float32)
        self.b = Fragments(self.context, self.context.config.loads[0], 0, len(self.columns))
        for _ in loop(0, work.k_tiles(self.context.arguments)):
            weights.look_ahead()
            stage = self.wait_for_stage()
            weights.decode(stage, partial(self._stage, sums, stage))
            self.release(stage)
            self.state.advance()
        issued()
        return sums

    def _stage(self, sums: Accumulator, stage: Any, groups: Groups) -> None:
        blocks = (a for _, _, fragments in groups for a in fragments)
        for block in range(self.context.config.tile[2] // BLOCK_DEPTH):
            for index, first in enumerate(self.columns):
                self.b.refill(index, stage, first, block)
            a = next(blocks)  # while those load
            for index, first in enumerate(self.columns):
                for column, b in _halves(self.b[index], first):
                    sums.put(0, column, self.unscaled(self.elements, sums.get(0, column, 8), a, b))


def _halves(fragment: list[Any], first: int) -> list[tuple[int, list[Any]]]:
    """A fragment of B, as the first column and the words of each instruction."""
    return [(first, fragment[:2]), (first + 8, fragment[2:])]
