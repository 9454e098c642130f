"""The issuer warp: multiplies full stages into tensor memory."""

from typing import Any

from cutlass import cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.flow import either, loop, when
from qgemm.backends.common.microscales import scales_of_block, staged_address
from qgemm.backends.common.pipelines import Cursor
from qgemm.backends.common.shared import block_offset, cluster_coordinates
from qgemm.backends.sm100 import descriptors, pair, tcgen05
from qgemm.backends.sm100.space import SCALE_TILE_COLUMNS
from qgemm.frontend.scales import TILE_ROWS
from qgemm.planner.blueprint import K_BLOCKS, MicroscaleFeed


class Issuer:
    def __init__(self, context: Context, tensor_memory: Any) -> None:
        self._context, self._blueprint, self._base = context, context.blueprint, tensor_memory
        self._ctas = 1 + self._blueprint.paired
        # Threads write through the generic proxy, and the tensor cores read through the async one.
        self._by_threads = len(self._blueprint.ring["stage"].producers) > 1

    def run(self) -> None:
        if self._blueprint.paired:
            either(pair.is_first(), self._issue, self._report)
        else:
            self._issue()

    def _wait_for_stage(self, cursor: Cursor) -> None:
        self._context.stages.wait_until_full(cursor)
        if self._by_threads:
            cute.arch.fence_proxy("async.shared", space="cta")

    def _report(self) -> None:
        """In a pair's second CTA: tells the first of each stage that fills here."""
        context, cursor = self._context, self._context.stages.cursor(producer=False)
        for work in context.mailbox.tiles():
            for _ in loop(0, work.k_tiles(context.arguments)):
                self._wait_for_stage(cursor)
                barrier = context.rings["peer"].full_address(cursor.index.value)
                pair.signal_first(barrier, self._by_threads)
                cursor.advance()

    def _issue(self) -> None:
        """An accumulator takes a tile's whole K, or one stage if consumers promote it."""
        context, accumulators = self._context, self._context.rings["accumulator"]
        cursor, sums = context.stages.cursor(producer=False), accumulators.cursor(producer=True)
        promotes, (loaders, consumers) = context.form.arithmetic.promotes, self._receivers()
        for work in context.mailbox.tiles():
            count = work.k_tiles(context.arguments)
            for k_tile in loop(0, count):
                with when(promotes or k_tile == 0):
                    self._wait_for_accumulator(sums)
                self._wait_for_stage(cursor)
                stage = cursor.index.value
                if self._blueprint.paired:
                    barrier = context.rings["peer"].full_address(stage)
                    pair.wait(barrier, cursor.phase.value, self._by_threads)
                tcgen05.fence("after")
                self._multiply(stage, sums.index.value, not promotes and k_tile > 0)
                tcgen05.commit(context.stages.empty_address(stage), loaders, self._ctas)
                cursor.advance()
                with when(promotes or k_tile == count - 1):
                    tcgen05.commit(
                        accumulators.full_address(sums.index.value), consumers, self._ctas
                    )
                    sums.advance()

    def _wait_for_accumulator(self, sums: Cursor) -> None:
        accumulators = self._context.rings["accumulator"]
        if self._blueprint.paired:
            pair.wait(accumulators.empty_address(sums.index.value), sums.phase.value)
        else:
            accumulators.wait_until_free(sums)

    def _receivers(self) -> tuple[Any, Any]:
        """The CTAs that load what this one multiplies, and those that get sums; None if alone."""
        blueprint, (height, width) = self._blueprint, self._blueprint.cluster
        if blueprint.cluster_size == 1:
            return None, None
        down, across = cluster_coordinates(blueprint)
        column = ((1 << height) - 1) << (across * height)
        if blueprint.paired:
            return (1 << blueprint.cluster_size) - 1, column
        return column | (sum(1 << height * i for i in range(width)) << down), None

    def _scale_columns(self, feed: MicroscaleFeed, k_tile: int, row_tile: int = 0) -> Any:
        first = self._base + self._blueprint.region[f"{feed.name} scale columns"].offset
        return first + (k_tile * feed.row_tiles + row_tile) * SCALE_TILE_COLUMNS

    def _multiply(self, stage: Any, accumulator: Any, accumulate: Any) -> None:
        context, blueprint = self._context, self._blueprint
        for feed in blueprint.microscale_feeds:
            for k_tile in range(feed.k_tiles):
                for row_tile in range(feed.row_tiles):
                    source = staged_address(context, feed, stage, row_tile * TILE_ROWS, k_tile)
                    columns = self._scale_columns(feed, k_tile, row_tile)
                    tcgen05.copy_scales(columns, descriptors.scale_tile(source), self._ctas)
        staged = [descriptors.operand(f, context.stage_address(f, stage)) for f in blueprint.feeds]
        for block in range(K_BLOCKS):
            places = [(f, *scales_of_block(f, block)) for f in blueprint.microscale_feeds]
            tcgen05.multiply(
                descriptors.kind(context.form.arithmetic),
                descriptors.instruction(blueprint, places[0][2] if places else 0),
                self._base + accumulator * blueprint.tile[1],
                [
                    x + (block_offset(f, block) >> 4)
                    for x, f in zip(staged, blueprint.feeds, strict=True)
                ],
                [self._scale_columns(feed, k_tile) for feed, k_tile, _ in places],
                block > 0 or accumulate,
                self._ctas,
            )
