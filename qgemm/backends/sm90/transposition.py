"""Turns the sums of a swapped tile into strips, so that every epilogue runs on them unchanged."""

from typing import Any

from cutlass import Int32

from qgemm.backends.common import ptx
from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context, Crew
from qgemm.backends.common.flow import smaller
from qgemm.backends.sm90.space import TRANSPOSE_PADDING, WGMMA_ROWS
from qgemm.planner.blueprint import STRIP_ROWS


def transposed(context: Context, crew: Crew, sums: Accumulator, first_column: Any) -> Accumulator:
    """Each round trades eight rows for every warp through shared memory.

    A thread then gives up as many registers as it gains.
    """
    blueprint, lane = context.blueprint, ptx.lane_index()
    strips = Accumulator(blueprint.strips, blueprint.tile[1], sums.dtype)
    takers = min(blueprint.tile[0] // STRIP_ROWS, crew.warps)
    pitch = (strips.columns + TRANSPOSE_PADDING) * 4
    buffer = context.memory.address("transposition")
    column = first_column + (crew.warp & 3) * STRIP_ROWS + (lane >> 2)
    giving = buffer + 2 * (lane & 3) * pitch + column * 4
    taking = buffer + (smaller(crew.warp, takers - 1) * 8 + (lane >> 2)) * pitch + (lane & 3) * 8
    for strip in range(strips.strips):
        for half in (0, 1):
            crew.meet()  # the last round's reads are done
            for taker in range(takers):
                first_row = (strip * crew.warps + taker) * STRIP_ROWS + 8 * half
                for part in range(sums.strips):
                    for i, value in enumerate(sums.get(part, first_row, 8)):
                        offset = (8 * taker + i % 2) * pitch + (part * WGMMA_ROWS + i // 2 * 8) * 4
                        ptx.store_shared(giving + offset, 4, [value.bitcast(Int32)])
            crew.meet()
            for group in range(strips.columns // 8):
                for i, word in enumerate(ptx.load_shared(taking + 32 * group, 8)):
                    strips.registers[4 * group + 2 * half + i, strip, 0] = word.bitcast(sums.dtype)
    return strips
