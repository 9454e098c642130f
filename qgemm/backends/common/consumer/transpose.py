"""Turns the sums of a swapped tile into strips, so that every epilogue runs on them unchanged."""

from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.dsl import ptx
from qgemm.planner.config.kernel import STRIP_ROWS, WARPGROUP_ROWS
from qgemm.planner.config.split_k import SUM_BYTES

_RUN_BYTES = 8 * SUM_BYTES


def transposed(
    context: Context, group: MmaGroup, sums: Accumulator, first_column: Any
) -> Accumulator:
    """Each round trades eight rows for every warp through the epilogue's output buffers.

    A thread then gives up as many registers as it gains. This warp's sums are of 16 columns from
    `first_column` on, and any further ones lie a warpgroup's rows apart.
    """
    config, lane = context.config, ptx.lane_index()
    if config.column_shares > 1:
        return _shares(context, group, sums, first_column)
    strips, takers = Accumulator(config.strips, config.tile[1], sums.dtype), config.epilogue_warps
    pitch, each = strips.columns * SUM_BYTES, config.output_bytes
    buffer = context.output_slots(group.number)
    column = first_column + (lane >> 2)
    giving = buffer + _offset(2 * (lane & 3), column, pitch)
    taking = buffer + group.warp * each + _offset(lane >> 2, 2 * (lane & 3), pitch)
    cute.arch.cp_async_bulk_wait_group(0, read=True)  # the last tile's stores have left the buffers
    for strip in range(strips.strips):
        for half in (0, 1):
            first = strip * group.warps * STRIP_ROWS + 8 * half
            rows = range(first, config.tile[0], STRIP_ROWS)[:takers]
            if rows:
                group.sync()  # the last round's reads are done
                for taker, row in enumerate(rows):
                    _give(sums, row, giving, taker * each, pitch)
                group.sync()
            takes = len(rows) == group.warps or group.warp < len(rows)
            for eighth in range(strips.columns // 8):
                address = (taking ^ eighth % 4 * _RUN_BYTES) + eighth // 4 * 4 * _RUN_BYTES
                words = ptx.load_shared(address, 8, takes) if rows else [Int32(0)] * 2
                for i, word in enumerate(words, 4 * eighth + 2 * half):
                    strips.registers[i, strip, 0] = Int32(word.ir_value()).bitcast(sums.dtype)
    return strips


def _shares(context: Context, group: MmaGroup, sums: Accumulator, first_column: Any) -> Accumulator:
    """The same for a single strip, of which each warp takes its stretch of every segment."""
    config, lane, columns = context.config, ptx.lane_index(), context.desc.program.accumulator
    share, pitch = Accumulator(1, config.epilogue_width, sums.dtype), config.tile[1] * SUM_BYTES
    buffer = context.output_slots(group.number)
    giving = buffer + _offset(2 * (lane & 3), first_column + (lane >> 2), pitch)
    run, takes = columns.per_segment(share.columns), group.warp < config.column_shares
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    group.sync()  # the last tile's stores have left the buffers
    share.filled()
    for half, row in enumerate(range(0, config.tile[0], 8)):
        _give(sums, row, giving, 0, pitch)
        group.sync()
        for own in range(0, share.columns, 8):
            column = own // run * columns.per_segment(config.tile[1]) + own % run
            column += group.warp * run + 2 * (lane & 3)
            words = ptx.load_shared(buffer + _offset(lane >> 2, column, pitch), 8, takes)
            for i, word in enumerate(words, own // 2 + 2 * half):
                share.registers[i, 0, 0] = Int32(word.ir_value()).bitcast(sums.dtype)
        group.sync()  # before the next round, or an epilogue, overwrites them
    return share


def _offset(row: Any, column: Any, pitch: int) -> Any:
    """Runs of eight sums are swizzled, so that neither side has bank conflicts."""
    return row * pitch + (column * SUM_BYTES ^ (row & 3 ^ row >> 2) * _RUN_BYTES)


def _give(sums: Accumulator, first_row: int, address: Any, beyond: int, pitch: int) -> None:
    for part in range(sums.strips):
        for i, value in enumerate(sums.get(part, first_row, 8)):
            run, row = divmod(i, 2)
            offset = beyond + row * pitch + part * WARPGROUP_ROWS * SUM_BYTES
            place = (address ^ (run ^ row) * _RUN_BYTES) + offset
            ptx.store_shared(place, SUM_BYTES, [value.bitcast(Int32)])
