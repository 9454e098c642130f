"""Lets one loop serve all of a warp's sub-tiles, so that a long epilogue is compiled only once.

Registers have no index at run time, so each turn first moves its sums to the same few.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.dsl.flow import select, switch
from qgemm.backends.common.epilogue.subtile import SubTile


class RolledSubTiles:
    """Equally wide ones, by traced numbers."""

    def __init__(self, subs: Sequence[SubTile]) -> None:
        self._subs, self._each_strip = subs, len(subs) // (subs[-1].strip + 1)

    def at(self, strip: Any, number: Any) -> SubTile:
        first = self._subs[0]
        row, epi_tile = first.row, first.epi_tile
        for later in self._subs[self._each_strip :: self._each_strip]:
            row = select(strip == later.strip, later.row, row)
        return replace(first, row=row, epi_tile=epi_tile._replace(offset=number * epi_tile.width))

    def sums(self, accumulator: Accumulator, index: Any) -> Accumulator:
        """Those of one sub-tile, as if it were the whole tile."""
        first = self._subs[0]
        columns, width = first.arguments.desc.program.accumulator, first.epi_tile.width
        moved = Accumulator(1, width, accumulator.dtype, accumulator.scaled)
        run = columns.per_segment(width)

        def move(index: int) -> None:
            sub = self._subs[index]
            for segment in range(columns.segments):
                start = columns.per_segment(segment * accumulator.columns + sub.epi_tile.offset)
                moved.put(0, segment * run, accumulator.get(sub.strip, start, run))

        switch(index, range(len(self._subs)), move)
        return moved
