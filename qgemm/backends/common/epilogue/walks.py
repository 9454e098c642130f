"""The two ways to go through a warp's sub-tiles: with code for each, or in one loop."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.dsl.flow import loop, select, switch
from qgemm.backends.common.epilogue.subtile import SubTile


class UnrolledWalk:
    def __init__(self, subs: Sequence[SubTile]) -> None:
        self._subs, self._each_strip = subs, len(subs) // (subs[-1].strip + 1)

    def count(self, end: int) -> Iterable[Any]:
        return range(end)

    def at(self, strip: Any, number: Any) -> SubTile:
        return self._subs[strip * self._each_strip + number]

    def sums(self, accumulator: Accumulator, index: Any) -> Accumulator:
        """Where the sub-tile that `at` gave finds its own."""
        return accumulator


class RolledWalk(UnrolledWalk):
    """Compiles a long epilogue only once. The sub-tiles are equally wide."""

    def count(self, end: int) -> Iterable[Any]:
        return loop(0, end)

    def at(self, strip: Any, number: Any) -> SubTile:
        first = self._subs[0]
        row, epi_tile = first.row, first.epi_tile
        for later in self._subs[self._each_strip :: self._each_strip]:
            row = select(strip == later.strip, later.row, row)
        return replace(first, row=row, epi_tile=epi_tile._replace(offset=number * epi_tile.width))

    def sums(self, accumulator: Accumulator, index: Any) -> Accumulator:
        """Registers have no index at run time, so each turn moves its sums to the same few."""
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
