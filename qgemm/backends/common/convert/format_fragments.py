"""An MMA's fragments from a narrow B, staged as it is stored: each thread dequantises its own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cutlass import cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.convert.dequantize import (
    decode_four,
    fp4_factor,
    permute,
    signed,
    times,
    tiny_ordered_pair,
)
from qgemm.backends.common.convert.staged_lines import Groups, StagedLines, TakeGroups
from qgemm.backends.common.convert.weight_scales import ScaleAt, SmallScales, StripScales
from qgemm.backends.common.dsl import codec
from qgemm.backends.common.dsl.flow import either
from qgemm.backends.common.work import WorkTile
from qgemm.frontend.formats.elements import Element
from qgemm.planner.config.kernel import BLOCK_DEPTH, K_BLOCKS


def _tiny_fp4_pair(word: Any, quad_lane: Any, target: Element) -> Any:
    """The two e2m1 elements in a word's byte `quad_lane`, over `fp4_factor`.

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


class FormatFragments:
    def __init__(self, context: Context, work: WorkTile, first_lines: Sequence[Any]) -> None:
        self._context, self._lane, self._first_lines = context, cute.arch.lane_idx(), first_lines
        self._operand = context.desc.arithmetic.swapped.b
        self._lines = StagedLines(context, first_lines)
        self._target = self._operand.staged
        scaled = self._operand.scale_at == "registers"
        self._scales = [StripScales(context, work, line) for line in first_lines if scaled]

    def _pairs(self, words: Sequence[Any], block: int, half: int) -> list[Any]:
        """Of a block's 16 elements, lane q takes 2q and 2q + 1, and those eight further on."""
        if self._operand.element.run > 1:
            word, first = words[2 * half + block // 2], block % 2 * 2
            return [tiny_ordered_pair(word, first + i, self._target) for i in (0, 1)]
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
                pairs = [times(x, fp4_factor(self._target), self._target) for x in pairs]
            if scale_at:
                pairs = [times(x, scale_at(half, block * BLOCK_DEPTH), self._target) for x in pairs]
            rows.append(pairs)
        return [pair for both in zip(*rows, strict=True) for pair in both]

    def look_ahead(self) -> None:
        """Before the wait for a stage, or ptxas would start these loads near its end."""
        for scales in self._scales:
            scales.look_ahead()

    def groups(self, stage: Any) -> Groups:
        return self._decode(stage, self._lines.words(stage, 0), None)

    def decode(self, stage: Any, take: TakeGroups) -> None:
        """Gives `take` the stage's groups, in each of the branches that make them."""
        words = self._lines.words(stage, 0)

        def branch(small: SmallScales | None = None) -> None:
            take(self._decode(stage, words, small))

        b = self._operand
        may_be_small = b.bits == 4 and b.scale.power_of_two and b.staged.exponent_bits == 8
        if not may_be_small or not self._context.config.microscale_loads:
            return branch()
        small = SmallScales(self._context, stage)
        return either(small.all_are_small(), partial(branch, small), branch)

    def _decode(self, stage: Any, words: Sequence[Any], small: SmallScales | None) -> Groups:
        if small:
            scales = dict(enumerate(map(small.of_strip, self._first_lines)))
        else:
            scales = {strip: each.of_stage(stage) for strip, each in enumerate(self._scales)}
        for strip, first, own in self._lines.groups(stage, words):
            of_block = partial(self._fragment, own, scale_at=scales.get(strip), tiny=bool(small))
            yield strip, first, map(of_block, range(first, first + K_BLOCKS))
