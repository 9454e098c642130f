"""WGMMA on an fp32 operand that is contiguous along M or N, which it cannot read from shared
memory. TMA stages it as it lies, and each thread loads its own fragments, a word at a time."""

from typing import Any

from cutlass import Float32, cute
from cutlass.cute.nvgpu import warpgroup

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import select
from qgemm.backends.common.smem import block_offset, swizzled
from qgemm.backends.sm90.wgmma import MmaTile, declare_descriptor, descriptor, settled, sides
from qgemm.planner.arch.sm90 import WGMMA_ROWS
from qgemm.planner.config.kernel import K_BLOCKS, LINE_BYTES, STRIP_ROWS, OperandLoad


def word_offsets(load: OperandLoad, first_row: Any, lane: Any) -> list[Any]:
    """Lane 4g + q has rows g and g + 8 of a strip, at k = q and then at q + 4.

    Odd lanes load the deeper pair first, or two lanes would meet in each bank.
    """
    box, row = load.box, first_row + (lane >> 2)
    start = (row & -box.length) * LINE_BYTES + (row & (box.length - 1)) * 4
    depths = [(lane & 3) + 4 * (lane & 1 ^ deeper) for deeper in (0, 1)]
    return [swizzled(start + k * box.pitch + 4 * lower, box) for k in depths for lower in (0, 8)]


class TransposingWgmma:
    def __init__(self, context: Context, mma_tile: MmaTile) -> None:
        self._context, (self._rows, self._columns) = context, sides(context)
        lane, first = cute.arch.lane_idx(), mma_tile.first_row + (context.warp & 3) * STRIP_ROWS
        self._offsets, self._is_odd = word_offsets(self._rows, first, lane), lane & 1 == 1
        self._steps = [(b, strip) for b in range(K_BLOCKS) for strip in range(mma_tile.strips)]

    def _fragments(self, stage: Any) -> list[Any]:
        """Four words for each of a stage's instructions."""
        firsts = [self._context.stage_address(self._rows, stage) + x for x in self._offsets]
        steps = (
            block_offset(self._rows, block) + strip * WGMMA_ROWS * LINE_BYTES
            for block, strip in self._steps
        )
        words = [ptx.load_shared(first + step, 4)[0] for step in steps for first in firsts]
        return settled([select(self._is_odd, words[i ^ 2], word) for i, word in enumerate(words)])

    def accumulate(self, sums: Accumulator, stage: Any) -> None:
        """A whole stage, to its end: the next one's fragments take the same registers."""
        load, count, fragments = self._columns, sums.columns // 2, self._fragments(stage)
        columns = descriptor(load, self._context.stage_address(load, stage))
        text = (
            f"{{ {declare_descriptor('columns', load, count + 4)} "
            f"wgmma.mma_async.sync.aligned.m64n{sums.columns}k8.f32.tf32.tf32 "
            f"{ptx.registers(0, count)}, {ptx.registers(count, 4)}, columns, 1, 1, 1; }}"
        )
        warpgroup.fence()
        for i, (block, strip) in enumerate(self._steps):
            operands = *fragments[4 * i : 4 * i + 4], columns + (block_offset(load, block) >> 4)
            results = ptx.assemble(text, [Float32] * count, *operands, updating=sums.get(strip))
            sums.put(strip, 0, results)
        warpgroup.commit_group()
        warpgroup.wait_group(0)
