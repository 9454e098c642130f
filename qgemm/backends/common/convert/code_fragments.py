"""An MMA's fragments from B's integer codes, as they are staged: the prologue runs in registers.

Of each 8 codes along K, lane q of a row's four takes 2q and 2q + 1.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from itertools import product
from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.convert.affine import (
    affine_pair,
    is_small,
    shrunk_pair,
    side_by_side,
    subnormal_pair,
)
from qgemm.backends.common.convert.dequantize import lop3, permute
from qgemm.backends.common.convert.format_fragments import FormatFragments
from qgemm.backends.common.convert.prologue import Prologue, Stretch
from qgemm.backends.common.convert.staged_lines import Groups, StagedLines, TakeGroups
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, either, select
from qgemm.backends.common.work import WorkTile
from qgemm.frontend.storage import ALIGNMENT
from qgemm.lowering.prologue import affine_form, blocks_along_k
from qgemm.planner.config.kernel import K_BLOCKS, WARP

_E4M3_STEP = 2.0**-9  # up to 15, an e4m3's bits count these


class _Codes:
    """One thread's lines of one tile. Each strip is 16 lines, from one of `first_lines`."""

    def __init__(self, context: Context, work: WorkTile, first_lines: Sequence[Any]) -> None:
        arguments, self._lane = context.arguments, cute.arch.lane_idx()
        self._context, self._depth = context, context.config.tile[2]
        self._operand = context.desc.arithmetic.swapped.b
        self._lines = StagedLines(context, first_lines)
        own = [first + (self._lane >> 2) + row for first in first_lines for row in (0, 8)]
        lines = [work.source_line(arguments, "b", line) for line in own]
        self._prologue = Prologue(arguments, work, self._operand, lines).hoisted()
        self._blocks = blocks_along_k(self._prologue.program, "b")
        self._next_k = Cell(Int32(work.first_k_tile * self._depth))
        self._ahead = {key: list(map(Cell, words)) for key, words in self._fetch().items()}

    def _fetch(self) -> dict[Any, ptx.Words]:
        k, arguments, fetched = self._next_k.value, self._context.arguments, {}
        stretch = Stretch(self._prologue, k, self._depth)
        for index, step in self._blocks.items():
            nbytes = arguments.desc.storage[
                self._prologue.program.nodes[index].detail
            ].element_bytes
            for offset in range(0, self._depth, step):
                for line in range(len(self._prologue.lines)):
                    if (key := stretch.key(index, line, offset)) not in fetched:
                        address, valid = stretch.entry(index, line, offset)
                        fetched[key] = ptx.load_global(address, nbytes, valid, whole_line=True)
        return fetched

    def look_ahead(self) -> None:
        """Once for each stage, before the wait for it: the next one's `Blocks` start to load."""
        self.k = self._next_k.value
        self._next_k.value = self.k + self._depth
        self._fetched = {key: [x.value for x in cells] for key, cells in self._ahead.items()}
        for key, words in self._fetch().items():
            for cell, word in zip(self._ahead[key], words, strict=True):
                cell.value = word

    def stretch(self) -> Stretch:
        """The prologue over this stage, at offsets of 8i and 8i + 1 from the lane's first code."""
        stretch = Stretch(self._prologue, self.k + 2 * (self._lane & 3), self._depth)
        stretch.fetched.update(self._fetched)
        return stretch


class BlockPrefetcher:
    """For B's loader warp, which runs stages ahead: sends a stage's `Blocks` to L2."""

    def __init__(self, context: Context, work: WorkTile) -> None:
        arguments, (_, width, self._depth) = context.arguments, context.config.tile
        line = work.source_line(arguments, "b", cute.arch.lane_idx() * (width // WARP))
        self._prologue = Prologue(arguments, work, context.desc.arithmetic.b, [line])

    def prefetch(self, k_tile: Any) -> None:
        stretch = Stretch(self._prologue, k_tile * self._depth, self._depth)
        for index, step in blocks_along_k(self._prologue.program, "b").items():
            for offset in range(0, self._depth, step):
                ptx.prefetch_global(*stretch.entry(index, 0, offset), level=2)


class CodeFragments(_Codes):
    """For 16-bit instructions, four of which make a group."""

    def decode(self, stage: Any, take: TakeGroups) -> None:
        """Gives `take` the stage's groups, in each of the branches that make them."""

        def branch(masks: bool) -> None:
            take(self._decode(stage, partial(self.fragment, masks=masks)))

        if self.is_safe_past_k:
            return branch(False)
        is_whole = self.k + self._depth <= self._context.arguments.sizes.k
        return either(is_whole, partial(branch, False), partial(branch, True))

    def _decode(self, stage: Any, fragment: Callable[..., list[Any]]) -> Groups:
        stretch = self.stretch()
        for strip, first, words in self._lines.groups(stage):
            of_block = partial(fragment, stretch, words, strip)
            yield strip, first, map(of_block, range(first, first + K_BLOCKS))

    def _codes(self, row: Sequence[Any], eighth: int) -> Any:
        """The lane's pair of a group's run of 8 codes, in the low bits of a word's halves."""
        quad_lane, bits = self._lane & 3, self._operand.bits
        if self._operand.element.run > 1:
            return row[eighth // 4] >> 4 * (eighth % 4)
        if bits == 2:
            return side_by_side(row[eighth // 2] >> 16 * (eighth % 2) + 4 * quad_lane & 15, bits)
        if bits == 4:
            return side_by_side(permute(row[eighth], 0, quad_lane + 0x4440), bits)
        assert bits == 8  # `prmt` extends each byte's sign
        return permute(row[2 * eighth], row[2 * eighth + 1], quad_lane * 0x2222 + 0x9180)

    def _codes_apart(self, row: Sequence[Any], eighth: int) -> tuple[Any, Any]:
        """The same in a word each. An unsigned one may have other bits above it."""
        element = self._operand.element
        if element.unsigned and element.run == 1:
            word, run = divmod(8 * element.bits * eighth, 32)
            first = run + 2 * element.bits * (self._lane & 3)
            return row[word] >> first, row[word] >> first + element.bits
        codes = self._codes(row, eighth)
        return codes if element.unsigned else codes << 16 >> 16, codes >> 16

    @cached_property
    def is_safe_past_k(self) -> bool:
        """Whether what lies past K is finite, so that A's zeros there cancel it."""
        return bool(self._context.desc.packed_affine) and self._operand.staged.exponent_bits == 8

    def fragment(
        self, stretch: Stretch, words: Sequence[Any], strip: int, block: int, masks: bool
    ) -> list[Any]:
        """With `masks`, what lies past K becomes zero."""
        fragment, count = [], len(words) // 2
        left = self._context.arguments.sizes.k - self.k - 2 * (self._lane & 3)
        for eighth in (2 * block, 2 * block + 1):
            for half in (0, 1):
                source = words[half * count :][:count], eighth % (2 * K_BLOCKS)
                place = 2 * strip + half, 8 * eighth
                if self._context.desc.packed_affine:
                    pair = affine_pair(stretch, *place, self._codes(*source))
                else:
                    pair = stretch.pair(*place, self._codes_apart(*source))
                if masks:
                    pair &= select(left > 8 * eighth + 1, -1, select(left > 8 * eighth, 0xFFFF, 0))
                fragment.append(pair)
        return fragment


class ShrunkFragments(CodeFragments):
    """int4 over `SHRINKAGE`, which takes one FMA for a pair where the warp's scales are small."""

    def decode(self, stage: Any, take: TakeGroups) -> None:
        form, stretch = self._context.desc.packed_affine, self.stretch()
        assert form is not None
        places = product(range(len(self._prologue.lines)), range(0, self._depth, form.step))
        small = (is_small(stretch.value(form.scale, *place)) for place in places)
        all_small = cute.arch.vote_all_sync(reduce(operator.and_, small))
        pairs = subnormal_pair, shrunk_pair
        quick, usual = (self._decode(stage, partial(self._shrunk, pair)) for pair in pairs)
        either(all_small, partial(take, quick), partial(take, usual))

    @staticmethod
    def _shrunk(
        pair: Callable[..., Any], stretch: Stretch, words: Sequence[Any], strip: int, block: int
    ) -> list[Any]:
        return [
            pair(stretch, 2 * strip + half, 8 * eighth, words[2 * half + eighth // 4 % 2])
            for eighth in (2 * block, 2 * block + 1)
            for half in (0, 1)
        ]


def fragments_of_b(
    context: Context, work: WorkTile, first_lines: Sequence[Any]
) -> CodeFragments | FormatFragments:
    """For 16-bit instructions, by B's prologue or by its format alone."""
    if context.config.decodes_in_one_fma:
        return ShrunkFragments(context, work, first_lines)
    kind = CodeFragments if context.desc.arithmetic.b.program else FormatFragments
    return kind(context, work, first_lines)


class ByteFragments(_Codes):
    """int4 for 8-bit instructions: a multiple of each code less 8. Scales apply at promotion."""

    def __init__(self, context: Context, work: WorkTile, first_lines: Sequence[Any]) -> None:
        super().__init__(context, work, first_lines)
        form, lane = affine_form(self._prologue.program, "b"), self._lane
        assert form is not None and form.constant_zero(self._prologue.program) == 8
        self._scale, self._is_int8 = form.scale, self._operand.staged.integer
        # Through a shuffle, or ptxas would compute these again in every stage.
        first = self._lines.address(0, 0, lane >> 2, (lane & 1) * 8)
        lift = select((lane & 2) == 0, 16, 1)  # that brings the lane's nibbles to the top
        self._first, self._lift = (cute.arch.shuffle_sync(x, lane) for x in (first, Int32(lift)))

    def scales(self) -> tuple[Any, Any]:
        """Of the top row and the bottom one."""
        stretch, unit = self.stretch(), 16 if self._is_int8 else _E4M3_STEP
        top, bottom = (stretch.value(self._scale, line, 0) * (1 / unit) for line in (0, 1))
        return top, bottom

    def fragment(self, stage: Any, block: int) -> list[Any]:
        """Lane q takes codes 4q to 4q + 3 of 32, and those 16 further on."""
        load, rows = self._context.config.loads[1], []
        address = (self._first ^ block * ALIGNMENT) + stage * load.stage_bytes
        for row in (0, 8):
            even, odd = ptx.load_shared(address + row * load.box.pitch, 8)
            rows.append([self._bytes(permute(even, odd, picks)) for picks in (0x6420, 0x7531)])
        return [word for both in zip(*rows, strict=True) for word in both]

    def _bytes(self, word: Any) -> Any:
        """Each byte holds one of the lane's codes, beside another lane's."""
        high = word * self._lift
        if self._is_int8:
            return lop3(high, 0xF0F0F0F0, 0x80808080, lambda x, mask, sign: x & mask ^ sign)
        text = "{ .reg .b32 z; mov.b32 z, 0x08080808; vabsdiff4.u32.u32.u32 $0, $1, z, z; }"
        (size,) = ptx.assemble(text, [Int32], high >> 4 & 0x0F0F0F0F, pure=True)
        return lop3(size, high, 0x80808080, lambda size, x, sign: size | ~x & sign)
