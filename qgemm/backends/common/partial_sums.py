"""Where the parts of a split tile meet. The last to arrive adds them all, in a fixed order."""

from functools import partial
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from qgemm.backends.common import ptx
from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context, Crew
from qgemm.backends.common.flow import Cell, loop, select, when
from qgemm.backends.common.work import Work
from qgemm.planner.blueprint import WARP
from qgemm.planner.signature import COUNTERS, SCHEDULER_COUNTERS, WORKSPACE
from qgemm.planner.split import SUM_BYTES, counters_per_slot, slot_bytes

_VECTOR = 4  # sums that a thread moves at a time
_BESIDE_SUMS = 40  # registers that it cannot load into


class _Meeting:
    """One crew's share of a tile. Its registers go to the workspace as they lie."""

    def __init__(self, context: Context, crew: Crew, work: Work, sums: Accumulator) -> None:
        blueprint, pointers = context.blueprint, context.arguments.pointers
        self._crew, self._work, self._sums = crew, work, sums
        self._registers = blueprint.role["consumer"].registers
        self._count, self._slot_bytes = sums.strips * sums.columns // 2, slot_bytes(blueprint)
        rank = cute.arch.block_idx_in_cluster() if blueprint.cluster_size > 1 else 0
        seat = work.slot * counters_per_slot(blueprint) + rank * blueprint.crews + crew.place
        thread = crew.warp * WARP + ptx.lane_index()
        self._speaks = thread == 0
        self._counter = pointers[COUNTERS] + Int64(SCHEDULER_COUNTERS + seat) * 4
        self._first = pointers[WORKSPACE] + Int64(thread * _VECTOR * SUM_BYTES)
        self._first += Int64(seat) * (self._slot_bytes // counters_per_slot(blueprint))

    def _address(self, part: Any, first: int) -> Any:
        within = first * self._crew.warps * WARP * SUM_BYTES
        return self._first + Int64(part) * self._slot_bytes + within

    def _is_last(self, instruction: str) -> Any:
        """One thread reads the count of finished parts, and tells the crew."""
        text = f"mov.b32 $0, -1; @$2 {instruction};"
        (finished,) = ptx.assemble(text, [Int32], self._counter, self._speaks)
        return self._crew.any(finished == self._work.parts - 1)

    def others_have_finished(self) -> Any:
        return self._is_last("ld.acquire.gpu.global.b32 $0, [$1]")

    def hand_in(self) -> Any:
        """Stores the sums, and says whether they were the last."""
        for first in range(0, self._count, _VECTOR):
            words = [self._sums.registers[first + i].bitcast(Int32) for i in range(_VECTOR)]
            ptx.store_global(self._address(self._work.part, first), _VECTOR * SUM_BYTES, words)
        self._crew.meet()
        return self._is_last("atom.acq_rel.gpu.global.add.s32 $0, [$1], 1")

    def add_up(self) -> None:
        """From the first part on, whichever this one is. Minus zero changes no sum."""
        work, registers, dtype = self._work, self._sums.registers, self._sums.dtype
        ptx.store_global(self._counter, 4, [Int32(0)], self._speaks)
        nothing = -(2**31) if dtype is Float32 else 0
        with when(work.part != 0):
            self._sums.filled(Int32(Int32(nothing).ir_value()).bitcast(dtype))
        in_flight = max(self._registers - _BESIDE_SUMS - self._count, 32) // 32 * 32
        together = min(max(in_flight // self._count, 1), 4)
        for part in loop(select(work.part == 0, 1, 0), work.parts, together):
            for ahead in range(together):
                exists = part + ahead < work.parts if ahead else True
                load = partial(ptx.load_global, nbytes=16, valid=exists, otherwise=nothing)
                for first in range(0, self._count, _VECTOR):
                    if first and first % in_flight == 0:
                        cute.arch.sync_warp()  # or the assembler would start every load, and spill
                    for i, word in enumerate(load(self._address(part + ahead, first)), first):
                        registers[i] = registers[i] + word.bitcast(dtype)


def gather_parts(context: Context, crew: Crew, work: Work, sums: Accumulator) -> Any:
    """Whether this crew now holds the whole of its tile's sums. Nobody waits for another CTA."""
    whole = Cell(Boolean(work.parts == 1))
    with when(work.parts > 1):
        meeting = _Meeting(context, crew, work, sums)
        # In stream-K the first part is computed last, and then need not be stored.
        with when((work.part == 0) & (work.parts == 2)):
            whole.value = meeting.others_have_finished()
        with when(whole.value ^ True):
            whole.value = meeting.hand_in()
        with when(whole.value):
            meeting.add_up()
    return whole.value
