"""Copies a warp's fragments and scales from a stage to registers, ahead of their use."""

from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell
from qgemm.backends.common.producer.microscales import scales_of_block, staged_address
from qgemm.backends.common.smem import block_offset, swizzled
from qgemm.backends.sm120 import instructions
from qgemm.backends.sm120.instructions import ScaleOperand
from qgemm.frontend.formats.scales import TILE_ROWS
from qgemm.planner.config.kernel import MicroscaleLoad, OperandLoad
from qgemm.values import ceil_div

LINES = 16  # rows or columns of one fragment


def _gives_rows(context: Context, operand: str) -> bool:
    return operand == context.config.in_mma_order("ab")[0]


class Fragments:
    """Room for `count` of one operand's, each of 16 lines and one block of K, in four words."""

    def __init__(self, context: Context, load: OperandLoad, first_line: Any, count: int) -> None:
        self._context, self._load = context, load
        self._held = [[Cell(Int32(0)) for _ in range(4)] for _ in range(count)]
        # The instruction's rows want their two halves of K last, and its columns first.
        lane, box = cute.arch.lane_idx(), load.box
        halves = (lane >> 3) & 1, lane >> 4
        line_half, k_half = halves if _gives_rows(context, load.name) else halves[::-1]
        line = first_line + 8 * line_half
        if load.k_major:
            self._offset = swizzled((line + (lane & 7)) * box.pitch + 16 * k_half, box)
        else:
            within = (8 * k_half + (lane & 7)) * box.pitch + line % box.length * box.element_bytes
            self._offset = line // box.length * load.depth * box.pitch + swizzled(within, box)

    def __getitem__(self, index: int) -> list[Any]:
        return [cell.value for cell in self._held[index]]

    def refill(self, index: int, stage: Any, line: int, block: int) -> None:
        load, box = self._load, self._load.box
        if load.k_major:
            swizzles = block_offset(load, block) % box.pitch
            beyond = block_offset(load, block) - swizzles + line * box.pitch
        else:
            swizzles = line % box.length * box.element_bytes
            beyond = line // box.length * load.depth * box.pitch + block_offset(load, block)
        address = self._context.stage_address(load, stage) + (self._offset ^ swizzles) + beyond
        if load.padded_bits:  # the instruction wants FP4 in the middle of its byte
            words = instructions.load_unpacking(address, load.padded_bits)
            words = [word << 2 for word in words] if load.padded_bits == 4 else words
        else:
            words = ptx.load_matrices(address, transposed=not load.k_major)
        for cell, word in zip(self._held[index], words, strict=True):
            cell.value = word


class Scales:
    """One register serves four MMAs, since each of four lanes holds different lines' scales.

    Of the instruction's rows, lane q holds row q % 2 of strip q // 2. Of its columns, it holds the
    qth eight of every 32.
    """

    def __init__(self, context: Context, load: MicroscaleLoad, strips: list[Any]) -> None:
        self._context, self._load, lane = context, load, cute.arch.lane_idx()
        if _gives_rows(context, load.name):
            further = ((lane >> 1) & 1) * (strips[-1] - strips[0])
            self._line, count = strips[0] + further + 8 * (lane & 1) + (lane >> 2), 1
        else:
            self._line, count = 8 * (lane & 3) + (lane >> 2), ceil_div(load.extent, 32)
        self._held = [Cell(Int32(0)) for _ in range(count)]

    def refill(self, stage: Any, block: int) -> None:
        tile, byte = scales_of_block(self._load, block)
        if byte:  # the words that are held serve this block too
            return
        for first in range(0, len(self._held), 4):
            line, cells = self._line + first // 4 * TILE_ROWS, self._held[first : first + 4]
            address = staged_address(self._context, self._load, stage, line, tile)
            words = ptx.load_shared(address, 4 if len(cells) == 1 else 16)
            for cell, word in zip(cells, words, strict=False):
                cell.value = word

    def of_block(self, block: int) -> list[ScaleOperand]:
        """One for each strip of rows, or each eight columns."""
        byte = scales_of_block(self._load, block)[1]
        return [
            ScaleOperand(cell.value, byte, thread) for cell in self._held for thread in range(4)
        ]
