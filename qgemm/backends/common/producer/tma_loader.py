"""The loader warps: fill the stages by TMA.

A lone warp takes several cycles for each instruction, and a small tile leaves it only a few hundred
for a stage. So each operand has a warp of its own where one is free, and its loop has no branches.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cutlass import Int32, Int64

from qgemm.backends.common.context import Context
from qgemm.backends.common.convert.code_fragments import BlockPrefetcher
from qgemm.backends.common.dsl.clock import Pacer
from qgemm.backends.common.dsl.flow import (
    Cell,
    clamp,
    either,
    larger,
    loop,
    quotient_up,
    select,
    smaller,
    switch,
    when,
)
from qgemm.backends.common.pipelines import Message
from qgemm.backends.common.producer.microscales import MicroscaleTiles
from qgemm.backends.common.smem import cluster_coordinates, multicast_mask, uniform
from qgemm.backends.common.work import WorkTile
from qgemm.planner.config.kernel import OperandLoad
from qgemm.planner.config.pacing import is_paced
from qgemm.planner.config.timeline import LOAD

_SWIZZLE_LINES = 8  # a box starts on a multiple of these
# L2's cache policies, as CUTLASS encodes them.
_EVICT_NORMAL, _EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000

Issue = Callable[[Any, Any, Any], None]  # starts a K tile's loads, into a stage, onto a barrier


class _OperandTile:
    """What this CTA loads of one operand's tile, for itself and the CTAs that share it.

    TMA fills a line past the tensor's edge three times slower than it loads a real one. So a tile
    at the edge loads only the lines that exist, in small boxes. Its other lines keep stale values,
    which reach only sums that the epilogue masks.
    """

    def __init__(self, context: Context, load: OperandLoad, work: WorkTile) -> None:
        self._context, self._load, self._work = context, load, work
        self._rank, self._options = 0, {"receivers": multicast_mask(context.config, load)}
        if load.name == "b":
            is_read_once = context.arguments.sizes.b_is_read_once != 0
            policy = select(is_read_once, Int64(_EVICT_FIRST), Int64(_EVICT_NORMAL))
            self._options["cache_policy"] = policy
        if load.sharers > 1:
            self._rank = cluster_coordinates(context.config)[load.name == "a"]
        trims = context.config.trims if load.name == "a" else {0: load}
        self._trims, self._trim = trims, context.arguments.sizes.trim
        self._boxes = {trim: self._own_boxes(trimmed) for trim, trimmed in trims.items()}
        self._first_k = work.first_k(context.arguments) // (context.config.tile[2] // load.depth)
        self.is_whole, self.nbytes = True, load.arriving_bytes
        for trim in filter(None, trims):
            self.nbytes = select(self._trim == trim, trims[trim].arriving_bytes, self.nbytes)
        self._pacer = Pacer(self._interval()) if is_paced(context.config, load) else None
        if load.edge_lines:
            self._measure_edge()

    def _interval(self) -> Any:
        """Stages go by faster where an MMA group sits out, so such a tile is not held back."""
        config, arguments = self._context.config, self._context.arguments
        last = (config.mma_groups - 1) * config.mma_group_rows
        all_multiply = self._work.needs(arguments, 0) & self._work.needs(arguments, last)
        return select(all_multiply, arguments.sizes.load_interval, 0)

    def _start(self, line: Any) -> Any:
        """The row of A, or the column of B, that a line of the tile holds."""
        work, arguments = self._work, self._context.arguments
        if self._load.name == "a":
            start, end = work.row + line, work.rows(arguments)
        else:
            start, end = work.source_column(arguments, line), arguments.sizes.n
        return uniform(select(start < end, start, 0))  # real lines are cheaper than zeros

    def _own_boxes(self, load: OperandLoad) -> list[tuple[Any, Any, Any]]:
        count = load.boxes // load.sharers
        return [self._place(load, self._rank * count + i) for i in range(count)]

    def _place(self, load: OperandLoad, index: Any) -> tuple[Any, Any, Any]:
        """A box's offset in its stage, its start along M or N, and its offset along K."""
        box = load.box
        if load.overlap:
            along = smaller(index * box.lines, load.extent - box.lines)
            return along * box.pitch, self._start(along), 0
        if load.k_major:
            cuts = load.boxes // load.layers
            along, depth = index % cuts * box.lines, index // cuts * box.length
        else:
            cuts = load.depth // box.lines
            along, depth = index // cuts * box.length, index % cuts * box.lines
        return index * box.nbytes, self._start(along + self._context.first_line(load)), depth

    def _measure_edge(self) -> None:
        load, work, arguments = self._load, self._work, self._context.arguments
        lines, edge = load.extent // load.segments, load.edge_lines
        box_bytes = edge * load.loaded_bytes // lines
        if load.name == "a":
            lines, left = arguments.tile_rows, work.rows(arguments) - work.row
        else:
            columns = self._context.desc.program.accumulator
            left = columns.per_segment(arguments.sizes.n) - columns.per_segment(work.column)
            left -= self._context.first_line(load)
        # In a 2D cluster, only the wait for each peer's box keeps a CTA within a lap of the others.
        least = edge * load.sharers if min(self._context.config.cluster) > 1 else 0
        needed = clamp((left + _SWIZZLE_LINES - 1) & -_SWIZZLE_LINES, least, lines)
        self.is_whole = needed >= lines - _SWIZZLE_LINES
        # The last box overlaps the one before it, and so ends where the lines do.
        self._covered, self._last = uniform(needed), uniform(larger(needed - edge, 0))
        own = self._context.first_line(load)
        firsts = range(0, load.extent, load.extent // load.segments)
        self._starts = [self._start(own + first) for first in firsts]
        self.nbytes = select(self.is_whole, self.nbytes, quotient_up(needed, edge) * box_bytes)

    def _at(self, start: Any, k_tile: Any, deeper: Any) -> tuple[Any, Any]:
        k = self._first_k + k_tile * self._load.depth + deeper
        return (start, k) if self._load.name == "a" else (k, start)

    def load_whole(self, k_tile: Any, stage: Any, barrier: Any) -> None:
        first = self._context.stage_address(self._load, stage)
        if self._pacer:
            self._pacer.wait()

        def without(trim: int) -> None:
            key = self._trims[trim].trimmed_key if trim else self._load.name
            for offset, start, deeper in self._boxes[trim]:
                at = self._at(start, k_tile, deeper)
                self._context.maps[key].load(
                    self._work, *at, first + offset, barrier, **self._options
                )

        switch(self._trim, self._trims, without)

    def load_edge(self, k_tile: Any, stage: Any, barrier: Any) -> None:
        """The CTAs that share the tile take its boxes in turn."""
        load, tensor_map = self._load, self._context.maps[self._load.edge_key]
        first, step = self._context.stage_address(load, stage), load.edge_lines
        for line in loop(self._rank * step, self._covered, load.sharers * step):
            within = smaller(line, self._last)
            for number, start in enumerate(self._starts * load.layers):
                at = self._at(start + within, k_tile, number // load.segments * load.box.length)
                address = first + (number * load.extent // load.segments + within) * load.box.pitch
                tensor_map.load(self._work, *at, address, barrier, **self._options)

    def prefetch(self, k_tile: Any) -> None:
        tensor_map = self._context.maps[self._load.name]
        with when(self.is_whole):  # lines past the edge are as slow to prefetch as to load
            for _, start, deeper in self._boxes[0]:
                tensor_map.prefetch(self._work, *self._at(start, k_tile, deeper))


class _Loader:
    """One warp, which loads the operands in `names` and their tiles of scales."""

    def __init__(self, context: Context, names: str) -> None:
        self._context, self._stages, config = context, context.stages, context.config
        self._names = names
        self._loads = [load for load in config.loads if load.by == "tma" and load.name in names]
        self._scales = [x for x in config.microscale_loads if x.by == "tma" and x.name in names]
        self._state, self._is_first_tile = self._stages.state(producer=True), Cell(Int32(1))

    def run(self, first_tile: Message | None) -> None:
        for work in self._context.work_tiles.tiles(first_tile):
            tiles = [_OperandTile(self._context, load, work) for load in self._loads]
            nbytes = sum(x.nbytes for x in tiles) + sum(x.stage_bytes for x in self._scales)
            scales = [MicroscaleTiles(self._context, x, work).load for x in self._scales]
            fill = partial(self._fill_stages, work, tiles, nbytes, scales)
            self._branch_on_edges(fill, tiles, [])
        self._stages.drain(self._state)

    def _wait_for_previous_kernel(self, work: WorkTile, tiles: Sequence[_OperandTile]) -> None:
        """A constant B needs no wait. Anything else can meanwhile go to L2, which is coherent."""
        context, sizes = self._context, self._context.arguments.sizes
        only_b = self._names == "b"
        with when(not only_b or sizes.constant_b == 0):
            if not context.desc.varlen:  # otherwise the scheduler has already waited
                first, end = work.k_range(context.arguments)
                for k_tile in loop(first, smaller(first + sizes.prefetched_stages, end)):
                    for tile in tiles:
                        tile.prefetch(k_tile)
            context.wait_for_previous_kernel()

    def _branch_on_edges(
        self,
        fill: Callable[[list[Issue]], None],
        tiles: Sequence[_OperandTile],
        issues: list[Issue],
    ) -> None:
        """Each way to load the tiles gets a loop of its own."""
        if not tiles:
            return fill(issues)
        tile, branch = tiles[0], partial(self._branch_on_edges, fill, tiles[1:])
        whole = partial(branch, [*issues, tile.load_whole])
        if tile.is_whole is True:
            return whole()
        return either(tile.is_whole, whole, partial(branch, [*issues, tile.load_edge]))

    def _fill_stages(
        self,
        work: WorkTile,
        tiles: Sequence[_OperandTile],
        nbytes: Any,
        scales: Sequence[Issue],
        issues: list[Issue],
    ) -> None:
        context, stages, state = self._context, self._stages, self._state
        burst = context.config.burst if any(load.name == "b" for load in self._loads) else 1
        burst_start = select(context.arguments.sizes.placed != 0, -1, 0)
        decodes = context.config.dequantizes_in_registers and context.desc.arithmetic.b.program
        blocks = BlockPrefetcher(context, work) if decodes and "b" in self._names else None
        with when(self._is_first_tile.value != 0):  # here, the wait also hides fetching the loop
            self._is_first_tile.value = 0
            self._wait_for_previous_kernel(work, tiles)
        with context.timeline.span(LOAD):
            for k_tile in loop(*work.k_range(context.arguments)):
                if burst > 1:
                    with when(k_tile & (burst - 1) == burst_start):
                        stages.wait_until_free(state.ahead(burst - 1))
                stages.wait_until_free(state)
                stages.expect(state, nbytes)
                stage, barrier = state.index.value, stages.full_barrier(state)
                for issue in (*issues, *scales):
                    issue(k_tile, stage, barrier)
                if blocks:
                    blocks.prefetch(k_tile)
                state.advance()


def load_by_tma(context: Context, first_tile: Message | None) -> None:
    if context.config.role["loader"].warps == 1:
        return _Loader(context, "ab").run(first_tile)
    of_a, of_b = (lambda name=name: _Loader(context, name).run(first_tile) for name in "ab")
    return either(context.warp_within("loader") == 0, of_b, of_a)
