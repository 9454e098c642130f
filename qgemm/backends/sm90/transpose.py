"""Turns the sums of a swapped tile into strips, so that every epilogue runs on them unchanged."""

from typing import Any

from cutlass import Int32

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import smaller
from qgemm.planner.arch.sm90 import TRANSPOSE_PADDING, WGMMA_ROWS
from qgemm.planner.config.kernel import STRIP_ROWS


def transposed(
    context: Context, mma_group: MmaGroup, sums: Accumulator, first_column: Any
) -> Accumulator:
    """Each round trades eight rows for every warp through shared memory.

    A thread then gives up as many registers as it gains.
    """
    config, lane = context.config, ptx.lane_index()
    strips = Accumulator(config.strips, config.tile[1], sums.dtype)
    takers = min(config.tile[0] // STRIP_ROWS, mma_group.warps)
    pitch = (strips.columns + TRANSPOSE_PADDING) * 4
    buffer = context.memory.address("transposition")
    column = first_column + (mma_group.warp & 3) * STRIP_ROWS + (lane >> 2)
    giving = buffer + 2 * (lane & 3) * pitch + column * 4
    taking = (
        buffer + (smaller(mma_group.warp, takers - 1) * 8 + (lane >> 2)) * pitch + (lane & 3) * 8
    )
    for strip in range(strips.strips):
        for half in (0, 1):
            mma_group.sync()  # the last round's reads are done
            for taker in range(takers):
                first_row = (strip * mma_group.warps + taker) * STRIP_ROWS + 8 * half
                for part in range(sums.strips):
                    for i, value in enumerate(sums.get(part, first_row, 8)):
                        offset = (8 * taker + i % 2) * pitch + (part * WGMMA_ROWS + i // 2 * 8) * 4
                        ptx.store_shared(giving + offset, 4, [value.bitcast(Int32)])
            mma_group.sync()
            for group in range(strips.columns // 8):
                for i, word in enumerate(ptx.load_shared(taking + 32 * group, 8)):
                    strips.registers[4 * group + 2 * half + i, strip, 0] = word.bitcast(sums.dtype)
    return strips
