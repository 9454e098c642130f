"""MX and NVFP4 scales for tensor cores that apply them: staged in tiles of the blocked layout."""

from typing import Any

from qgemm.backends.common import ptx
from qgemm.backends.common.context import Context
from qgemm.backends.common.flow import clamp, select, when
from qgemm.backends.common.work import Work
from qgemm.frontend.scales import BLOCKS, TILE_COLUMNS, TILE_ROWS, blocked_offset
from qgemm.planner.blueprint import K_BLOCKS, MicroscaleFeed
from qgemm.values import ceil_div


def staged_address(context: Context, feed: MicroscaleFeed, stage: Any, line: Any, tile: int) -> Any:
    """Of the four scales that a row or a column has in one tile along K."""
    first = context.memory.address(f"{feed.name} scales") + stage * feed.stage_bytes
    return first + blocked_offset(line, tile * TILE_COLUMNS, feed.k_tiles * TILE_COLUMNS)


def scales_of_block(feed: MicroscaleFeed, block: int) -> tuple[int, int]:
    """Where the scales of a stage's K block start: the tile, and the byte of the four."""
    return divmod(block * feed.k_tiles * TILE_COLUMNS // K_BLOCKS, TILE_COLUMNS)


def load_microscale_tiles(
    context: Context, work: Work, stage: Any, k_tile: Any, barrier: Any
) -> None:
    for feed in context.blueprint.microscale_feeds:
        if feed.by == "tma":
            tiles = context.maps[f"{feed.name}_scale"]
            line = work.row if feed.name == "a" else work.column
            address = staged_address(context, feed, stage, 0, 0)
            tiles.load(work, line // TILE_ROWS, k_tile * tiles.box.length, address, barrier)


class MicroscaleCopier:
    """One thread's rows or columns, four scales at a time. It takes gather and halves too.

    Scales past the end of K are zero bytes. That also hides the elements of the next group, which a
    stage of FP4 can reach: two MX scales of 2**-127 leave nothing that fp32 holds.
    """

    def __init__(
        self, context: Context, feed: MicroscaleFeed, work: Work, thread: Any, threads: int
    ) -> None:
        arguments, operand = context.arguments, context.form.arithmetic.operand(feed.name)
        self._context, self._feed, self._work = context, feed, work
        self._tensor = arguments.tensors[operand.scale_key]
        self._block = BLOCKS[str(operand.scale)][1]
        self._lines = [
            (
                first + thread,
                first + threads <= feed.extent or first + thread < feed.extent,
                work.source_line(arguments, feed.name, first + thread),
            )
            for first in range(0, feed.extent, threads)
        ]

    def copy(self, stage: Any, k_tile: Any) -> None:
        context = self._context
        feed = self._feed
        work = self._work
        shift = self._block.bit_length() - 1
        first = k_tile * feed.k_tiles * TILE_COLUMNS
        left = ceil_div(work.depth(context.arguments), self._block) - first
        first += work.first_k(context.arguments) >> shift
        for line, exists, source in self._lines:
            with when(exists):
                for tile in range(feed.k_tiles):
                    slot, nbytes = tile * TILE_COLUMNS, clamp(left - tile * TILE_COLUMNS, 0, 4)
                    ptx.copy_bytes(
                        staged_address(context, feed, stage, line, tile),
                        self._tensor.scale_address(feed.name, work.batch, source, first + slot),
                        TILE_COLUMNS,
                        select(source >= 0, nbytes, 0),
                    )
