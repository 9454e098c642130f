"""The scheduler warp: a source of work ids, times a mapping from ids to tiles."""

from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common import ptx
from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.flow import Cell, repeat_while, when
from qgemm.backends.common.mappings import mapping_for
from qgemm.backends.common.pipelines import Mailbox
from qgemm.planner.signature import COUNTERS


class StaticIds:
    """Cluster i takes ids i, i + clusters, and so on. With a cluster a tile, only i."""

    def __init__(self, arguments: Arguments) -> None:
        self.clusters = arguments.sizes.clusters

    def after(self, work_id: Any) -> Any:
        return work_id + self.clusters

    def finish(self) -> None:
        pass


class AtomicIds(StaticIds):
    """After its first, each cluster draws ids from a counter. The last to finish resets it."""

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        self.counters = arguments.pointers[COUNTERS]

    def _increment(self, counter: int) -> Any:
        pointer = cute.make_ptr(Int32, self.counters, cute.AddressSpace.gmem, assumed_align=8)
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


def schedule(arguments: Arguments, mailbox: Mailbox) -> None:
    """Posts every tile of this cluster, and then the end."""
    dynamic = arguments.blueprint.scheduler == "dynamic"
    if dynamic or arguments.form.varlen or "batch_order" in arguments.tensors:
        cute.arch.griddepcontrol_wait()
    source, mapping = (AtomicIds if dynamic else StaticIds)(arguments), mapping_for(arguments)
    work_id = Cell(Int32(cute.arch.block_idx()[0]) // arguments.blueprint.cluster_size)
    cursor, batch = mailbox.cursor(producer=True), Cell(Int32(0))
    for _ in repeat_while(lambda: batch.value >= 0):
        work = mapping.locate(work_id.value)
        mailbox.post(cursor, work)
        batch.value = work.batch
        with when(work.batch >= 0):
            mailbox.wait_for_room(cursor)  # first, so that no tile is claimed too early
            work_id.value = source.after(work_id.value)
    source.finish()
    mailbox.drain(cursor)
