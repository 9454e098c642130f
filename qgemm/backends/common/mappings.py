"""From a work id to a tile. A whole warp calls `locate`, with ids that only grow."""

from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.flow import Cell, larger, repeat_while, select, smaller
from qgemm.backends.common.order import lower_triangle, serpentine, triangular
from qgemm.backends.common.ragged import group_span, visited_group
from qgemm.backends.common.work import Work
from qgemm.planner.blueprint import WARP
from qgemm.values import ceil_div


class Rectangle:
    """Every batch, or group along K, has the same tiles."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments, self.sizes = arguments, arguments.sizes
        self.span = arguments.blueprint.span
        self.down = ceil_div(self.sizes.m, self.span[0])
        self.across = ceil_div(self.sizes.n, self.span[1])

    def tiles_per_batch(self) -> Any:
        return self.down * self.across

    def place(self, index: Any) -> tuple[Any, Any]:
        row, column = serpentine(index, self.down, self.across, self.sizes.swizzle)
        return row * self.span[0], column * self.span[1]

    def locate(self, work_id: Any) -> Work:
        valid, tiles = work_id < self.sizes.work_limit, self.tiles_per_batch()
        turn = work_id // tiles
        batch = visited_group(self.arguments, turn, valid)
        span = group_span(self.arguments, batch, valid) if self.arguments.form.varlen else ()
        return Work(select(valid, batch, -1), *self.place(work_id - turn * tiles), *span)


class Triangle(Rectangle):
    """The squares on and below the diagonal, each of a whole number of cluster tiles."""

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        self.side = max(self.span)
        self.parts = self.side // min(self.span)
        self.squares = ceil_div(self.sizes.m, self.side)

    def tiles_per_batch(self) -> Any:
        return triangular(self.squares) * self.parts

    def place(self, index: Any) -> tuple[Any, Any]:
        band = larger(self.sizes.swizzle // (self.side // self.span[0]), 1)
        row, column = lower_triangle(index // self.parts, self.squares, band)
        down, across = (index % self.parts * extent % self.side for extent in self.span)
        return row * self.side + down, column * self.side + across


class RaggedRows:
    """Groups of any height. The warp holds 32 groups at a time, with their running tile counts."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments, self.sizes = arguments, arguments.sizes
        self.span = arguments.blueprint.span
        self.across = ceil_div(self.sizes.n, self.span[1])
        self.groups_seen, self.rows_seen = Cell(Int32(0)), Cell(Int32(0))  # rows of tiles
        self.group, self.start, self.length, self.rows_through = (Cell(Int32(0)) for _ in range(4))

    def _next_window(self) -> None:
        lane = cute.arch.lane_idx()
        turn = self.groups_seen.value + lane
        exists = turn < self.sizes.batches
        self.group.value = visited_group(self.arguments, turn, exists)
        self.start.value, self.length.value = group_span(self.arguments, self.group.value, exists)
        total = ceil_div(self.length.value, self.span[0])
        for distance in (1, 2, 4, 8, 16):
            earlier = cute.arch.shuffle_sync(total, (lane - distance) & (WARP - 1))
            total += select(lane >= distance, earlier, 0)
        self.rows_through.value = self.rows_seen.value + total
        self.rows_seen.value = cute.arch.shuffle_sync(self.rows_through.value, WARP - 1)
        self.groups_seen.value += WARP

    def locate(self, work_id: Any) -> Work:
        # Overlapping groups could list far more tiles than valid ones; the limit bounds the time.
        possible, tile_row = work_id < self.sizes.work_limit, work_id // self.across

        def further() -> Any:
            more = self.groups_seen.value < self.sizes.batches
            return possible & more & (tile_row >= self.rows_seen.value)

        for _ in repeat_while(further):
            self._next_window()
        passed = cute.arch.popc(cute.arch.vote_ballot_sync(self.rows_through.value <= tile_row))
        group, start, length, rows_through = (
            cute.arch.shuffle_sync(cell.value, smaller(Int32(passed), WARP - 1))
            for cell in (self.group, self.start, self.length, self.rows_through)
        )
        valid = possible & (tile_row < self.rows_seen.value)
        down = larger(ceil_div(length, self.span[0]), 1)
        index = select(valid, work_id - (rows_through - down) * self.across, 0)
        row, column = serpentine(index, down, self.across, self.sizes.swizzle)
        return Work(
            select(valid, group, -1), row * self.span[0], column * self.span[1], start, length
        )


def mapping_for(arguments: Arguments) -> Rectangle | RaggedRows:
    if arguments.form.ragged_rows:
        return RaggedRows(arguments)
    return Triangle(arguments) if arguments.form.symmetric else Rectangle(arguments)
