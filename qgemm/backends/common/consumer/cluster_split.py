"""Split-K within a cluster: the parts of a tile are added up through distributed shared memory.

Each warp's rows have a *host*, one of the CTAs that share the tile's K. That warp of every other
CTA sends its sums there, and the host's adds them in a fixed order and runs the epilogue. A cluster
has only one tile, so large sums can land in the stages once every CTA has left its mainloop.
"""

from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import either, select, when
from qgemm.backends.common.smem import k_rank, shared_pointer
from qgemm.planner.config.kernel import BARRIER_BYTES, CLUSTER_BARRIERS, CLUSTER_SUMS, WARP

_VECTOR, _VECTOR_BYTES = 4, 16  # that a thread moves at a time


def initialise_cluster_barriers(context: Context) -> None:
    """The first counts the warps that have left the mainloop. Each hosted warp has one more."""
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
        warp = group.place * group.warps + group.warp
        self._host, self._index = warp % self._parts, warp // self._parts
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
        vectors = [held[first : first + _VECTOR] for first in range(0, len(held), _VECTOR)]
        part_bytes, barrier = len(vectors) * WARP * _VECTOR_BYTES, self._barriers + 1 + self._index
        first = self._buffer + self._index * (self._parts - 1) * part_bytes
        first += ptx.lane_index() * _VECTOR_BYTES

        def send() -> None:
            behind = self._part - self._host - 1
            start = first + (behind + select(behind < 0, self._parts, 0)) * part_bytes
            for number, vector in enumerate(vectors):
                place = shared_pointer(Int32, start + number * WARP * _VECTOR_BYTES, _VECTOR_BYTES)
                words = tuple(sums.registers[i].bitcast(Int32) for i in vector)
                cute.arch.store_async_dsmem(place, words, barrier, self._rank_of(self._host))

        def add() -> None:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(barrier, (self._parts - 1) * part_bytes)
            cute.arch.mbarrier_wait(barrier, 0)
            for number, vector in enumerate(vectors * (self._parts - 1)):
                words = ptx.load_shared(first + number * WARP * _VECTOR_BYTES, _VECTOR_BYTES)
                for i, word in zip(vector, words, strict=True):
                    sums.registers[i] = sums.registers[i] + word.bitcast(sums.dtype)

        either(self.is_host, add, send)
