"""Each consumer warp's own pipeline of `Tile` inputs, which it starts before its mainloop."""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common import ptx
from qgemm.backends.common.context import Context
from qgemm.backends.common.epilogue.outer_scales import column_scale
from qgemm.backends.common.epilogue.subtile import SubTile
from qgemm.backends.common.flow import Cell, when
from qgemm.planner.blueprint import BARRIER_BYTES, WARP

_CACHE_SECTOR = 32  # bytes


def initialise_input_barriers(context: Context) -> None:
    blueprint = context.blueprint
    if blueprint.staging.load_slot_bytes:
        thread = cute.arch.thread_idx()[0]
        with when(thread < blueprint.region["input barriers"].nbytes // BARRIER_BYTES):
            cute.arch.mbarrier_init(context.memory.barriers("input barriers") + thread, 1)


class TileInputs:
    """Sub-tile i of a tile uses slot `i % slots`. The warp refills a slot once it has read it."""

    def __init__(self, context: Context) -> None:
        self._context, self._staging = context, context.blueprint.staging
        if self._staging.load_slot_bytes:
            first = context.warp_within("consumer") * self._staging.slots
            self._base = (
                context.memory.address("input slots") + first * self._staging.load_slot_bytes
            )
            self._barriers = context.memory.barriers("input barriers") + first
            self._phases = [Cell(Int32(0)) for _ in range(self._staging.slots)]

    def start(self, subs: Sequence[SubTile]) -> None:
        """Fills the slots, and sends the rest of the tile ahead to L2."""
        for index, sub in enumerate(subs):
            if index < self._staging.slots:
                self._request(index, sub)
                continue
            for port in sub.step.loads:
                for _, column in sub.boxes(port):
                    self._context.maps[port.key].prefetch(sub.work, sub.row, column)

    def wait(self, index: int) -> Any:
        """The slot's address, once the sub-tile has arrived."""
        if not self._staging.load_slot_bytes:
            return None
        slot = index % self._staging.slots
        cute.arch.mbarrier_wait(self._barriers + slot, self._phases[slot].value)
        self._phases[slot].value ^= 1
        return self._base + slot * self._staging.load_slot_bytes

    def refill(self, index: int, subs: Sequence[SubTile]) -> None:
        if index + self._staging.slots < len(subs):
            self._request(index, subs[index + self._staging.slots])

    def _request(self, index: int, sub: SubTile) -> None:
        if not self._staging.load_slot_bytes:
            return
        slot = index % self._staging.slots
        barrier, base = self._barriers + slot, self._base + slot * self._staging.load_slot_bytes
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, sum(p.nbytes for p in sub.step.loads))
        for port in sub.step.loads:
            for offset, column in sub.boxes(port):
                self._context.maps[port.key].load(sub.work, sub.row, column, base + offset, barrier)


def prefetch_column_vectors(sub: SubTile) -> None:
    """Brings the tile's stretch of each `PerColumn` argument close, for threads to read later."""
    arguments = sub.arguments
    for node in (*arguments.form.program.arguments.values(), column_scale(arguments.form)):
        if node and node.op == "per_column" and node.columns:
            tensor, columns = arguments.tensors[node.detail], node.columns
            run = _CACHE_SECTOR // tensor.storage.element_bytes
            width = columns.per_segment(arguments.blueprint.tile[1])
            for segment in range(columns.segments):
                for first in range(0, width, WARP * run):
                    ahead = first + sub.lane * run
                    offset = columns.per_segment(sub.position) + ahead
                    column = columns.column(segment, offset, arguments.sizes.n)
                    wanted = (ahead < width) & (ahead < sub.columns_left(columns))
                    ptx.prefetch_global(tensor.address(sub.work.batch, 0, column), wanted)
