"""Split-K through global memory: adds up a tile's parts in a fixed order.

Each reduce group of warps has its own rows, its own counter, and one part that *hosts* those rows.
The parts store their sums and increment the counter; the last one adds them up, the host's first.
A host that finds the others finished need not store. It waits for them only if all have begun, and
so are resident. The adding is then spread over all the parts' SMs.
"""

from functools import partial
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, loop, repeat_while, select, when
from qgemm.backends.common.smem import uniform
from qgemm.backends.common.work import WorkTile
from qgemm.planner.config.kernel import WARP
from qgemm.planner.config.signature import COUNTERS, SCHEDULER_COUNTERS, WORKSPACE
from qgemm.planner.config.split_k import MAX_PARTS, SUM_BYTES, counters_per_slot, slot_bytes

_VECTOR = 4  # sums that a thread moves at a time
_BESIDE_SUMS = 40  # registers that it cannot load into
_BEGUN = 1 << 16  # what a part adds to the counter as it begins; it adds 1 once it has stored


def _parts_run_together(context: Context) -> Any:
    """Whether each part has a cluster to itself, so that a host may wait for the others."""
    sizes = context.arguments.sizes
    if context.config.scheduler != "static" or context.desc.varlen == "k":
        return False
    one_wave = (sizes.shares <= sizes.clusters) & (sizes.pitch <= MAX_PARTS)
    return one_wave & (sizes.streams ^ True)


class SplitKFixup:
    """One reduce group's share of a tile. Its registers go to the workspace as they lie."""

    def __init__(self, context: Context, mma_group: MmaGroup, work: WorkTile) -> None:
        config, pointers = context.config, context.arguments.pointers
        self._config, self._mma_group, self._work = config, mma_group, work
        self._warps, self._slot_bytes = config.reduce_group_warps, slot_bytes(config)
        reduce_group = (
            mma_group.place * mma_group.warps + mma_group.warp
            if self._warps == 1
            else mma_group.place
        )
        rank = cute.arch.block_idx_in_cluster() if config.cluster_size > 1 else 0
        index = work.slot * counters_per_slot(config) + rank * config.reduce_groups + reduce_group
        thread = (mma_group.warp if self._warps > 1 else 0) * WARP + ptx.lane_index()
        self._is_leader = thread == 0
        self._counter = pointers[COUNTERS] + Int64(SCHEDULER_COUNTERS + index) * 4
        self._first = pointers[WORKSPACE] + Int64(thread * _VECTOR * SUM_BYTES)
        self._first += Int64(index) * (self._slot_bytes // counters_per_slot(config))

        self.concurrent, self.host = _parts_run_together(context), 0
        if config.reduce_groups > 1:  # in stream-K the first part is computed last, and hosts all
            self.host = select(context.arguments.sizes.streams, 0, reduce_group % work.parts)
        self._all_begun = select(self.concurrent, work.parts * _BEGUN, 0)
        self._all_but_one = self._all_begun + work.parts - 1

    def _address(self, part: Any, first: int) -> Any:
        within = first * self._warps * WARP * SUM_BYTES
        return self._first + Int64(part) * self._slot_bytes + within

    def _count(self, instruction: str) -> Any:
        """The group's leader runs it for its warp, and the other warps get -1.

        A branch on a single lane's value would cost the mainloop its uniform registers.
        """
        text = f"mov.b32 $0, -1; @$2 {instruction};"
        return uniform(ptx.assemble(text, [Int32], self._counter, self._is_leader)[0])

    def _any(self, condition: Any) -> Any:
        cute.arch.sync_warp()
        return condition if self._warps == 1 else self._mma_group.any(condition)

    def begin(self) -> None:
        text = f"@$1 red.relaxed.gpu.global.add.s32 [$0], {_BEGUN};"
        ptx.assemble(text, [], self._counter, self._is_leader)

    def others_finish(self) -> Any:
        look = partial(self._count, "ld.acquire.gpu.global.b32 $0, [$1]")
        count = Cell(look())
        with when(self.concurrent & (count.value >= self._all_begun)):
            for _ in repeat_while(lambda: count.value != self._all_but_one):
                count.value = look()
        return self._any(count.value == self._all_but_one)

    def publish(self, sums: Accumulator) -> Any:
        """Stores the sums, and says whether they were the last."""
        for first in range(0, cute.size(sums.registers), _VECTOR):
            words = [sums.registers[first + i].bitcast(Int32) for i in range(_VECTOR)]
            ptx.store_global(self._address(self._work.part, first), _VECTOR * SUM_BYTES, words)
        (cute.arch.sync_warp if self._warps == 1 else self._mma_group.sync)()
        before = self._count("atom.acq_rel.gpu.global.add.s32 $0, [$1], 1")
        return self._any(before == self._all_but_one)

    def add_up(self, sums: Accumulator) -> None:
        """From the host's part on, whichever this one is. Minus zero changes no sum."""
        work, registers, dtype = self._work, sums.registers, sums.dtype
        count, hosts = cute.size(registers), work.part == self.host
        ptx.store_global(self._counter, 4, [Int32(0)], self._is_leader)
        nothing = -(2**31) if dtype is Float32 else 0
        with when(hosts ^ True):
            sums.filled(Int32(Int32(nothing).ir_value()).bitcast(dtype))
        free = self._config.role["consumer"].registers - _BESIDE_SUMS - count
        in_flight = max(free, 32) // 32 * 32
        together = min(max(in_flight // count, 1), 4)
        for turn in loop(select(hosts, 1, 0), work.parts, together):
            for ahead in range(together):
                exists = turn + ahead < work.parts if ahead else True
                part = self.host + turn + ahead
                part -= select(part < work.parts, 0, work.parts)
                load = partial(ptx.load_global, nbytes=16, valid=exists, otherwise=nothing)
                for first in range(0, count, _VECTOR):
                    if first and first % in_flight == 0:
                        cute.arch.sync_warp()  # or ptxas would start every load, and spill
                    for i, word in enumerate(load(self._address(part, first)), first):
                        registers[i] = registers[i] + word.bitcast(dtype)


def begin_part(context: Context, mma_group: MmaGroup, work: WorkTile) -> None:
    with when((work.parts > 1) & _parts_run_together(context)):
        SplitKFixup(context, mma_group, work).begin()


def reduce_parts(context: Context, mma_group: MmaGroup, work: WorkTile, sums: Accumulator) -> Any:
    """Whether this reduce group now holds the whole of its rows' sums."""
    whole = Cell(Boolean(work.parts == 1))
    with when(work.parts > 1):
        fixup = SplitKFixup(context, mma_group, work)
        with when((work.part == fixup.host) & (fixup.concurrent | (work.parts == 2))):
            whole.value = fixup.others_finish()
        with when(whole.value ^ True):
            whole.value = fixup.publish(sums)
        with when(whole.value):
            fixup.add_up(sums)
    return whole.value
