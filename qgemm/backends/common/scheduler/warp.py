"""The scheduler warp: a source of work ids, times a mapping from ids to tiles."""

from typing import Any

from cutlass import AddressSpace, Int32, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, repeat_while, when
from qgemm.backends.common.scheduler.mappings import mapping_for
from qgemm.planner.config.signature import COUNTERS


class StaticIds:
    """Cluster i takes ids i, i + clusters, and so on. With a cluster a tile, only i."""

    def __init__(self, context: Context) -> None:
        self.clusters, self.size = context.arguments.sizes.clusters, context.config.cluster_size

    def first(self) -> Any:
        return Int32(cute.arch.block_idx()[0]) // self.size

    def after(self, work_id: Any) -> Any:
        return work_id + self.clusters

    def finish(self) -> None:
        pass


class AtomicIds(StaticIds):
    """After its first, each cluster draws ids from a counter. The last to finish resets it."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.counters = context.arguments.pointers[COUNTERS]

    def _increment(self, counter: int) -> Any:
        pointer = cute.make_ptr(Int32, self.counters, AddressSpace.gmem, assumed_align=8)
        before = Cell(Int32(0))
        with when(cute.arch.lane_idx() == 0):
            before.value = cute.arch.atomic_add(
                pointer + counter, Int32(1), sem="relaxed", scope="gpu"
            )
        return cute.arch.shuffle_sync(before.value, 0)

    def after(self, work_id: Any) -> Any:
        return self.clusters + self._increment(0)

    def finish(self) -> None:
        last = self._increment(1) == self.clusters - 1
        ptx.store_global(self.counters, 8, [Int32(0), Int32(0)], last)


def schedule(context: Context, source: type[StaticIds] | None = None) -> None:
    """Posts every tile, and then the end. Where tiles are claimed, the first CTA does so for all."""
    arguments, config = context.arguments, context.config
    dynamic = config.scheduler == "dynamic"
    with when(cute.arch.block_idx()[0] % config.tiling.scheduled_ctas == 0):
        if dynamic or arguments.desc.varlen or "batch_order" in arguments.tensors:
            context.wait_for_previous_kernel()
        _post_all(context, (source or (AtomicIds if dynamic else StaticIds))(context))


def _post_all(context: Context, source: StaticIds) -> None:
    work_tiles = context.work_tiles
    mapping = mapping_for(context.arguments)
    work_id = Cell(source.first())
    state, batch = work_tiles.state(producer=True), Cell(Int32(0))
    for _ in repeat_while(lambda: batch.value >= 0):
        work = mapping.locate(work_id.value)
        work_tiles.post(state, work)
        batch.value = work.batch
        with when(work.batch >= 0):
            work_tiles.wait_until_free(state)  # first, so that no tile is claimed too early
            with when(mapping.has_finished_id()):
                work_id.value = source.after(work_id.value)
    source.finish()
    work_tiles.drain(state)
