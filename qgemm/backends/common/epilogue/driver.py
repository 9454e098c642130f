"""Walks a warp through its sub-tiles. Warps share no buffer, so they never wait for each other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cutlass import cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import when
from qgemm.backends.common.epilogue.evaluator import Evaluator, uniform_values
from qgemm.backends.common.epilogue.inputs import TileInputs, prefetch_column_vectors
from qgemm.backends.common.epilogue.kept import KeptReductions
from qgemm.backends.common.epilogue.packing import write_output
from qgemm.backends.common.epilogue.quantized import quantized_pairs
from qgemm.backends.common.epilogue.reductions import StripReduction
from qgemm.backends.common.epilogue.second_product import (
    add_second_product,
    prefetch_second_product,
)
from qgemm.backends.common.epilogue.stores import destination_rows, send
from qgemm.backends.common.epilogue.subtile import SubTile
from qgemm.backends.common.epilogue.walks import RolledWalk, UnrolledWalk
from qgemm.backends.common.work import WorkTile
from qgemm.frontend.ir.program import output_name


class WarpEpilogue:
    def __init__(self, context: Context, strips: Sequence[Any]) -> None:
        """`strips` holds the first row of each of this warp's strips, within the tile."""
        self._context, self._strips, self._staging = context, strips, context.config.staging
        self._epi_tiles = len(self._staging.epi_tiles)
        self._inputs = TileInputs(context)
        outputs = context.desc.program.outputs
        self._nodes = {output_name(i): output.node for i, output in enumerate(outputs)}
        self._reduced = context.desc.program.reduced
        self._kept = KeptReductions(context, self._inputs)

    def sub_tiles(self, work: WorkTile) -> list[SubTile]:
        lane = ptx.lane_index()
        return [
            SubTile(self._context.arguments, work, lane, strip, work.row + row, epi_tile)
            for strip, row in enumerate(self._strips)
            for epi_tile in self._staging.epi_tiles
        ]

    def prepare(self, work: WorkTile) -> None:
        """Starts the loads that the mainloop's time will hide."""
        subs = self.sub_tiles(work)
        self._inputs.start([*self._kept.visits(subs), *subs])
        prefetch_column_vectors(subs[0])
        if self._context.desc.has_second_product:
            prefetch_second_product(subs[:: self._epi_tiles])

    def run(self, work: WorkTile, accumulator: Accumulator) -> None:
        context, subs = self._context, self.sub_tiles(work)
        if context.desc.has_second_product:
            accumulator = add_second_product(subs[:: self._epi_tiles], accumulator)
        earlier, subs = self._kept.visits(subs), self._kept.run(subs, accumulator)
        for pair in quantized_pairs(context):  # first, since the stores may overwrite a `Tile`
            pair.run(subs[:: self._epi_tiles], accumulator)
        walk = (RolledWalk if context.config.rolls_epilogue else UnrolledWalk)(subs)
        for strip in walk.count(len(self._strips)):
            first = walk.at(strip, 0)
            uniform = uniform_values(first)
            reductions = [StripReduction(context.arguments, i) for i in self._reduced]
            destinations = destination_rows(first) if context.desc.scatter else None
            for number in walk.count(self._epi_tiles):
                index = strip * self._epi_tiles + number
                sub = walk.at(strip, number)
                inputs = self._inputs.wait(len(earlier) + index)
                # The branch also keeps ptxas from interleaving sub-tiles, which would spill.
                with self._output_buffer(index) as buffer, when(sub.is_needed()):
                    values = Evaluator(sub, walk.sums(accumulator, index), inputs, uniform)
                    for reduction in reductions:
                        reduction.take(values)
                    self._store(values, buffer, destinations)
                self._inputs.refill(len(earlier) + index, [*earlier, *subs])
            for reduction in reductions:
                reduction.finish(first)

    @contextmanager
    def _output_buffer(self, index: Any) -> Iterator[Any]:
        """A buffer that TMA has finished reading. What is sent from it forms one bulk group."""
        staging, context = self._staging, self._context
        if not staging.store_buffer_bytes:
            yield None
            return
        for needed, pending in (index == 0, 0), (index >= staging.buffers, staging.buffers - 1):
            if needed is not False:
                with when(needed):
                    cute.arch.cp_async_bulk_wait_group(pending, read=True)
        cute.arch.sync_warp()
        own = context.epilogue_warp() * context.config.output_bytes
        within = (index & (staging.buffers - 1)) * staging.store_buffer_bytes
        yield context.memory.address("output slots") + own + within
        cute.arch.cp_async_bulk_commit_group()

    def _store(self, values: Evaluator, buffer: Any, destinations: Any) -> None:
        epi_tile = values.sub.epi_tile
        for transfer in epi_tile.stores:
            write_output(values, self._nodes[transfer.name], transfer, buffer)
        if epi_tile.stores or epi_tile.loads:  # TMA reads these writes, and overwrites those reads
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
        for transfer in epi_tile.stores:
            send(self._context, values.sub, transfer, buffer, destinations)

    def finish(self) -> None:
        """Shared memory must outlive the stores that read it."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)
