"""A sub-tile: some columns of one strip, and where it lies in the tensors and in a buffer."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.dsl.flow import smaller
from qgemm.backends.common.epilogue.fragments import Pair
from qgemm.backends.common.smem import swizzled
from qgemm.backends.common.work import WorkTile
from qgemm.frontend.ir.program import Columns
from qgemm.planner.config.kernel import STRIP_ROWS, Box, EpiTile, EpiTransfer

_SWIZZLED_BITS = 0x70

Uniform = dict[Hashable, Pair]  # a strip's values without columns, by node, and those of its blocks


@dataclass(frozen=True)
class SubTile:
    arguments: Arguments
    work: WorkTile
    lane: Any
    strip: int
    row: Any  # the strip's first, within its group
    epi_tile: EpiTile
    known: Uniform = field(default_factory=dict)  # from earlier sweeps over the strip

    @property
    def position(self) -> Any:
        """In accumulator columns."""
        return self.work.column + self.epi_tile.offset

    def first_column(self, columns: Columns, segment: int) -> Any:
        offset = columns.per_segment(self.position)
        return columns.column(segment, offset, self.arguments.sizes.n)

    def columns_left(self, columns: Columns) -> Any:
        """How many of each segment's columns exist, from this sub-tile on."""
        return columns.per_segment(self.arguments.sizes.n) - columns.per_segment(self.position)

    def rows_left(self) -> Any:
        config, end = self.arguments.config, self.work.rows(self.arguments)
        if config.swap_ab:  # its strips may reach past the tile
            end = smaller(end, self.work.row + self.arguments.tile_rows)
        return end - self.row

    def is_needed(self) -> Any:
        """False past the result's edge, and above the diagonal of a symmetric one."""
        inside = (self.rows_left() > 0) & (self.position < self.arguments.sizes.n)
        if self.arguments.desc.symmetric:
            inside &= self.position < self.row + STRIP_ROWS
        return inside

    def tensor_row(self) -> Any:
        return self.work.first_row(self.arguments) + self.row

    def boxes(self, transfer: EpiTransfer) -> Iterator[tuple[int, Any]]:
        """Each box's offset in its buffer, and its first column in the tensor."""
        width = transfer.columns.per_segment(self.epi_tile.width)
        for segment in range(transfer.columns.segments):
            first = self.first_column(transfer.columns, segment)
            for column in range(0, width, transfer.box.columns):
                yield box_offset(transfer, segment, column), first + column


def box_offset(transfer: EpiTransfer, segment: int, column: int) -> int:
    index = segment * transfer.boxes_per_segment + column // transfer.box.columns
    return transfer.offset + index * transfer.box.nbytes


def element_offset(box: Box, row: Any, column: Any) -> Any:
    line, position = (row, column) if box.order == "row" else (column, row)
    return swizzled(line * box.pitch + position * box.element_bytes, box)


class BufferAddresses:
    """A lane's addresses in a buffer. The swizzle is linear, so each costs one XOR at most."""

    def __init__(self, transfer: EpiTransfer, buffer: Any, lane_row: Any, lane_column: Any) -> None:
        self._transfer = transfer
        self._base = buffer + element_offset(transfer.box, lane_row, lane_column)

    def at(self, segment: int, row: int, column: int) -> Any:
        """`row` and `column` must share no bit with the lane's own."""
        transfer = self._transfer
        within = element_offset(transfer.box, row, column % transfer.box.columns)
        beyond = box_offset(transfer, segment, column) + (within & ~_SWIZZLED_BITS)
        return (self._base ^ (within & _SWIZZLED_BITS)) + beyond
