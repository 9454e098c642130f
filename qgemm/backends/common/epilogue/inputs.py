"""Each consumer warp's own pipeline of `Tile` inputs, which it starts before its mainloop."""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, when
from qgemm.backends.common.epilogue.outer_scales import column_scale
from qgemm.backends.common.epilogue.subtile import SubTile
from qgemm.planner.config.kernel import BARRIER_BYTES, WARP

_CACHE_SECTOR = 32  # bytes


def initialise_input_barriers(context: Context) -> None:
    config = context.config
    if config.staging.load_buffer_bytes:
        thread = cute.arch.thread_idx()[0]
        with when(thread < config.region["input barriers"].nbytes // BARRIER_BYTES):
            cute.arch.mbarrier_init(context.memory.barriers("input barriers") + thread, 1)


class TileInputs:
    """Sub-tile i of a tile uses buffer `i % buffers`, which the warp refills once it is read."""

    def __init__(self, context: Context) -> None:
        self._context, staging = context, context.config.staging
        self._buffers, self._nbytes = staging.buffers, staging.load_buffer_bytes
        if self._nbytes:
            first = context.epilogue_warp() * self._buffers
            self._base = context.memory.address("input slots") + first * self._nbytes
            self._barriers = context.memory.barriers("input barriers") + first
            self._phases = [Cell(Int32(0)) for _ in range(self._buffers)]

    def start(self, subs: Sequence[SubTile]) -> None:
        """Fills the buffers, and prefetches the rest of the tile to L2."""
        for index, sub in enumerate(subs):
            if index < self._buffers:
                self._request(index, sub)
                continue
            if any(sub is earlier for earlier in subs[:index]):  # as another sweep reads it
                continue
            for transfer in sub.epi_tile.loads:
                for _, column in sub.boxes(transfer):
                    self._context.maps[transfer.key].prefetch(sub.work, sub.row, column)

    def wait(self, index: int) -> Any:
        """The buffer's address, once the sub-tile has arrived."""
        if not self._nbytes:
            return None
        buffer = index % self._buffers
        cute.arch.mbarrier_wait(self._barriers + buffer, self._phases[buffer].value)
        self._phases[buffer].value ^= 1
        return self._base + buffer * self._nbytes

    def refill(self, index: int, subs: Sequence[SubTile]) -> None:
        if self._nbytes and index + self._buffers < len(subs):
            self._request(index, subs[index + self._buffers])

    def _request(self, index: int, sub: SubTile) -> None:
        if not self._nbytes:
            return
        buffer = index % self._buffers
        barrier, base = self._barriers + buffer, self._base + buffer * self._nbytes
        expected = sum(transfer.nbytes for transfer in sub.epi_tile.loads)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, expected)
        for transfer in sub.epi_tile.loads:
            tensor_map = self._context.maps[transfer.key]
            for offset, column in sub.boxes(transfer):
                tensor_map.load(sub.work, sub.row, column, base + offset, barrier)


def prefetch_column_vectors(sub: SubTile) -> None:
    """Prefetches the tile's columns of each `PerColumn` argument to L1."""
    arguments = sub.arguments
    for node in (*arguments.desc.program.arguments.values(), column_scale(arguments.desc)):
        if node and node.op == "per_column" and node.columns:
            tensor, columns = arguments.tensors[node.detail], node.columns
            run = _CACHE_SECTOR // tensor.storage.element_bytes
            width = columns.per_segment(arguments.config.epilogue_width)
            for segment in range(columns.segments):
                for first in range(0, width, WARP * run):
                    ahead = first + sub.lane * run
                    offset = columns.per_segment(sub.position) + ahead
                    column = columns.column(segment, offset, arguments.sizes.n)
                    wanted = (ahead < width) & (ahead < sub.columns_left(columns))
                    ptx.prefetch_global(tensor.address(sub.work.batch, 0, column), wanted)
