"""Warp MMA on a narrow B, for so few rows of A that WGMMA's own pace would be the bound."""

from functools import cache
from typing import Any

from cutlass import cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context
from qgemm.backends.common.convert.staged_lines import Groups
from qgemm.backends.common.dsl import ptx, warp_mma
from qgemm.backends.common.smem import block_offset, swizzled
from qgemm.planner.config.kernel import LINE_BYTES


def multiply_stage(context: Context, sums: Accumulator, stage: Any, groups: Groups) -> None:
    load, lane = context.config.loads[0], cute.arch.lane_idx()
    elements = [operand.staged for operand in context.desc.arithmetic.operands]
    own = swizzled((lane & 7) * LINE_BYTES + (lane >> 3 << 4), load.box)

    @cache
    def two_blocks(first_block: int, first_row: int) -> ptx.Words:
        """Of eight rows of A."""
        layer, within = divmod(block_offset(load, first_block), LINE_BYTES)
        first = context.stage_address(load, stage) + (layer + first_row) * LINE_BYTES
        return ptx.load_matrices(first + (own ^ within), False)

    rows = range(0, sums.columns, 8)
    for strip, first, fragments in groups:
        of_a = {row: [*two_blocks(first, row), *two_blocks(first + 2, row)] for row in rows}
        for block, weights in enumerate(fragments):
            for row, words in of_a.items():
                operands = sums.get(strip, row, 8), weights, words[2 * block : 2 * block + 2]
                sums.put(strip, row, warp_mma.multiply(elements, *operands))
