"""The kernel that puts MX or NVFP4 scales in the order that `lowering/tiled_scales.py` defines."""

from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from qgemm.backends.common.arguments import GlobalTensor
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, clamp, larger, loop, select
from qgemm.backends.common.passes.base import Pass, divide
from qgemm.backends.common.ragged import boundary_in
from qgemm.frontend.formats.scales import TILE_COLUMNS, TILE_ROWS, blocked_offset
from qgemm.frontend.storage import ALIGNMENT
from qgemm.lowering.tiled_scales import TILED_GROUP_ALIGNMENT
from qgemm.planner.config.kernel import SCALE_TILE_BYTES, WARP
from qgemm.values import ceil_div

_SECTOR_TILES = 8  # along K: a row of them is one 32-byte sector of the plain layout


class _Group(NamedTuple):
    index: Any
    start: Any
    length: Any
    slot: Any  # counted from its first; negative before the first group
    tiles_before: Any  # along the ragged axis, in the blocked layout


def _find_group(
    tensors: dict[str, GlobalTensor], groups: Any, total: Any, slot: Any, span: int, tile: int
) -> _Group:
    """Group i has the slots from `start // span + i` on. A whole warp calls it."""
    passed, tiles = Cell(Int32(0)), Cell(Int32(0))

    def ends(group: Any) -> tuple[Any, Any]:
        start, end = (boundary_in(tensors, total, group + i, group < groups) for i in (0, 1))
        return start, larger(start, end)

    for first in loop(0, groups, WARP):
        group = first + cute.arch.lane_idx()
        start, end = ends(group)
        is_earlier = (group < groups) & (end // span + group < slot)
        passed.value += select(is_earlier, 1, 0)
        tiles.value += select(is_earlier, ceil_div(end - start, tile), 0)
    index, before = (Int32(cute.arch.warp_redux_sync(x.value, "add")) for x in (passed, tiles))
    start, end = ends(index)
    return _Group(index, start, end - start, slot - start // span - index, before)


class TileScales(Pass):
    """A CTA writes a few tiles along K. A thread writes 16 bytes: four scales of four rows.

    `x` is plain or blocked, with K last. `option` is the ragged axis and the elements in a block.
    """

    extras = 5  # the product's rows, K and groups; the rows of `x`, and a blocked matrix's bytes

    @property
    def _across(self) -> int:
        """Along a ragged K a CTA stays within one group."""
        ragged, block = self.option
        return TILED_GROUP_ALIGNMENT // block // TILE_COLUMNS if ragged == "k" else _SECTOR_TILES

    @property
    def threads(self) -> int:  # type: ignore[override]
        return WARP * self._across

    def _grid(self, out: GlobalTensor) -> tuple[Any, Any]:
        rows, columns = Int32(out.view.rows), Int32(out.view.columns)
        return rows // TILE_ROWS, ceil_div(columns, TILE_COLUMNS * self._across)

    def blocks(self, tensors: dict[str, GlobalTensor]) -> Any:
        height, width = self._grid(tensors["out"])
        return tensors["out"].view.matrices * height * width

    def locate(self, tensors: dict[str, GlobalTensor], *extras: Any) -> tuple[Any, ...]:
        height, width = self._grid(tensors["out"])
        rest, right = divide(Int32(cute.arch.block_idx()[0]), width)
        return *divide(rest, height), right, *extras

    def run(self, tensors: dict[str, GlobalTensor], *located: Any) -> None:
        batch, down, right, rows, k, groups, source_rows = map(Int32, located[:-1])
        (ragged, block), x, out = self.option, tensors["x"], tensors["out"]
        is_blocked, indices = x.storage.order == "blocked", tensors.get("a_index")
        line, tile = divide(Int32(cute.arch.thread_idx()[0]), self._across)
        column = (right * self._across + tile) * TILE_COLUMNS
        row, exists = down * TILE_ROWS + line, column < Int32(out.view.columns)
        left = ceil_div(k, block) - column
        first_row, source_column, first_byte, pitch = 0, column, 0, x.view.columns

        if ragged == "rows":
            group = _find_group(tensors, groups, rows, down, TILE_ROWS, TILE_ROWS)
            row, rows = group.slot * TILE_ROWS + line, select(group.slot < 0, 0, group.length)
            down = group.tiles_before + group.slot
            exists &= (group.slot >= 0) & (row - line < rows) & (down < self._grid(out)[0])
            padded = is_blocked and indices is None
            first_row = group.tiles_before * TILE_ROWS if padded else group.start
        elif ragged == "k":
            span = TILED_GROUP_ALIGNMENT
            group = _find_group(tensors, groups, k, right, span, TILE_COLUMNS * block)
            source_column = (group.slot * self._across + tile) * TILE_COLUMNS
            count = ceil_div(group.length, block)
            left = select(group.slot < 0, 0, count - source_column)
            if is_blocked:  # each group is a matrix of its own
                first_byte = Int64(group.tiles_before * TILE_COLUMNS) * x.view.rows
                pitch = ceil_div(count, TILE_COLUMNS) * TILE_COLUMNS
            else:
                source_column += group.start // block + group.index

        def four_scales(row: Any) -> Any:
            valid, source = exists & (row < rows), first_row + row
            if indices is not None:
                source = indices.load_index(batch, source, valid, source_rows)
                valid = source >= 0
            if is_blocked:
                offset = first_byte + Int64(source & -TILE_ROWS) * pitch
                offset += blocked_offset(source & (TILE_ROWS - 1), Int64(source_column), 0)
                valid &= offset + TILE_COLUMNS <= located[-1]  # no check knows a ragged one's size
            else:
                offset = x.offset(source, source_column)
            count = select(valid, clamp(left, 0, TILE_COLUMNS), 0)
            return _load_scales(x, x.address(batch, 0) + offset, count)

        words = [four_scales(row + ahead) for ahead in range(0, TILE_ROWS, WARP)]
        place = Int64(column // TILE_COLUMNS) * SCALE_TILE_BYTES + line * ALIGNMENT
        ptx.store_global(out.address(batch, down * TILE_ROWS) + place, ALIGNMENT, words, exists)


def _load_scales(x: GlobalTensor, address: Any, count: Any) -> Any:
    """A word of `count` scales along K, and then zeros: what follows them may be NaN."""
    if x.storage.aligned:
        (word,) = ptx.load_global(address, TILE_COLUMNS, count > 0)
        return select(count == TILE_COLUMNS, word, word & ((Int32(1) << 8 * (count & 3)) - 1))
    step = x.view.column_stride
    codes = (ptx.load_global(address + i * step, 1, count > i)[0] for i in range(TILE_COLUMNS))
    return reduce(or_, (code << 8 * i for i, code in enumerate(codes)))
