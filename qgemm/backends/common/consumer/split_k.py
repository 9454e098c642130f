"""Split-K through global memory: adds up a tile's parts in a fixed order.

A tile's rows fall into *portions*, each with its own counter and one part that *hosts* it. The
parts store a portion's sums and increment its counter; the last one adds them up, the host's first.
A host that finds the others finished need not store. It waits for them only if all have begun, and
so are resident. The adding is then spread over all the parts' SMs.

A portion is the rows of one reduce group of warps. A swapped tile has only one such group, whose
warps all hold some of every row. If it is large, a portion is the rows that one warp will finish.
"""

from functools import partial
from typing import Any

from cutlass import Int32, Int64, cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.consumer.partial_sums import VECTOR_BYTES, PartialSums, has_portion
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, either, repeat_while, select, smaller, when
from qgemm.backends.common.smem import uniform
from qgemm.backends.common.work import WorkTile
from qgemm.planner.config.kernel import STRIP_ROWS, WARP
from qgemm.planner.config.signature import COUNTERS, SCHEDULER_COUNTERS, WORKSPACE
from qgemm.planner.config.split_k import slot_bytes

_BEGUN = 1 << 16  # what a part adds to a counter as it begins; it adds 1 once it has stored
ALL_PORTIONS = -1


def _parts_run_together(context: Context) -> Any:
    """Whether a host may wait for the other parts."""
    if context.config.scheduler != "static" or context.desc.varlen == "k":
        return False
    return context.arguments.sizes.parts_run_together != 0


class SplitKFixup:
    """One reduce group's share of a tile. Lane i of its first warp keeps portion i's counter."""

    def __init__(self, context: Context, mma_group: MmaGroup, work: WorkTile) -> None:
        config, pointers = context.config, context.arguments.pointers
        self._context, self._mma_group, self._work = context, mma_group, work
        self._warps, self._portions = config.reduce_group_warps, config.portions
        groups = config.cluster_size * config.reduce_groups
        self._group = mma_group.place
        if self._warps == 1:
            self._group = mma_group.place * mma_group.warps + mma_group.warp
        rank = cute.arch.block_idx_in_cluster() if config.cluster_size > 1 else 0
        index = work.slot * groups + rank * config.reduce_groups + self._group
        self._lane = ptx.lane_index()
        self._thread = (mma_group.warp if self._warps > 1 else 0) * WARP + self._lane
        counter = SCHEDULER_COUNTERS + index * self._portions + self._lane
        self._counter = pointers[COUNTERS] + Int64(counter) * 4
        self._first = pointers[WORKSPACE] + Int64(self._thread * VECTOR_BYTES)
        self._first += Int64(index) * (slot_bytes(config) // groups)
        self._concurrent = _parts_run_together(context)

    def _host(self, portion: Any) -> Any:
        """In stream-K the first part is computed last, and hosts all."""
        if self._context.config.reduce_groups * self._portions == 1:
            return 0
        in_turn = (self._group * self._portions + portion) % self._work.parts
        return select(self._context.arguments.sizes.streams, 0, in_turn)

    def _with_rows(self) -> Any:
        """The portions that lie within the trimmed tile, and within the result."""
        if self._portions == 1:
            return Int32(1)
        arguments = self._context.arguments
        rows = smaller(self._work.rows(arguments) - self._work.row, arguments.tile_rows)
        return _ballot((self._lane < self._portions) & (self._lane * STRIP_ROWS < rows))

    def _keeps(self, portions: Any) -> Any:
        """Whether this thread keeps the counter of one of them."""
        return (self._thread < self._portions) & has_portion(portions, self._lane)

    def begin(self) -> None:
        text = f"@$1 red.relaxed.gpu.global.add.s32 [$0], {_BEGUN};"
        ptx.assemble(text, [], self._counter, self._keeps(self._with_rows()))

    def settle(self, sums: Accumulator) -> Any:
        """Returns the portions that this part is to add up. It has stored all others."""
        work, portions = self._work, self._with_rows()
        may_keep = self._concurrent | (work.parts == 2)
        hosted = portions & _ballot(may_keep & (work.part == self._host(self._lane)))
        to_store, to_await, last = Cell(portions ^ hosted), Cell(hosted), Cell(Int32(0))
        for _ in repeat_while(lambda: to_store.value | to_await.value != 0):
            self._store(sums, to_store.value)
            last.value |= self._count(to_store.value, to_await.value)
            to_store.value, to_await.value = to_await.value & (last.value ^ -1), 0
        return last.value

    def _store(self, sums: Accumulator, portions: Any) -> None:
        PartialSums(self._context, self._work, sums, self._first).store(portions)
        if self._portions > 1:  # `_tell_group` needs an output buffer
            cute.arch.cp_async_bulk_wait_group(0, read=True)
        (cute.arch.sync_warp if self._warps == 1 else self._mma_group.sync)()

    def _count(self, stored: Any, awaited: Any) -> Any:
        """Returns those of both sets that every other part has stored."""
        all_begun = select(self._concurrent, self._work.parts * _BEGUN, 0)
        all_but_one, step = all_begun + self._work.parts - 1, (stored >> self._lane) & 1
        count, keeps = Cell(Int32(-1)), self._keeps(stored | awaited)

        def read(instruction: str, wanted: Any) -> None:
            operands = self._counter, step, wanted
            text = f"@$3 {instruction};"
            (count.value,) = ptx.assemble(text, [Int32], *operands, updating=[count.value])

        look = partial(read, "ld.acquire.gpu.global.b32 $0, [$1]")
        add = partial(read, "atom.acq_rel.gpu.global.add.s32 $0, [$1], $2", keeps)
        either(stored != 0, add, partial(look, keeps))
        waits = self._concurrent & (step == 0) & (count.value >= all_begun)
        for _ in repeat_while(lambda: _ballot(waits & (count.value != all_but_one)) != 0):
            look(waits)
        return self._tell_group(_ballot(count.value == all_but_one))

    def _tell_group(self, portions: Any) -> Any:
        """From its first warp. The barrier also orders the others' loads after that warp's."""
        context, group = self._context, self._mma_group
        cute.arch.sync_warp()
        if self._portions == 1:
            return portions if self._warps == 1 else select(group.any(portions != 0), 1, 0)
        word = context.output_slots(group.number)
        with when(self._thread == 0):
            ptx.store_shared(word, 4, [portions])
        group.sync()
        return uniform(ptx.load_shared(word, 4)[0])

    def add_up(self, sums: Accumulator, portions: Any) -> None:
        ptx.store_global(self._counter, 4, [Int32(0)], self._keeps(portions))
        PartialSums(self._context, self._work, sums, self._first).add(portions, self._host)


def _ballot(condition: Any) -> Any:
    """A branch on a single lane's value would cost the mainloop its uniform registers."""
    return Int32(cute.arch.vote_ballot_sync(condition))


def begin_part(context: Context, mma_group: MmaGroup, work: WorkTile) -> None:
    with when((work.parts > 1) & _parts_run_together(context)):
        SplitKFixup(context, mma_group, work).begin()


def reduce_parts(context: Context, mma_group: MmaGroup, work: WorkTile, sums: Accumulator) -> Any:
    """Returns the portions of which this reduce group now holds the whole sums."""
    whole = Cell(Int32(ALL_PORTIONS))
    with when(work.parts > 1):
        fixup = SplitKFixup(context, mma_group, work)
        whole.value = fixup.settle(sums)
        with when(whole.value != 0):
            fixup.add_up(sums, whole.value)
    return whole.value
