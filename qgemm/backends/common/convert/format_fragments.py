"""An MMA's fragments from a narrow B, staged as it is stored: each thread dequantises its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.convert.dequantize import decode_four, permute, signed, times
from qgemm.backends.common.convert.weight_scales import ScaleAt, SmallScales, StripScales
from qgemm.backends.common.dsl import codec, ptx
from qgemm.backends.common.dsl.flow import either
from qgemm.backends.common.smem import swizzled
from qgemm.backends.common.work import WorkTile
from qgemm.frontend.formats.elements import Element
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.config.kernel import K_BLOCKS, WARPGROUP_ROWS

# Of a stage: a strip, the first of four blocks along K, and their fragments, made as they are read.
Groups = Iterator[tuple[int, int, Iterable[ptx.Words]]]
TakeGroups = Callable[[Groups], None]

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


class FormatFragments:
    def __init__(self, context: Context, work: WorkTile, first_lines: Sequence[Any]) -> None:
        """Each strip is 16 lines from one of `first_lines`, which lie a warpgroup's rows apart."""
        self._context, self._lane, self._first_lines = context, cute.arch.lane_idx(), first_lines
        self._operand = context.desc.arithmetic.swapped.b
        self._target = self._operand.staged
        box = context.config.loads[1].box
        self._offset = swizzled((first_lines[0] + (self._lane >> 2)) * box.pitch, box)
        scaled = self._operand.scale_at == "registers"
        self._scales = [StripScales(context, work, line) for line in first_lines if scaled]
        first_blocks = range(0, context.config.tile[2] // _BLOCK, K_BLOCKS)
        self._groups = list(product(first_blocks, range(len(first_lines))))

    def _words(self, stage: Any, group: int) -> Sequence[Any]:
        """Of a group's top row, then its bottom one. Four lanes each read the whole of a row."""
        load, (first_block, strip) = self._context.config.loads[1], self._groups[group]
        size, start = _BLOCK * self._operand.bits // 8, self._context.stage_address(load, stage)
        rows = [start + (strip * WARPGROUP_ROWS + row) * load.box.pitch for row in (0, 8)]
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

    def groups(self, stage: Any) -> Groups:
        return self._decode(stage, self._words(stage, 0), None)

    def decode(self, stage: Any, take: TakeGroups) -> None:
        """Gives `take` the stage's groups, in each of the branches that make them."""
        words = self._words(stage, 0)

        def branch(small: SmallScales | None = None) -> None:
            take(self._decode(stage, words, small))

        b = self._operand
        may_be_small = b.bits == 4 and b.scale.power_of_two and b.staged.exponent_bits == 8
        if not may_be_small or not self._context.config.microscale_loads:
            return branch()
        small = SmallScales(self._context, stage)
        return either(small.all_are_small(), partial(branch, small), branch)

    def _decode(self, stage: Any, words: Sequence[Any], small: SmallScales | None) -> Groups:
        """While one group is dequantised, the next one loads and the last one is multiplied."""
        if small:
            scales = dict(enumerate(map(small.of_strip, self._first_lines)))
        else:
            scales = {strip: each.of_stage(stage) for strip, each in enumerate(self._scales)}
        for group, (first, strip) in enumerate(self._groups, 1):
            following = self._words(stage, group) if group < len(self._groups) else []
            of_block = partial(self._fragment, words, scale_at=scales.get(strip), tiny=bool(small))
            yield strip, first, map(of_block, range(first, first + K_BLOCKS))
            words = following
