"""A row that a cluster holds: its CTAs trade their totals through distributed shared memory.

A warp trades with the same warp of the other CTAs, through two buffers in turn. No peer can send
to a buffer again before this warp has read it: the peer first needs this warp's next totals.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, select, when
from qgemm.backends.common.epilogue.reducers import REDUCERS, State
from qgemm.backends.common.epilogue.reductions import WORD_BYTES, empty_state
from qgemm.backends.common.epilogue.subtile import SubTile
from qgemm.backends.common.smem import shared_pointer
from qgemm.planner.config.kept import ROW_BARRIERS, ROW_BUFFERS, ROW_PAIRS, ROW_TOTALS, pair_bytes
from qgemm.planner.config.kernel import BARRIER_BYTES
from qgemm.values import ceil_div

_ROW_LANES = 4


def initialise_row_barriers(context: Context) -> None:
    if region := context.config.region.get(ROW_BARRIERS):
        thread = cute.arch.thread_idx()[0]
        with when(thread < region.nbytes // BARRIER_BYTES):
            cute.arch.mbarrier_init(context.memory.barriers(ROW_BARRIERS) + thread, 1)


class RowExchange:
    """One warp's part in it."""

    def __init__(self, context: Context) -> None:
        self._context, self._turn = context, Cell(Int32(0))
        self._pair_bytes = pair_bytes(context.desc.program)

    def share(self, reduction: str, totals: Sequence[State], sub: SubTile) -> list[State]:
        """From the tile's totals of the top and the bottom row, to this lane's share of all tiles'.

        Lane q of a row's four sends to CTAs q and q + 4, and merges what those have sent.
        """
        context, turn = self._context, self._turn.value
        (down, across), width = context.config.cluster, context.config.tile[1]
        own, lane = sub.work.column // width, sub.lane
        present = ceil_div(sub.arguments.sizes.n, width)  # CTAs past the edge sit the tile out
        buffer = context.epilogue_warp() * ROW_BUFFERS + (turn & 1)
        barrier = context.memory.barriers(ROW_BARRIERS) + buffer
        words = tuple(word.bitcast(Int32) for state in totals for word in state)
        nbytes = len(words) * WORD_BYTES
        peers = [(lane & 3) + first for first in range(0, across, _ROW_LANES)]

        def slot(sender: Any) -> Any:
            pair = (buffer * across + sender) * ROW_PAIRS + (lane >> 2)
            return context.memory.address(ROW_TOTALS) + pair * self._pair_bytes

        cute.arch.sync_warp()  # every lane has read the last totals
        for peer in peers:
            with when(peer < present):
                rank = cute.arch.block_idx_in_cluster() + (peer - own) * down
                place = shared_pointer(Int32, slot(own), nbytes)
                cute.arch.store_async_dsmem(place, words, barrier, rank)
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, present * ROW_PAIRS * nbytes)
        cute.arch.mbarrier_wait(barrier, (turn >> 1) & 1)
        self._turn.value = (turn + 1) & 3

        empty = empty_state(reduction)

        def sent_by(peer: Any) -> list[Any]:
            pairs = zip(ptx.load_shared(slot(peer), nbytes, peer < present), empty * 2, strict=True)
            return [select(peer < present, x.bitcast(type(none)), none) for x, none in pairs]

        received = list(map(sent_by, peers))
        rows = slice(len(empty)), slice(len(empty), None)
        return [REDUCERS[reduction].merge([tuple(x[row]) for x in received]) for row in rows]
