"""The rings that connect the warp roles: operand stages, the scheduler's mailbox, and turns."""

from collections.abc import Iterator
from typing import Any

from cutlass import Int32, Int64, cute, pipeline

from qgemm.backends.common import ptx
from qgemm.backends.common.flow import Cell, loop, repeat_while, select, when
from qgemm.backends.common.shared import SharedMemory, cluster_coordinates, shared_pointer, uniform
from qgemm.backends.common.work import Work
from qgemm.planner.blueprint import BARRIER_BYTES, WARP, Arrivals, Blueprint, Ring, work_fields
from qgemm.values import ceil_div


def _groups(arrivals: Arrivals) -> dict[str, Any]:
    full, empty = (pipeline.CooperativeGroup(pipeline.Agent.Thread, count) for count in arrivals)
    return {"producer_group": full, "consumer_group": empty}


class Cursor:
    """One role's position in a ring. A producer starts a lap ahead, since every slot is free."""

    def __init__(self, slots: int, producer: bool) -> None:
        self.slots, self.index, self.phase = slots, Cell(Int32(0)), Cell(Int32(int(producer)))

    @property
    def state(self) -> Any:
        return pipeline.PipelineState(self.slots, Int32(0), self.index.value, self.phase.value)

    def advance(self) -> None:
        wraps = self.index.value == self.slots - 1
        self.index.value = select(wraps, 0, self.index.value + 1)
        self.phase.value ^= select(wraps, 1, 0)

    def ahead(self, count: int) -> "Cursor":
        other = Cursor(self.slots, producer=False)
        other.index.value, other.phase.value = self.index.value, self.phase.value
        other.skip(count)
        return other

    def skip(self, count: Any) -> None:
        position = self.index.value + count
        self.index.value = position % self.slots
        self.phase.value ^= (position // self.slots) & 1


class Barriers:
    """A ring's barriers by address, for roles that signal them in ways of their own."""

    _kind: Any = pipeline.PipelineAsync

    def __init__(self, ring: Ring, memory: SharedMemory, **options: Any) -> None:
        self.count, self._address = ring.slots, memory.address(f"{ring.name} barriers")
        self._pipeline = self._kind.create(
            num_stages=ring.slots,
            barrier_storage=memory.barriers(f"{ring.name} barriers"),
            defer_sync=True,
            **_groups(ring.arrivals),
            **options,
        )

    def cursor(self, producer: bool) -> Cursor:
        return Cursor(self.count, producer)

    def full_address(self, index: Any) -> Any:
        return self._address + index * BARRIER_BYTES

    def empty_address(self, index: Any) -> Any:
        return self.full_address(index + self.count)

    def full_barrier(self, cursor: Cursor) -> Any:
        return self._pipeline.producer_get_barrier(cursor.state)

    def wait_until_free(self, cursor: Cursor) -> None:
        self._pipeline.sync_object_empty.wait(cursor.index.value, cursor.phase.value)

    def wait_until_full(self, cursor: Cursor) -> None:
        self._pipeline.consumer_wait(cursor.state)

    def drain(self, cursor: Cursor) -> None:
        """A CTA must outlive the releases that its cluster still sends to it."""
        self._pipeline.producer_tail(cursor.state)


class Stages(Barriers):
    """The ring of A and B tiles. A stage is free once every CTA that shares it has released it."""

    _kind = pipeline.PipelineTmaAsync

    def __init__(self, blueprint: Blueprint, memory: SharedMemory) -> None:
        by_tma = sum(feed.loaded_bytes for feed in blueprint.feeds if feed.by == "tma")
        by_tma += sum(feed.stage_bytes for feed in blueprint.microscale_feeds if feed.by == "tma")
        layout = cute.make_layout((1, *blueprint.cluster, 1))
        # Shuffled, or the assembler would read the slow special register for every release.
        lane = cute.arch.shuffle_sync(cute.arch.lane_idx(), cute.arch.lane_idx())
        super().__init__(
            blueprint.ring["stage"], memory, tx_count=by_tma, cta_layout_vmnk=layout, tidx=lane
        )
        copied = (feed.by == "copy" for feed in blueprint.microscale_feeds)
        self._every_lane_arrives = bool(blueprint.scale_feeds) or any(copied)

    def acquire_for_tma(self, cursor: Cursor) -> None:
        self._pipeline.producer_acquire(cursor.state)

    def release(self, index: Any) -> None:
        if self._every_lane_arrives:
            cute.arch.mbarrier_arrive(shared_pointer(Int64, self.empty_address(index), 8))
        self._pipeline.consumer_release(
            pipeline.PipelineState(self.count, Int32(0), index, Int32(0))
        )

    def pass_over(self, cursor: Cursor, count: Any) -> None:
        """Releases stages without reading them."""
        for _ in loop(0, count):
            self.wait_until_full(cursor)
            cute.arch.sync_warp()
            self.release(cursor.index.value)
            cursor.advance()


class Mailbox(Barriers):
    """Carries work from the cluster's one scheduler warp to every other warp of the cluster."""

    def __init__(self, blueprint: Blueprint, memory: SharedMemory) -> None:
        scheduler_rank = Int32(0) if blueprint.cluster_size > 1 else None
        super().__init__(blueprint.ring["mailbox"], memory, consumer_mask=scheduler_rank)
        self.blueprint, self._messages = blueprint, memory.address("mailbox")
        self._fields = work_fields(blueprint.form, blueprint.splits)

    def _slot(self, cursor: Cursor) -> list[Any]:
        vectors = ceil_div(len(self._fields), 4)
        return [self._messages + 16 * (cursor.index.value * vectors + i) for i in range(vectors)]

    def post(self, cursor: Cursor, work: Work) -> None:
        words = (*(Int32(getattr(work, name)) for name in self._fields), *[Int32(0)] * 3)
        parts = [(at, words[4 * i : 4 * i + 4]) for i, at in enumerate(self._slot(cursor))]
        barrier, rank = self.full_barrier(cursor), cute.arch.lane_idx()
        cute.arch.sync_warp()
        with when(rank < self.blueprint.cluster_size):
            if self.blueprint.cluster_size == 1:
                for address, part in parts:
                    ptx.store_shared(address, 16, part)
                cute.arch.mbarrier_arrive(barrier)
            else:
                cute.arch.mbarrier_arrive_and_expect_tx(barrier, 16 * len(parts), rank)
                for address, part in parts:
                    pointer = shared_pointer(Int32, address, 16)
                    cute.arch.store_async_dsmem(pointer, part, barrier, rank)
        cursor.advance()

    def tiles(self) -> Iterator[Work]:
        """Loops over this CTA's tiles."""
        cursor, batch = self.cursor(producer=False), Cell(Int32(0))
        for _ in repeat_while(lambda: batch.value >= 0):
            work = self._receive(cursor)
            batch.value = work.batch
            with when(work.batch >= 0):
                yield work

    def _receive(self, cursor: Cursor) -> Work:
        self._pipeline.consumer_wait(cursor.state)
        # One lane both reads the slot and frees it, which racecheck can follow.
        reads = cute.arch.lane_idx() == 0
        words = [word for at in self._slot(cursor) for word in ptx.load_shared(at, 16, reads)]
        pairs = zip(self._fields, words, strict=False)
        work = Work(**{name: uniform(word) for name, word in pairs})
        if self.blueprint.cluster_size > 1:  # the next message comes through the async proxy
            cute.arch.fence_proxy("async.shared", space="cta")
        with when(reads):
            self._pipeline.consumer_release(cursor.state)
        cursor.advance()
        (down, across), tile = cluster_coordinates(self.blueprint), self.blueprint.tile
        return work._replace(row=work.row + down * tile[0], column=work.column + across * tile[1])


class Turns:
    """Hands the tensor cores from one ping-pong team to the other. One team needs none."""

    def __init__(self, blueprint: Blueprint, team: Any) -> None:
        self._team, self._alone = team, blueprint.teams == 1
        self._threads = blueprint.role["consumer"].warps * WARP
        if not self._alone:
            with when(team == 1):
                self.hand_over()

    def wait(self) -> None:
        if not self._alone:
            cute.arch.barrier(barrier_id=1 + self._team, number_of_threads=self._threads)

    def hand_over(self) -> None:
        if not self._alone:
            cute.arch.barrier_arrive(barrier_id=2 - self._team, number_of_threads=self._threads)
