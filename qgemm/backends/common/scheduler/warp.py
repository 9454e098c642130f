"""The scheduler warp: a source of work ids, times a mapping from ids to tiles."""

from typing import Any

from cutlass import Int32, Int64, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, quotient, repeat_while, when
from qgemm.backends.common.pipelines import Message
from qgemm.backends.common.scheduler.mappings import mapping_for
from qgemm.backends.common.scheduler.placement import number_by_gpc
from qgemm.backends.common.smem import uniform
from qgemm.backends.common.work import WorkTile
from qgemm.planner.config.kernel import CLAIMING_SCHEDULERS
from qgemm.planner.config.signature import COUNTERS


class StaticIds:
    """Cluster i takes ids i, i + clusters, and so on. With a cluster a tile, only i."""

    def __init__(self, context: Context) -> None:
        self.clusters, self.size = context.arguments.sizes.clusters, context.config.cluster_size

    def first(self) -> Any:
        return quotient(cute.arch.block_idx()[0], self.size)

    def after(self, work_id: Any) -> Any:
        return work_id + self.clusters

    def finish(self) -> None:
        pass


class AtomicIds(StaticIds):
    """After its first, each cluster draws ids from a counter. The last to finish resets it."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counters = Int64(context.arguments.pointers[COUNTERS])

    def _increment(self, counter: int) -> Any:
        """One lane does it, and the warp gets the value before."""
        text = "mov.b32 $0, 0; @$2 atom.relaxed.gpu.global.add.s32 $0, [$1], 1;"
        operands = self._counters + 4 * counter, ptx.lane_index() == 0
        return uniform(ptx.assemble(text, [Int32], *operands)[0])

    def after(self, work_id: Any) -> Any:
        return self.clusters + self._increment(0)

    def finish(self) -> None:
        last = self._increment(1) == self.clusters - 1
        ptx.store_global(self._counters, 8, [Int32(0), Int32(0)], last)


_SOURCES = {"static": StaticIds, "one_tile": StaticIds, "dynamic": AtomicIds}


class TileScheduler:
    """Posts every tile, and then the end. Where tiles are claimed, one CTA claims for a cluster."""

    def __init__(self, context: Context) -> None:
        self._context, arguments = context, context.arguments
        self._mapping, self._id = mapping_for(arguments), Cell(StaticIds(context).first())
        self._tile = context.work_tiles.blank_message()
        self._reads_memory = bool(context.desc.varlen) or "batch_order" in arguments.tensors

    def _locate(self) -> None:
        work = self._mapping.locate(self._id.value)
        for name, cell in self._tile.items():
            cell.value = getattr(work, name)

    @property
    def first_tile(self) -> Message | None:
        """For the loaders, if they need not wait for its post."""
        claims = self._context.config.scheduler in CLAIMING_SCHEDULERS
        return None if self._reads_memory or claims else self._tile

    def locate_first_tile(self) -> None:
        """While the barriers are set up. A CTA that starts late delays the whole grid."""
        context, config, sizes = self._context, self._context.config, self._context.arguments.sizes
        loads_it = self.first_tile is not None and context.has_role("loader")
        with when(loads_it | context.has_role("scheduler")):
            if config.arch == "sm90" and config.cluster_size > 1:
                with when(sizes.placed != 0):
                    size = config.cluster_size
                    self._id.value = number_by_gpc(self._id.value, sizes.clusters, size)
            if not self._reads_memory:
                self._locate()

    def run(self, context: Context, source: type[StaticIds] | None = None) -> None:
        """`source` serves a scheduler that is the architecture's own."""
        source = source or _SOURCES[context.config.scheduler]
        with when(cute.arch.block_idx()[0] % context.config.tiling.scheduled_ctas == 0):
            if source is AtomicIds or self._reads_memory:
                context.wait_for_previous_kernel()
            self._post_all(source(context))

    def _post_all(self, source: StaticIds) -> None:
        work_tiles, batch = self._context.work_tiles, Cell(Int32(0))
        state = work_tiles.state(producer=True)
        for _ in repeat_while(lambda: batch.value >= 0):
            if self._reads_memory:
                self._locate()
            work_tiles.post(state, WorkTile(**{name: x.value for name, x in self._tile.items()}))
            batch.value = self._tile["batch"].value
            with when(batch.value >= 0):
                work_tiles.wait_until_free(state)  # first, so that no tile is claimed too early
                with when(self._mapping.has_finished_id()):
                    self._id.value = source.after(self._id.value)
                if not self._reads_memory:
                    self._locate()
        source.finish()
        work_tiles.drain(state)
