"""From a work id to a tile. A whole warp calls `locate`."""

from typing import Any

from cutlass import Int32

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.dsl.flow import (
    Cell,
    clamp,
    larger,
    quotient,
    quotient_up,
    select,
    smaller,
)
from qgemm.backends.common.ragged import GroupWindow, group_span, visited_group
from qgemm.backends.common.scheduler.raster import lower_triangle, serpentine, triangular
from qgemm.backends.common.work import WorkTile
from qgemm.planner.config.placement import stripe_width


class TileMapping:
    def __init__(self, arguments: Arguments) -> None:
        self.arguments, self.sizes = arguments, arguments.sizes
        self.span = arguments.tile_rows * arguments.config.cluster[0], arguments.config.span_n
        self.down = quotient_up(self.sizes.m, self.span[0])
        self.across = quotient_up(self.sizes.n, self.span[1])

    def locate(self, work_id: Any) -> WorkTile:
        raise NotImplementedError

    def corner(self, index: Any, down: Any) -> tuple[Any, Any]:
        """The first row and column of a tile, in a matrix that is so many tiles tall."""
        stripe = stripe_width(self.arguments.config)
        row, column = serpentine(index, down, self.across, self.sizes.swizzle, stripe)
        return row * self.span[0], column * self.span[1]

    def has_finished_id(self) -> Any:
        """False while the last id has more work, which `locate` then gives."""
        return True


class DenseTiles(TileMapping):
    """Every batch, or group along K, has the same tiles."""

    def tiles_per_batch(self) -> Any:
        return self.down * self.across

    def place(self, index: Any) -> tuple[Any, Any]:
        return self.corner(index, self.down)

    def locate(self, work_id: Any) -> WorkTile:
        valid, tiles = work_id < self.sizes.tile_limit, self.tiles_per_batch()
        turn = quotient(work_id, tiles)
        batch = visited_group(self.arguments, turn, valid)
        span = group_span(self.arguments, batch, valid) if self.arguments.desc.varlen else ()
        return WorkTile(select(valid, batch, -1), *self.place(work_id - turn * tiles), *span)


class TriangularTiles(DenseTiles):
    """The squares on and below the diagonal, each of a whole number of cluster tiles."""

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        self.side = max(self.span)
        self.parts = self.side // min(self.span)
        self.squares = quotient_up(self.sizes.m, self.side)

    def tiles_per_batch(self) -> Any:
        return triangular(self.squares) * self.parts

    def place(self, index: Any) -> tuple[Any, Any]:
        band = larger(self.sizes.swizzle // (self.side // self.span[0]), 1)
        row, column = lower_triangle(index // self.parts, self.squares, band)
        down, across = (index % self.parts * extent % self.side for extent in self.span)
        return row * self.side + down, column * self.side + across


class RaggedRowTiles(TileMapping):
    """Groups of any height."""

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        self.groups = GroupWindow(arguments, lambda length, _: quotient_up(length, self.span[0]))

    def locate(self, work_id: Any) -> WorkTile:
        # Overlapping groups could list far more tiles than valid ones; the limit bounds the time.
        found = self.groups.find(quotient(work_id, self.across), work_id < self.sizes.tile_limit)
        index = select(found.group >= 0, work_id - found.before * self.across, 0)
        return WorkTile(found.group, *self.corner(index, found.items), found.start, found.length)


def _units(work: WorkTile, k_tiles: Any, pitch: Any, low: Any, high: Any) -> WorkTile:
    """Units [low, high) of a tile, counted from the end of its K.

    A share then starts at the front of K and ends at the back, as whole tiles do, so that at any
    moment the clusters read much the same range of K, and share it in L2.
    """
    each = quotient(k_tiles, pitch)
    end, first = (
        k_tiles - unit * each - smaller(unit, k_tiles - each * pitch) for unit in (low, high)
    )
    return work._replace(first_k_tile=first, part_k_tiles=end - first)


class SplitKTiles(TileMapping):
    """Another mapping's tiles, of which the last are split: see `planner.config.split_k`."""

    def __init__(self, tiles: TileMapping) -> None:
        super().__init__(tiles.arguments)
        self.tiles, self.done = tiles, Cell(Int32(0))  # units, of an unfinished share

    def locate(self, work_id: Any) -> WorkTile:
        sizes, number = self.sizes, work_id - self.sizes.whole_tiles
        pitch, share = (select(number < 0, 1, size) for size in (sizes.pitch, sizes.share))
        by_parts, number = self._goes_by_parts(number), larger(number, 0)
        position = number * share + self.done.value
        divisor = select(by_parts, sizes.tile_limit - sizes.whole_tiles, pitch)
        laps = quotient(position, divisor)
        remainder = position - laps * divisor
        tile, low = select(by_parts, remainder, laps), select(by_parts, laps, remainder)
        number = select(by_parts, tile * pitch + low, number)
        end = (number + 1) * share
        high = smaller(end - tile * pitch, pitch)
        self.done.value = select(tile * pitch + high < end, self.done.value + high - low, 0)

        work = self.tiles.locate(smaller(work_id, sizes.whole_tiles) + tile)
        first, last = (quotient(tile * pitch + unit, share) for unit in (0, pitch - 1))
        slot = first + select(sizes.streams, tile, 0)
        work = work._replace(slot=slot, part=number - first, parts=last - first + 1)
        return _units(work, work.all_k_tiles(self.arguments), pitch, low, high)

    def _goes_by_parts(self, number: Any) -> Any:
        """In one wave, neighbouring ids take the same part of different tiles, and share loads."""
        sizes = self.sizes
        if self.arguments.desc.ragged_rows:  # its groups must be visited in order
            return False
        return (number >= 0) & (number < sizes.shares) & (sizes.parts_run_together != 0)

    def has_finished_id(self) -> Any:
        return self.done.value == 0


class RaggedKTiles(TileMapping):
    """Groups along K, split by their lengths. A first lap takes the split ones, the longest."""

    def __init__(self, tiles: DenseTiles) -> None:
        super().__init__(tiles.arguments)
        self.tiles, self.groups = tiles, GroupWindow(tiles.arguments, self._parts_in_lap, laps=2)

    def _parts_in_lap(self, length: Any, lap: Any) -> Any:
        k_tiles = quotient_up(length, self.arguments.config.tile[2])
        parts = clamp(quotient(k_tiles, self.sizes.share), 1, self.sizes.pitch)
        return select((parts > 1) == (lap == 0), parts, 0)

    def locate(self, work_id: Any) -> WorkTile:
        sizes, tiles = self.sizes, self.tiles.tiles_per_batch()
        layer = quotient(work_id, tiles)
        found = self.groups.find(layer, work_id < sizes.whole_tiles + sizes.shares)
        tile, part, parts = work_id - layer * tiles, layer - found.before, found.items
        # Only overlapping groups can outgrow the workspace. Dropping them whole keeps counts right.
        fits = (parts == 1) | ((found.before + parts) * tiles <= sizes.slots)
        group = select(fits, found.group, -1)
        work = WorkTile(group, *self.tiles.place(tile), found.start, found.length)
        work = work._replace(slot=found.before * tiles + tile * parts, part=part, parts=parts)
        return _units(work, work.all_k_tiles(self.arguments), parts, part, part + 1)


def mapping_for(arguments: Arguments) -> TileMapping:
    desc, splits = arguments.desc, arguments.config.splits
    if desc.ragged_rows:
        return SplitKTiles(RaggedRowTiles(arguments)) if splits else RaggedRowTiles(arguments)
    tiles = TriangularTiles(arguments) if desc.symmetric else DenseTiles(arguments)
    if not splits:
        return tiles
    return RaggedKTiles(tiles) if desc.varlen == "k" else SplitKTiles(tiles)
