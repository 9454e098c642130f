"""Split-K within a cluster: the parts of a tile are added up through distributed shared memory.

Each warp's rows have a *host*, one of the CTAs that share the tile's K. That warp of every other
CTA sends its sums there, and the host's adds them in a fixed order and runs the epilogue. A cluster
has only one tile, so large sums can land in the stages once every CTA has left its mainloop.

A swapped tile whose sums are only rounded is never turned into strips. Every warp then holds some
of each row. Its rows go to the parts in turn, 16 at a time, and each part's are its *portion*.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from cutlass import Int32, cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.consumer.partial_sums import VECTOR, VECTOR_BYTES, portion_vectors
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import either, select, switch, when
from qgemm.backends.common.smem import k_rank, shared_pointer
from qgemm.planner.config.kernel import (
    BARRIER_BYTES,
    CLUSTER_BARRIERS,
    CLUSTER_SUMS,
    STRIP_ROWS,
    WARP,
)

_WARP_BYTES = WARP * VECTOR_BYTES

Vectors = Sequence[Sequence[int]]  # the registers of each


class _Inbox(NamedTuple):
    """Where a host's thread receives some of its registers' sums, from each other part in turn."""

    vectors: Vectors
    address: Any
    barrier: Any


def initialise_cluster_barriers(context: Context) -> None:
    """The first counts the warps that have left the mainloop, and the others count bytes."""
    config, thread = context.config, cute.arch.thread_idx()[0]
    if config.cluster_k > 1:
        with when(thread < config.region[CLUSTER_BARRIERS].nbytes // BARRIER_BYTES):
            count = select(thread == 0, config.tile_warps * config.cluster_k, 1)
            cute.arch.mbarrier_init(context.memory.barriers(CLUSTER_BARRIERS) + thread, count)


class ClusterFixup:
    """One warp's part in it."""

    def __init__(self, context: Context, group: MmaGroup) -> None:
        config, memory = context.config, context.memory
        self._config, self._parts, self._part = config, config.cluster_k, k_rank(config)
        self._in_stages = CLUSTER_SUMS not in config.region
        self._buffer = memory.address("a stages" if self._in_stages else CLUSTER_SUMS)
        self._barriers = memory.barriers(CLUSTER_BARRIERS)
        self._warp = group.place * group.warps + group.warp
        self._host = self._warp % self._parts
        self.is_host = self._part == self._host

    def _rank_of(self, part: Any) -> Any:
        sharers = self._config.cluster_size // self._parts
        return cute.arch.block_idx_in_cluster() + (part - self._part) * sharers

    def leave_stages(self) -> None:
        """Every warp of the tile calls this, and then `wait_for_stages`."""
        if self._in_stages:
            lane = cute.arch.lane_idx()
            cute.arch.sync_warp()
            with when(lane < self._parts):
                cute.arch.mbarrier_arrive(self._barriers, self._rank_of(lane))

    def wait_for_stages(self) -> None:
        if self._in_stages:
            cute.arch.mbarrier_wait(self._barriers, 0)

    def reduce(self, sums: Accumulator) -> None:
        """Afterwards, the host's `sums` are those of the whole K."""
        # A tile of eight rows has nothing in its bottom registers.
        held = [
            i for i in range(cute.size(sums.registers)) if self._config.tile[0] > 8 or i % 4 < 2
        ]
        vectors = [held[first : first + VECTOR] for first in range(0, len(held), VECTOR)]
        index = self._warp // self._parts
        inbox = self._inbox(index, vectors, self._barriers + 1 + index)

        def add() -> None:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(inbox.barrier, self._inbox_bytes(vectors))
            self._add(sums, inbox)

        either(self.is_host, add, partial(self._send, sums, inbox, self._host))

    def reduce_portions(self, sums: Accumulator, rows: Any) -> Any:
        """Of a swapped tile with so many rows in the result. Returns the portions that it hosts."""
        inboxes = []
        for firsts in portion_vectors(sums, self._config.portions):
            vectors = [range(first, first + VECTOR) for first in firsts]
            inboxes.append(self._inbox(self._warp, vectors, self._barriers + 1))
        for host, inbox in enumerate(inboxes):
            with when((self._part != host) & (host * STRIP_ROWS < rows)):
                self._send(sums, inbox, host)
        hosts = (self._part < len(inboxes)) & (self._part * STRIP_ROWS < rows)

        def add(host: int) -> None:
            inbox = inboxes[host]
            of_all_warps = self._config.tile_warps * self._inbox_bytes(inbox.vectors)
            with when(self._warp == 0), cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(inbox.barrier, of_all_warps)
            self._add(sums, inbox)

        with when(hosts):
            switch(self._part, range(len(inboxes)), add)
        return select(hosts, Int32(1) << self._part, 0)

    def _inbox_bytes(self, vectors: Vectors) -> int:
        return (self._parts - 1) * len(vectors) * _WARP_BYTES

    def _inbox(self, index: Any, vectors: Vectors, barrier: Any) -> _Inbox:
        start = self._buffer + index * self._inbox_bytes(vectors)
        return _Inbox(vectors, start + ptx.lane_index() * VECTOR_BYTES, barrier)

    def _send(self, sums: Accumulator, inbox: _Inbox, host: Any) -> None:
        behind, part_bytes = self._part - host - 1, len(inbox.vectors) * _WARP_BYTES
        start = inbox.address + (behind + select(behind < 0, self._parts, 0)) * part_bytes
        for number, vector in enumerate(inbox.vectors):
            place = shared_pointer(Int32, start + number * _WARP_BYTES, VECTOR_BYTES)
            words = tuple(sums.registers[i].bitcast(Int32) for i in vector)
            cute.arch.store_async_dsmem(place, words, inbox.barrier, self._rank_of(host))

    def _add(self, sums: Accumulator, inbox: _Inbox) -> None:
        cute.arch.mbarrier_wait(inbox.barrier, 0)
        for number, vector in enumerate([*inbox.vectors] * (self._parts - 1)):
            words = ptx.load_shared(inbox.address + number * _WARP_BYTES, VECTOR_BYTES)
            for i, word in zip(vector, words, strict=True):
                sums.registers[i] = sums.registers[i] + word.bitcast(sums.dtype)
