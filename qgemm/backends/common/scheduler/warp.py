"""The scheduler warp: a source of work ids, times a mapping from ids to tiles."""

from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, repeat_while, when
from qgemm.backends.common.scheduler.counters import update_counter
from qgemm.backends.common.scheduler.mappings import mapping_for
from qgemm.backends.common.scheduler.placement import claim_work_id, end_claims
from qgemm.backends.common.work import WorkTile
from qgemm.planner.config.kernel import work_fields
from qgemm.planner.config.placement import can_place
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
        self._context = context

    def _increment(self, counter: int) -> Any:
        return update_counter(self._context, "relaxed.gpu.global.add.s32", counter, 1)

    def after(self, work_id: Any) -> Any:
        return self.clusters + self._increment(0)

    def finish(self) -> None:
        last = self._increment(1) == self.clusters - 1
        ptx.store_global(self._context.arguments.pointers[COUNTERS], 8, [Int32(0), Int32(0)], last)


_SOURCES = {"static": StaticIds, "one_tile": StaticIds, "dynamic": AtomicIds}


class TileScheduler:
    """Posts every tile, and then the end. Where tiles are claimed, one CTA claims for a cluster."""

    def __init__(self, context: Context) -> None:
        self._context, arguments = context, context.arguments
        self._mapping, self._id = mapping_for(arguments), Cell(StaticIds(context).first())
        self._tile = {
            name: Cell(Int32(0)) for name in work_fields(context.desc, context.config.splits)
        }
        self._reads_memory = bool(context.desc.varlen) or "batch_order" in arguments.tensors

    def _locate(self) -> None:
        work = self._mapping.locate(self._id.value)
        for name, cell in self._tile.items():
            cell.value = getattr(work, name)

    def locate_first_tile(self) -> None:
        """While the barriers are set up. A CTA that starts late delays the whole grid."""
        if not self._reads_memory:
            with when(self._context.warp_within("scheduler") == 0):
                if can_place(self._context.config):
                    with when(self._context.arguments.is_placed):
                        self._id.value = claim_work_id(self._context)
                self._locate()

    def run(self, context: Context, source: type[StaticIds] | None = None) -> None:
        """`source` serves a scheduler that is the architecture's own."""
        source = source or _SOURCES[context.config.scheduler]
        with when(cute.arch.block_idx()[0] % context.config.tiling.scheduled_ctas == 0):
            if source is AtomicIds or self._reads_memory:
                context.wait_for_previous_kernel()
            self._post_all(source(context))
            if can_place(context.config):
                with when(context.arguments.is_placed):
                    end_claims(context)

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
