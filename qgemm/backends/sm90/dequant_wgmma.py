"""WGMMA on a narrow B that TMA staged as it is stored: each thread dequantises its own fragment."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

from cutlass import Int32, cute
from cutlass.cute.nvgpu import warpgroup

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context
from qgemm.backends.common.convert.dequantize import decode_four, permute, signed, times
from qgemm.backends.common.dsl import codec, ptx
from qgemm.backends.common.dsl.flow import either
from qgemm.backends.common.smem import swizzled
from qgemm.backends.common.work import WorkTile
from qgemm.backends.sm90.weight_scales import ScaleAt, SmallScales, StripScales
from qgemm.backends.sm90.wgmma import MmaTile, descriptor, multiply_fragments, settled
from qgemm.frontend.formats.elements import Element
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.arch.sm90 import WGMMA_ROWS
from qgemm.planner.config.kernel import K_BLOCKS, STRIP_ROWS

_BLOCK = 16  # elements along K, of one instruction


def _fp4_factor(target: Element) -> Any:
    """2**(bias - 1), twice in a word."""
    return Int32((2 * target.bias - 1 << target.mantissa_bits) * 0x10001)


def _tiny_fp4_pair(word: Any, quad_lane: Any, target: Element) -> Any:
    """The two e2m1 elements in a word's byte `quad_lane`, over `_fp4_factor`.

    With its sign at the top, and its other bits round the binary point, a code is the 16-bit number
    of a value so many times smaller. One multiplication makes the copies of a byte that this needs.
    """
    if (
        target.exponent_bits == 8
    ):  # the high code's sign comes from a byte that `prmt` fills with it
        byte = permute(word, 0, quad_lane * 0x1001 + 0x8440)
        return (byte * (1 << 6 | 1 << 18) | byte << 12) & signed(0x81C081C0)
    byte = permute(word, 0, quad_lane + 0x4440)
    signs = byte * (1 << 12 | 1 << 24) & signed(0x80008000)
    return byte * (1 << 9 | 1 << 21) & 0x0E000E00 | signs


class DequantWgmma:
    def __init__(self, context: Context, mma_tile: MmaTile, work: WorkTile) -> None:
        self._context, self._lane = context, cute.arch.lane_idx()
        self._operand = context.desc.arithmetic.swapped.b
        self._target = self._operand.staged
        first = mma_tile.first_row + (context.warp & 3) * STRIP_ROWS
        box = context.config.loads[1].box
        self._offset = swizzled((first + (self._lane >> 2)) * box.pitch, box)
        scaled = self._operand.scale_at == "registers"
        self._first_lines = [first + row for row in range(0, mma_tile.rows, WGMMA_ROWS)]
        self._scales = [StripScales(context, work, line) for line in self._first_lines if scaled]
        first_blocks = range(0, context.config.tile[2] // _BLOCK, K_BLOCKS)
        self._groups = list(product(first_blocks, range(mma_tile.strips)))  # of four blocks each

    def _words(self, stage: Any, group: int) -> Sequence[Any]:
        """Of a group's top row, then its bottom one. Four lanes each read the whole of a row."""
        load, (first_block, strip) = self._context.config.loads[1], self._groups[group]
        size, start = _BLOCK * self._operand.bits // 8, self._context.stage_address(load, stage)
        rows = [start + (strip * WGMMA_ROWS + row) * load.box.pitch for row in (0, 8)]
        return [
            word
            for row in rows
            for chunk in range(first_block * size, (first_block + K_BLOCKS) * size, ALIGNMENT)
            for word in ptx.load_shared(row + (self._offset ^ chunk), ALIGNMENT)
        ]

    def _pairs(self, words: Sequence[Any], block: int, half: int) -> list[Any]:
        """Of a block's 16 elements, lane q takes 2q and 2q + 1, and those eight further on."""
        quad_lane, count = self._lane & 3, self._operand.bits // 2
        own = words[(half * K_BLOCKS + block) * count :][:count]
        if self._operand.bits == 4:
            return [_tiny_fp4_pair(word, quad_lane, self._target) for word in own]
        low, high = (permute(own[i], own[i + 1], quad_lane * 0x22 + 0x10) for i in (0, 2))
        values = decode_four(permute(low, high, 0x5410), self._operand.element)
        return codec.pack(values, self._target.name)

    def _fragment(
        self, words: Sequence[Any], block: int, scale_at: ScaleAt | None, tiny: bool
    ) -> list[Any]:
        rows = []
        for half in (0, 1):
            pairs = self._pairs(words, block % K_BLOCKS, half)
            if self._operand.bits == 4 and not tiny:
                pairs = [times(x, _fp4_factor(self._target), self._target) for x in pairs]
            if scale_at:
                pairs = [times(x, scale_at(half, block * _BLOCK), self._target) for x in pairs]
            rows.append(pairs)
        return [pair for both in zip(*rows, strict=True) for pair in both]

    def look_ahead(self) -> None:
        """Before the wait for a stage, or ptxas would start these loads near its end."""
        for scales in self._scales:
            scales.look_ahead()

    def issue(self, sums: Accumulator, stage: Any, overwrite: bool) -> None:
        self._issue(sums, stage, self._words(stage, 0), overwrite, None)

    def accumulate(self, sums: Accumulator, stage: Any) -> None:
        """A whole stage, to its end: the next one's fragments take the same registers."""
        words = self._words(stage, 0)

        def multiply(small: SmallScales | None = None) -> None:
            self._issue(sums, stage, words, False, small)
            warpgroup.wait_group(0)

        b = self._operand
        may_be_small = b.bits == 4 and b.scale.power_of_two and b.staged.exponent_bits == 8
        if not may_be_small or not self._context.config.microscale_loads:
            return multiply()
        small = SmallScales(self._context, stage)
        return either(small.all_are_small(), partial(multiply, small), multiply)

    def _issue(
        self,
        sums: Accumulator,
        stage: Any,
        words: Sequence[Any],
        overwrite: bool,
        small: SmallScales | None,
    ) -> None:
        """While one group is dequantised, the next one loads and the last one is multiplied."""
        load = self._context.config.loads[0]
        columns = descriptor(load, self._context.stage_address(load, stage))
        if small:
            scales = dict(enumerate(map(small.of_strip, self._first_lines)))
        else:
            scales = {strip: each.of_stage(stage) for strip, each in enumerate(self._scales)}
        for group, (first, strip) in enumerate(self._groups, 1):
            following = self._words(stage, group) if group < len(self._groups) else []
            fragments = [
                settled(self._fragment(words, block, scales.get(strip), tiny=bool(small)))
                for block in range(first, first + K_BLOCKS)
            ]
            words = following
            multiply_fragments(self._context, sums, strip, first, fragments, columns, overwrite)
