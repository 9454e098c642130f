"""The issuer warp: multiplies full stages into TMEM."""

from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl.flow import either, loop, when
from qgemm.backends.common.pipelines import PipelineState
from qgemm.backends.common.producer.microscales import scales_of_block, staged_address
from qgemm.backends.common.smem import block_offset, cluster_coordinates
from qgemm.backends.sm100 import descriptors, pair, tcgen05
from qgemm.backends.sm100.accumulators import first_column
from qgemm.backends.sm100.decoded import BLOCK_COLUMNS, DecodedStages
from qgemm.frontend.formats.scales import TILE_ROWS
from qgemm.planner.arch.sm100 import SCALE_TILE_COLUMNS
from qgemm.planner.config.kernel import K_BLOCK_BYTES, MicroscaleLoad

_BLOCK_BITS = 8 * K_BLOCK_BYTES


class Issuer:
    def __init__(self, context: Context, tmem: Any) -> None:
        self._context, self._config, self._base = context, context.config, tmem
        self._ctas = 1 + self._config.paired
        # Threads write through the generic proxy, and the tensor cores read through the async one.
        self._by_threads = len(self._config.pipeline["stage"].producers) > 1
        scaled = context.desc.arithmetic.block_scaled
        self._scales = self._config.in_mma_order(self._config.microscale_loads) if scaled else ()

    def run(self) -> None:
        if self._config.paired:
            either(pair.is_first(), self._issue, self._report)
        else:
            self._issue()

    def _wait_for_stage(self, state: PipelineState) -> None:
        self._context.stages.wait_until_full(state)
        if self._by_threads:
            cute.arch.fence_proxy("async.shared", space="cta")

    def _report(self) -> None:
        """In a pair's second CTA: tells the first of each stage that fills here."""
        context, state = self._context, self._context.stages.state(producer=False)
        for work in context.work_tiles.tiles():
            for _ in loop(0, work.k_tiles(context.arguments)):
                self._wait_for_stage(state)
                barrier = context.pipelines["peer"].full_address(state.index.value)
                pair.signal_first(barrier, self._by_threads)
                state.advance()

    def _issue(self) -> None:
        """An accumulator takes a tile's whole K, or one stage if consumers promote it."""
        context, accumulators = self._context, self._context.pipelines["accumulator"]
        state, sums = context.stages.state(producer=False), accumulators.state(producer=True)
        promotes, (loaders, consumers) = context.desc.arithmetic.promotes, self._receivers()
        decodes = self._config.dequantizes_in_registers
        decoded = DecodedStages(context, producer=False) if decodes else None
        for work in context.work_tiles.tiles():
            count = work.k_tiles(context.arguments)
            for k_tile in loop(0, count):
                with when(promotes or k_tile == 0):
                    self._wait_for_accumulator(sums)
                self._wait_for_stage(state)
                stage = state.index.value
                if self._config.paired:
                    barrier = context.pipelines["peer"].full_address(stage)
                    pair.wait(barrier, state.phase.value, self._by_threads)
                rows = decoded.wait() if decoded else None
                tcgen05.fence("after")
                accumulator = first_column(self._config, sums, producer=True)
                self._multiply(stage, accumulator, not promotes and k_tile > 0, rows)
                if decoded:
                    decoded.commit()
                tcgen05.commit(context.stages.empty_address(stage), loaders, self._ctas)
                state.advance()
                with when(promotes or k_tile == count - 1):
                    full = accumulators.full_address(sums.index.value)
                    tcgen05.commit(full, consumers, self._ctas)
                    sums.advance()

    def _wait_for_accumulator(self, sums: PipelineState) -> None:
        accumulators = self._context.pipelines["accumulator"]
        if self._config.paired:
            pair.wait(accumulators.empty_address(sums.index.value), sums.phase.value)
        else:
            accumulators.wait_until_free(sums)

    def _receivers(self) -> tuple[Any, Any]:
        """Multicast masks: the CTAs that load this one's stages, and those that get its sums."""
        config, (height, width) = self._config, self._config.cluster
        if height * width == 1:
            return None, None
        down, across = cluster_coordinates(config)
        column = ((1 << height) - 1) << (across * height)
        if config.paired:
            return (1 << config.cluster_size) - 1, column
        return column | (sum(1 << height * i for i in range(width)) << down), None

    def _scale_columns(self, load: MicroscaleLoad, k_tile: int, row_tile: int = 0) -> Any:
        first = self._base + self._config.region[f"{load.name} scale columns"].offset
        return first + (k_tile * load.row_tiles + row_tile) * SCALE_TILE_COLUMNS

    def _multiply(self, stage: Any, accumulator: Any, accumulate: Any, rows: Any) -> None:
        """`rows` is the column of TMEM where consumers have decoded B, if they have."""
        context, config = self._context, self._config
        for load in self._scales:
            for k_tile in range(load.k_tiles):
                for row_tile in range(load.row_tiles):
                    source = staged_address(context, load, stage, row_tile * TILE_ROWS, k_tile)
                    columns = self._scale_columns(load, k_tile, row_tile)
                    tcgen05.copy_scales(columns, descriptors.scale_tile(source), self._ctas)
        loads = config.in_mma_order(config.loads) if rows is None else config.loads[:1]
        staged = {f: descriptors.operand(f, context.stage_address(f, stage)) for f in loads}
        for block in range(config.tile[2] * context.desc.arithmetic.staged_bits // _BLOCK_BITS):
            places = [(f, *scales_of_block(f, block)) for f in self._scales]
            operands = [x + (block_offset(f, block) >> 4) for f, x in staged.items()]
            if rows is not None:
                operands.insert(0, Int32(self._base + rows + block * BLOCK_COLUMNS))
            tcgen05.multiply(
                descriptors.kind(context.desc.arithmetic),
                descriptors.instruction(config, places[0][2] if places else 0),
                self._base + accumulator,
                operands,
                [self._scale_columns(load, k_tile) for load, k_tile, _ in places],
                block > 0 or accumulate,
                self._ctas,
            )
