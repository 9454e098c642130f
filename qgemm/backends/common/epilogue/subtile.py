"""A sub-tile: one step of one strip, and where it lies in the tensors and in a slot."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.shared import swizzled
from qgemm.backends.common.work import Work
from qgemm.frontend.ir import Columns
from qgemm.planner.blueprint import STRIP_ROWS, Box, Port, Step

_SWIZZLED_BITS = 0x70


@dataclass(frozen=True)
class SubTile:
    arguments: Arguments
    work: Work
    lane: Any
    strip: int
    row: Any  # the strip's first, within its group
    step: Step

    @property
    def position(self) -> Any:
        """In accumulator columns."""
        return self.work.column + self.step.offset

    def first_column(self, columns: Columns, segment: int) -> Any:
        offset = columns.per_segment(self.position)
        return columns.column(segment, offset, self.arguments.sizes.n)

    def columns_left(self, columns: Columns) -> Any:
        """How many of each segment's columns exist, from this step on."""
        return columns.per_segment(self.arguments.sizes.n) - columns.per_segment(self.position)

    def rows_left(self) -> Any:
        return self.work.rows(self.arguments) - self.row

    def is_needed(self) -> Any:
        """False past the result's edge, and above the diagonal of a symmetric one."""
        inside = (self.rows_left() > 0) & (self.position < self.arguments.sizes.n)
        if self.arguments.form.symmetric:
            inside &= self.position < self.row + STRIP_ROWS
        return inside

    def tensor_row(self) -> Any:
        return self.work.first_row(self.arguments) + self.row

    def boxes(self, port: Port) -> Iterator[tuple[int, Any]]:
        """Each of a port's boxes: its offset in a slot, and its first column in the tensor."""
        for segment in range(port.columns.segments):
            first = self.first_column(port.columns, segment)
            for column in range(0, port.columns.per_segment(self.step.width), port.box.columns):
                yield box_offset(port, segment, column), first + column


def box_offset(port: Port, segment: int, column: int) -> int:
    index = segment * port.boxes_per_segment + column // port.box.columns
    return port.offset + index * port.box.nbytes


def element_offset(box: Box, row: Any, column: Any) -> Any:
    line, position = (row, column) if box.order == "row" else (column, row)
    return swizzled(line * box.pitch + position * box.element_bytes, box)


class SlotAddresses:
    """A lane's addresses in a slot. The swizzle is linear, so each costs one XOR at most."""

    def __init__(self, port: Port, slot: Any, lane_row: Any, lane_column: Any) -> None:
        self._port = port
        self._base = slot + element_offset(port.box, lane_row, lane_column)

    def at(self, segment: int, row: int, column: int) -> Any:
        """`row` and `column` must share no bit with the lane's own."""
        port = self._port
        within = element_offset(port.box, row, column % port.box.columns)
        beyond = box_offset(port, segment, column) + (within & ~_SWIZZLED_BITS)
        return (self._base ^ (within & _SWIZZLED_BITS)) + beyond
