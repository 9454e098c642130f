"""MX and NVFP4 scales for tensor cores that apply them: staged in tiles of the blocked layout."""

from functools import partial
from typing import Any

from cutlass import Int32

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import clamp, select, when
from qgemm.backends.common.ragged import blocks_before
from qgemm.backends.common.work import WorkTile
from qgemm.frontend.formats.scales import TILE_COLUMNS, TILE_ROWS, blocked_offset
from qgemm.lowering.arithmetic import GROUP_ALIGNMENT
from qgemm.lowering.tiled_scales import TILED_GROUP_ALIGNMENT
from qgemm.planner.config.kernel import K_BLOCKS, MicroscaleLoad
from qgemm.values import ceil_div


def staged_address(context: Context, load: MicroscaleLoad, stage: Any, line: Any, tile: int) -> Any:
    """Of the four scales that a row or a column has in one tile along K."""
    first = context.memory.address(f"{load.name} scales") + stage * load.stage_bytes
    return first + blocked_offset(line, tile * TILE_COLUMNS, load.k_tiles * TILE_COLUMNS)


def scales_of_block(load: MicroscaleLoad, block: int) -> tuple[int, int]:
    """Where the scales of a stage's K block start: the tile, and the byte of the four."""
    return divmod(block * load.k_tiles * TILE_COLUMNS // K_BLOCKS, TILE_COLUMNS)


def _first_row(context: Context, work: WorkTile) -> Any:
    """The work's, among tiled scales of A. A whole warp calls it."""
    if context.desc.varlen != "m":
        return work.row
    return work.row + blocks_before(context.arguments, work.batch, TILE_ROWS) * TILE_ROWS


def _first_block(context: Context, name: str, work: WorkTile) -> Any:
    """Along a ragged K, the groups' scales were moved apart, even if their elements were not."""
    apart = TILED_GROUP_ALIGNMENT if name in context.desc.tiled_scales else GROUP_ALIGNMENT
    block = context.desc.arithmetic.operand(name).scale.block
    return work.first_block(context.arguments, apart) * (apart // block)


class MicroscaleTiles:
    """One operand's whole tiles, which TMA loads."""

    def __init__(self, context: Context, load: MicroscaleLoad, work: WorkTile) -> None:
        self._context, self._load, self._work = context, load, work
        self._starts = {0: _first_row(context, work) if load.name == "a" else work.column}
        if load.boxes > 1:
            lines = range(0, load.extent, load.extent // load.boxes)
            self._starts = {line: work.source_column(context.arguments, line) for line in lines}
        self._first_k_tile = _first_block(context, load.name, work) // (load.k_tiles * TILE_COLUMNS)

    def load(self, k_tile: Any, stage: Any, barrier: Any) -> None:
        tiles = self._context.maps[f"{self._load.name}_scale"]
        for line, start in self._starts.items():
            address = staged_address(self._context, self._load, stage, line, 0)
            at = start // TILE_ROWS, (self._first_k_tile + k_tile) * tiles.box.length
            tiles.load(self._work, *at, address, barrier)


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
        source_of = partial(work.source_line, arguments, load.name)
        if load.name == "a" and "a" in context.desc.tiled_scales:
            source_of = partial(self._tiled_row, _first_row(context, work))
        self._lines = [
            (
                first + thread,
                first + threads <= load.extent or first + thread < load.extent,
                source_of(first + thread),
            )
            for first in range(0, load.extent, threads)
        ]

    def _tiled_row(self, first: Any, within_tile: Any) -> Any:
        """The user's tensor may be too short for its groups."""
        row, work = first + within_tile, self._work
        exists = work.row + within_tile < work.rows(self._context.arguments)
        return select(exists & (row >= 0) & (row < Int32(self._tensor.view.rows)), row, -1)

    def copy(self, stage: Any, k_tile: Any) -> None:
        context, load, work = self._context, self._load, self._work
        first = k_tile * load.k_tiles * TILE_COLUMNS
        left = ceil_div(work.depth(context.arguments), self._block) - first
        first += _first_block(context, load.name, work)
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
