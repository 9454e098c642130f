"""Walks a warp through its sub-tiles. Warps share no slot, so they never wait for each other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cutlass import cute

from qgemm.backends.common import ptx
from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context
from qgemm.backends.common.epilogue.evaluator import Evaluator, uniform_values
from qgemm.backends.common.epilogue.inputs import TileInputs, prefetch_column_vectors
from qgemm.backends.common.epilogue.packing import write_port
from qgemm.backends.common.epilogue.quantized import quantized_pairs
from qgemm.backends.common.epilogue.reductions import StripReduction
from qgemm.backends.common.epilogue.stores import destination_rows, send
from qgemm.backends.common.epilogue.subtile import SubTile
from qgemm.backends.common.flow import when
from qgemm.backends.common.work import Work
from qgemm.frontend.ir import output_name


class Epilogue:
    def __init__(self, context: Context, strips: Sequence[Any]) -> None:
        """`strips` holds the first row of each of this warp's strips, within the tile."""
        self._context, self._strips, self._staging = context, strips, context.blueprint.staging
        self._steps = len(self._staging.steps)
        self._inputs = TileInputs(context)
        outputs = context.form.program.outputs
        self._nodes = {output_name(i): output.node for i, output in enumerate(outputs)}
        self._reduced = [i for i, output in enumerate(outputs) if output.reduction]

    def _sub_tiles(self, work: Work) -> list[SubTile]:
        lane = ptx.lane_index()
        return [
            SubTile(self._context.arguments, work, lane, strip, work.row + row, step)
            for strip, row in enumerate(self._strips)
            for step in self._staging.steps
        ]

    def prepare(self, work: Work) -> None:
        """Starts the loads that the mainloop's time will hide."""
        subs = self._sub_tiles(work)
        self._inputs.start(subs)
        prefetch_column_vectors(subs[0])

    def run(self, work: Work, accumulator: Accumulator) -> None:
        context, subs = self._context, self._sub_tiles(work)
        for pair in quantized_pairs(context):  # first, since the stores may overwrite a `Tile`
            pair.run(subs[:: self._steps], accumulator)
        for first in range(0, len(subs), self._steps):
            uniform = uniform_values(subs[first])
            reductions = [StripReduction(context.arguments, i) for i in self._reduced]
            destinations = destination_rows(subs[first]) if context.form.scatter else None
            for index in range(first, first + self._steps):
                inputs = self._inputs.wait(index)
                # The branch also keeps the compiler from mixing steps, which would spill.
                with self._output_slot(index) as slot, when(subs[index].is_needed()):
                    values = Evaluator(subs[index], accumulator, inputs, uniform)
                    for reduction in reductions:
                        reduction.take(values)
                    self._store(values, slot, destinations)
                self._inputs.refill(index, subs)
            for reduction in reductions:
                reduction.finish(subs[first])

    @contextmanager
    def _output_slot(self, index: int) -> Iterator[Any]:
        """A slot that TMA has finished reading. What is sent from it forms one bulk group."""
        staging, context = self._staging, self._context
        if not staging.store_slot_bytes:
            yield None
            return
        if index == 0 or index >= staging.slots:
            cute.arch.cp_async_bulk_wait_group(staging.slots - 1 if index else 0, read=True)
        cute.arch.sync_warp()
        number = context.warp_within("consumer") * staging.slots + index % staging.slots
        yield context.memory.address("output slots") + number * staging.store_slot_bytes
        cute.arch.cp_async_bulk_commit_group()

    def _store(self, values: Evaluator, slot: Any, destinations: Any) -> None:
        step = values.sub.step
        for port in step.stores:
            write_port(values, self._nodes[port.name], port, slot)
        if step.stores or step.loads:  # TMA reads these writes, and overwrites those reads
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
        for port in step.stores:
            send(self._context, values.sub, port, slot, destinations)

    def finish(self) -> None:
        """Shared memory must outlive the stores that read it."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)
