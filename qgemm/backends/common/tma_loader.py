"""The loader warp: fills the stages by TMA."""

from typing import Any

from cutlass import cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.flow import loop, select, when
from qgemm.backends.common.microscales import load_microscale_tiles
from qgemm.backends.common.shared import cluster_coordinates
from qgemm.backends.common.work import Work
from qgemm.planner.blueprint import Blueprint, Feed


class _Share:
    """The boxes of one operand's tile that this CTA loads, for itself and those that share it."""

    def __init__(self, context: Context, feed: Feed, work: Work) -> None:
        self._feed, self._work, self._map = feed, work, context.maps[feed.name]
        self._context = context
        down, across = cluster_coordinates(context.blueprint)
        height = context.blueprint.cluster[0]
        if feed.name == "a":
            rank = across
            self._receivers = sum(1 << height * i for i in range(feed.sharers)) << down
        else:
            rank, self._receivers = down, ((1 << height) - 1) << (across * height)
        count = feed.boxes // feed.sharers
        first = rank * count if feed.sharers > 1 else 0
        self._boxes = [self._place(context, first + i) for i in range(count)]

    def _place(self, context: Context, index: Any) -> tuple[Any, Any, Any]:
        """A box's offset in its stage, its start along M or N, and its offset along K."""
        feed, box, work = self._feed, self._feed.box, self._work
        if feed.k_major:
            cuts = feed.boxes // feed.layers
            along, depth = index % cuts * box.lines, index // cuts * box.length
        else:
            cuts = feed.depth // box.lines
            along, depth = index // cuts * box.length, index % cuts * box.lines
        along += context.first_line(feed)
        if feed.name == "a":
            start, end = work.row + along, work.rows(context.arguments)
        else:
            start, end = work.source_column(context.arguments, along), context.arguments.sizes.n
        # Nothing uses a box past the edge, and TMA loads real lines faster than it makes zeros.
        return index * box.nbytes, select(start < end, start, 0), depth

    def load(self, stage: Any, k_tile: Any, barrier: Any) -> None:
        context, feed = self._context, self._feed
        per_unit = context.blueprint.tile[2] // feed.depth  # packed elements may count in bytes
        k = self._work.first_k(context.arguments) // per_unit + k_tile * feed.depth
        for offset, start, deeper in self._boxes:
            at = (start, k + deeper) if feed.name == "a" else (k + deeper, start)
            address = context.stage_address(feed, stage) + offset
            self._map.load(self._work, *at, address, barrier, self._receivers)


def _burst(blueprint: Blueprint) -> int:
    """Stages to load together, in a deep ring: HBM is faster if a row's lines come at once."""
    return 4 if blueprint.stages >= 12 else 2 if blueprint.stages >= 8 else 1


def load_by_tma(context: Context) -> None:
    stages, blueprint = context.stages, context.blueprint
    cursor, burst = stages.cursor(producer=True), _burst(blueprint)
    for work in context.mailbox.tiles():
        shares = [_Share(context, feed, work) for feed in blueprint.feeds if feed.by == "tma"]
        cute.arch.griddepcontrol_wait()  # as late as can be; after the first tile it is free
        for k_tile in loop(*work.k_range(context.arguments)):
            if burst > 1:
                with when(k_tile & burst - 1 == 0):
                    stages.wait_until_free(cursor.ahead(burst - 1))
            stages.acquire_for_tma(cursor)
            stage, barrier = cursor.index.value, stages.full_barrier(cursor)
            for share in shares:
                share.load(stage, k_tile, barrier)
            load_microscale_tiles(context, work, stage, k_tile, barrier)
            cursor.advance()
    stages.drain(cursor)
