"""The loader warp: fills the stages by TMA."""

from typing import Any

from cutlass import cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl.flow import loop, select, when
from qgemm.backends.common.producer.microscales import load_microscale_tiles
from qgemm.backends.common.smem import cluster_coordinates
from qgemm.backends.common.work import WorkTile
from qgemm.planner.config.kernel import KernelConfig, OperandLoad


class _Share:
    """The boxes of one operand's tile that this CTA loads, for itself and those that share it."""

    def __init__(self, context: Context, load: OperandLoad, work: WorkTile) -> None:
        self._load, self._work, self._map = load, work, context.maps[load.name]
        self._context = context
        down, across = cluster_coordinates(context.config)
        height = context.config.cluster[0]
        if load.name == "a":
            rank = across
            self._receivers = sum(1 << height * i for i in range(load.sharers)) << down
        else:
            rank, self._receivers = down, ((1 << height) - 1) << (across * height)
        count = load.boxes // load.sharers
        first = rank * count if load.sharers > 1 else 0
        self._boxes = [self._place(context, first + i) for i in range(count)]

    def _place(self, context: Context, index: Any) -> tuple[Any, Any, Any]:
        """A box's offset in its stage, its start along M or N, and its offset along K."""
        load, box, work = self._load, self._load.box, self._work
        if load.k_major:
            cuts = load.boxes // load.layers
            along, depth = index % cuts * box.lines, index // cuts * box.length
        else:
            cuts = load.depth // box.lines
            along, depth = index // cuts * box.length, index % cuts * box.lines
        along += context.first_line(load)
        if load.name == "a":
            start, end = work.row + along, work.rows(context.arguments)
        else:
            start, end = work.source_column(context.arguments, along), context.arguments.sizes.n
        # Nothing uses a box past the edge, and TMA loads real lines faster than it makes zeros.
        return index * box.nbytes, select(start < end, start, 0), depth

    def load(self, stage: Any, k_tile: Any, barrier: Any) -> None:
        context, load = self._context, self._load
        per_unit = context.config.tile[2] // load.depth  # packed elements may count in bytes
        k = self._work.first_k(context.arguments) // per_unit + k_tile * load.depth
        for offset, start, deeper in self._boxes:
            at = (start, k + deeper) if load.name == "a" else (k + deeper, start)
            address = context.stage_address(load, stage) + offset
            self._map.load(self._work, *at, address, barrier, self._receivers)


def _burst(config: KernelConfig) -> int:
    """Stages to load together, in a deep pipeline: HBM is faster if a row's lines come at once."""
    return 4 if config.stages >= 12 else 2 if config.stages >= 8 else 1


def load_by_tma(context: Context) -> None:
    stages, config = context.stages, context.config
    state, burst = stages.state(producer=True), _burst(config)
    for work in context.work_tiles.tiles():
        shares = [_Share(context, load, work) for load in config.loads if load.by == "tma"]
        cute.arch.griddepcontrol_wait()  # as late as can be; after the first tile it is free
        for k_tile in loop(*work.k_range(context.arguments)):
            if burst > 1:
                with when(k_tile & burst - 1 == 0):
                    stages.wait_until_free(state.ahead(burst - 1))
            stages.acquire_for_tma(state)
            stage, barrier = state.index.value, stages.full_barrier(state)
            for share in shares:
                share.load(stage, k_tile, barrier)
            load_microscale_tiles(context, work, stage, k_tile, barrier)
            state.advance()
    stages.drain(state)
