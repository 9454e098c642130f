"""Work ids by GPC: see `planner.config.placement`.

A CTA claims a *place*, which is one bit of the counters. It does so before the previous kernel
ends, so a launch releases its dependents only once the bits are clear again.
"""

from typing import Any

from cutlass import Int32, Uint32, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, repeat_while, select, when
from qgemm.backends.common.scheduler.counters import update_counter
from qgemm.planner.config.placement import GPC_SMS, PLACED_SMS
from qgemm.planner.config.signature import CLAIM_COUNTERS
from qgemm.values import ceil_div

_COUNT, _FIRST_WORD = CLAIM_COUNTERS[:2]  # of the CTAs that have claimed; of the bits
_WORDS = ceil_div(PLACED_SMS, 32)


def own_place(sm: Any) -> Any:
    """Places count through the GPCs, 16 to each. A wrong guess at an SM's GPC only costs time.

    TPCs are numbered four times round eight GPCs, four times round the last seven, and then once
    round the last two. Four are left, whose GPCs are not known. Here they fill up the first.
    """
    tpc, later = sm >> 1, (sm >> 1) - 32
    gpc = select(tpc < 32, tpc & 7, select(tpc < 60, 1 + later % 7, select(tpc < 62, 8, 0)))
    turn = select(tpc < 32, tpc >> 3, select(tpc < 60, 4 + later // 7, tpc - 60))
    return (gpc * GPC_SMS + 2 * select(tpc < 62, turn, turn + 2) + (sm & 1)) % PLACED_SMS


def claim_work_id(context: Context) -> Any:
    """If a CTA has had this SM before, any free place will do. There is one for each CTA."""
    (sm,) = ptx.assemble("mov.u32 $0, %smid;", [Int32])
    place, is_taken = Cell(own_place(sm)), Cell(Int32(1))
    for _ in repeat_while(lambda: is_taken.value != 0):
        word, bit = place.value >> 5, Int32(1) << (place.value & 31)
        before = update_counter(context, "relaxed.gpu.global.or.b32", _FIRST_WORD + word, bit)
        is_taken.value = before & bit
        free = (before ^ -1) & select(word == _WORDS - 1, (1 << PLACED_SMS % 32) - 1, -1)
        highest = Int32(cute.arch.bfind(Uint32(free)))
        other = select(free != 0, 32 * word + highest, (word + 1) % _WORDS * 32)
        place.value = select(is_taken.value != 0, other, place.value)
    sizes, number = context.arguments.sizes, place.value
    work_id = number % sizes.tile_limit * sizes.pitch + number // sizes.tile_limit
    return select(number < sizes.shares, work_id, number)


def end_claims(context: Context) -> None:
    """A CTA without work stays until the previous kernel ends, or the next would get its SM."""
    with when(update_counter(context, "acq_rel.gpu.global.add.s32", _COUNT, 1) == PLACED_SMS - 1):
        for counter in CLAIM_COUNTERS:
            update_counter(context, "relaxed.gpu.global.exch.b32", counter, 0)
        cute.arch.fence_acq_rel_gpu()
    cute.arch.sync_warp()
    cute.arch.griddepcontrol_launch_dependents()
    context.wait_for_previous_kernel()
