"""MX and NVFP4 scales for tensor cores that apply them: staged in tiles of the blocked layout."""

from typing import Any

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import clamp, select, when
from qgemm.backends.common.work import WorkTile
from qgemm.frontend.formats.scales import TILE_COLUMNS, TILE_ROWS, blocked_offset
from qgemm.lowering.arithmetic import GROUP_ALIGNMENT
from qgemm.planner.config.kernel import K_BLOCKS, MicroscaleLoad
from qgemm.values import ceil_div


def staged_address(context: Context, load: MicroscaleLoad, stage: Any, line: Any, tile: int) -> Any:
    """Of the four scales that a row or a column has in one tile along K."""
    first = context.memory.address(f"{load.name} scales") + stage * load.stage_bytes
    return first + blocked_offset(line, tile * TILE_COLUMNS, load.k_tiles * TILE_COLUMNS)


def scales_of_block(load: MicroscaleLoad, block: int) -> tuple[int, int]:
    """Where the scales of a stage's K block start: the tile, and the byte of the four."""
    return divmod(block * load.k_tiles * TILE_COLUMNS // K_BLOCKS, TILE_COLUMNS)


def load_microscale_tiles(
    context: Context,
    loads: list[MicroscaleLoad],
    work: WorkTile,
    stage: Any,
    k_tile: Any,
    barrier: Any,
) -> None:
    for load in loads:
        tiles = context.maps[f"{load.name}_scale"]
        line = work.row if load.name == "a" else work.column
        address = staged_address(context, load, stage, 0, 0)
        tiles.load(work, line // TILE_ROWS, k_tile * tiles.box.length, address, barrier)


class MicroscaleCopier:
    """One thread's rows or columns, four scales at a time. It takes gather and halves too.

    Scales past the end of K are zero bytes. That also hides the elements of the next group, which a
    stage of FP4 can reach: two MX scales of 2**-127 leave nothing that fp32 holds.
    """

    def __init__(
        self, context: Context, load: MicroscaleLoad, work: WorkTile, thread: Any, threads: int
    ) -> None:
        arguments, operand = context.arguments, context.desc.arithmetic.operand(load.name)
        self._context, self._load, self._work = context, load, work
        self._tensor = arguments.tensors[operand.scale_key]
        self._block = operand.scale.block
        self._lines = [
            (
                first + thread,
                first + threads <= load.extent or first + thread < load.extent,
                work.source_line(arguments, load.name, first + thread),
            )
            for first in range(0, load.extent, threads)
        ]

    def copy(self, stage: Any, k_tile: Any) -> None:
        context, load, work = self._context, self._load, self._work
        first = k_tile * load.k_tiles * TILE_COLUMNS
        left = ceil_div(work.depth(context.arguments), self._block) - first
        apart = GROUP_ALIGNMENT  # scales are spread even where their elements are not
        first += work.first_block(context.arguments, apart) * (apart // self._block)
        for line, exists, source in self._lines:
            with when(exists):
                for tile in range(load.k_tiles):
                    ahead, nbytes = tile * TILE_COLUMNS, clamp(left - tile * TILE_COLUMNS, 0, 4)
                    ptx.copy_bytes(
                        staged_address(context, load, stage, line, tile),
                        self._tensor.scale_address(load.name, work.batch, source, first + ahead),
                        TILE_COLUMNS,
                        select(source >= 0, nbytes, 0),
                    )
