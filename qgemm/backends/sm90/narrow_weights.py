"""WGMMA on a narrow B that TMA staged as it is stored: each thread widens its own fragment."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from qgemm.backends.common import codec, ptx
from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context
from qgemm.backends.common.flow import Cell
from qgemm.backends.common.microscales import staged_address
from qgemm.backends.common.shared import block_offset, swizzled
from qgemm.backends.common.widening import decode_four, decode_scale, permute, signed, times
from qgemm.backends.common.work import Work
from qgemm.backends.sm90.space import WGMMA_ROWS
from qgemm.backends.sm90.wgmma import Rectangle, descriptor
from qgemm.frontend.scales import BLOCKS, MICROSCALED
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.blueprint import K_BLOCKS, STRIP_ROWS

_BLOCK = 16  # elements along K, of one instruction


class _Scales:
    """One strip's MX or NVFP4 scales. Of a row's four lanes, lane q decodes those of row q % 2 and
    of every other block.

    Where they cannot travel with the stage, they come straight from global memory, a stage ahead.
    """

    def __init__(self, context: Context, work: Work, first_line: Any) -> None:
        arithmetic, lane = context.form.arithmetic, cute.arch.lane_idx()
        self._context, self._work = context, work
        self._kind, self._target = str(arithmetic.b.scale), arithmetic.staged("b")
        self._block = BLOCKS[self._kind][1]
        self._slots = range(0, context.blueprint.tile[2] // self._block, 2)
        self._line, self._odd = first_line + (lane >> 2) + 8 * (lane & 1), (lane >> 1) & 1
        self._feed = next(iter(context.blueprint.microscale_feeds), None)
        if self._feed is None:
            self._column = work.source_line(context.arguments, "b", self._line)
            self._slot = Cell(work.first_k_tile * self._slots.stop + self._odd)
            self._ahead = [Cell(byte) for byte in self._fetch()]

    def _fetch(self) -> list[Any]:
        """Padding is never read."""
        arguments, first = self._context.arguments, self._slot.value
        self._slot.value += self._slots.stop
        return [
            ptx.load_global(
                arguments.tensors["b_scale"].scale_address(
                    "b", self._work.batch, self._column, slot
                ),
                1,
                (self._column >= 0) & (slot * self._block < arguments.sizes.k),
                whole_line=True,
            )[0]
            for slot in (first + ahead for ahead in self._slots)
        ]

    def look_ahead(self) -> None:
        if self._feed is None:
            self._fetched = [cell.value for cell in self._ahead]
            for cell, byte in zip(self._ahead, self._fetch(), strict=True):
                cell.value = byte

    def of_stage(self, stage: Any) -> Callable[[int, int], Any]:
        """Gives the top or bottom row's scale at some k, twice in a word."""
        if feed := self._feed:
            tiles = (
                staged_address(self._context, feed, stage, self._line, t)
                for t in range(feed.k_tiles)
            )
            codes = [ptx.load_shared(tile + self._odd + i, 1)[0] for tile in tiles for i in (0, 2)]
        else:
            codes = self._fetched
        held = [codec.pack([decode_scale(code, self._kind)] * 2, self._target)[0] for code in codes]

        @cache
        def shared(half: int, slot: int) -> Any:
            lane, among_four = slot % 2 * 2 + half, 28 << 8 | 31
            return cute.arch.shuffle_sync(held[slot // 2], lane, mask_and_clamp=among_four)

        return lambda half, k: shared(half, k // self._block)


def _fp4_pair(word: Any, quad_lane: Any, target: str) -> Any:
    """The two elements in a word's byte `quad_lane`.

    With its sign at the top, and its other bits round the binary point, a code is the 16-bit number
    of a value so many times smaller. One multiplication makes the copies of a byte that this needs.
    """
    if target == "bfloat16":  # the high code's sign comes from a byte that `prmt` fills with it
        byte = permute(word, 0, quad_lane * 0x1001 + 0x8440)
        tiny = (byte * (1 << 6 | 1 << 18) | byte << 12) & signed(0x81C081C0)
        return times(tiny, Int32(0x7E807E80), target)  # 2**126
    byte = permute(word, 0, quad_lane + 0x4440)
    signs = byte * (1 << 12 | 1 << 24) & signed(0x80008000)
    return times(byte * (1 << 9 | 1 << 21) & 0x0E000E00 | signs, Int32(0x74007400), target)  # 2**14


class WideningWgmma:
    def __init__(self, context: Context, rectangle: Rectangle, work: Work) -> None:
        self._context, self._rectangle, self._lane = context, rectangle, cute.arch.lane_idx()
        self._operand, self._target = context.form.arithmetic.b, context.form.arithmetic.staged("b")
        first = rectangle.first_row + (context.warp & 3) * STRIP_ROWS
        box = context.blueprint.feeds[1].box
        self._offset = swizzled((first + (self._lane >> 2)) * box.pitch, box)
        scaled = self._operand.scale in MICROSCALED
        firsts = range(0, rectangle.rows, WGMMA_ROWS) if scaled else ()
        self._scales = [_Scales(context, work, first + row) for row in firsts]

    def _row(self, stage: Any, row: int, first_block: int) -> list[Sequence[Any]]:
        """The words of four blocks of one row. Its four lanes all read the whole of it."""
        feed, size = self._context.blueprint.feeds[1], _BLOCK * self._operand.bits // 8
        start = self._context.stage_address(feed, stage) + row * feed.box.pitch
        words = [
            word
            for chunk in range(first_block * size, (first_block + K_BLOCKS) * size, ALIGNMENT)
            for word in ptx.load_shared(start + (self._offset ^ chunk), ALIGNMENT)
        ]
        return [words[i : i + size // 4] for i in range(0, len(words), size // 4)]

    def _widen(self, words: Sequence[Any]) -> list[Any]:
        """Of a block's 16 elements, lane q takes 2q and 2q + 1, and those eight further on."""
        quad_lane = self._lane & 3
        if self._operand.bits == 4:
            return [_fp4_pair(word, quad_lane, self._target) for word in words]
        low, high = (permute(words[i], words[i + 1], quad_lane * 0x22 + 0x10) for i in (0, 2))
        return codec.pack(
            decode_four(permute(low, high, 0x5410), self._operand.element), self._target
        )

    def _fragments(
        self, stage: Any, strip: int, first_block: int, scale_at: Any
    ) -> list[list[Any]]:
        rows = [self._row(stage, strip * WGMMA_ROWS + 8 * half, first_block) for half in (0, 1)]
        fragments = []
        for block, both in enumerate(zip(*rows, strict=True), first_block):
            top, bottom = map(self._widen, both)
            fragment = [top[0], bottom[0], top[1], bottom[1]]
            if scale_at:
                scales = [scale_at(half, block * _BLOCK) for half in (0, 1)] * 2
                fragment = [
                    times(*pair, self._target) for pair in zip(fragment, scales, strict=True)
                ]
            fragments.append(fragment)
        return fragments

    def look_ahead(self) -> None:
        """Before the wait for a stage, or the assembler would start these loads near its end."""
        for scales in self._scales:
            scales.look_ahead()

    def issue(self, sums: Accumulator, stage: Any, overwrite: bool) -> None:
        """Four blocks at a time, so that widening the next overlaps multiplying the last."""
        feed, count, name = (
            self._context.blueprint.feeds[0],
            sums.columns // 2,
            ptx.TYPE_NAMES[self._target],
        )
        columns = descriptor(feed, self._context.stage_address(feed, stage))
        scales = {strip: each.of_stage(stage) for strip, each in enumerate(self._scales)}
        for first in range(0, feed.depth // _BLOCK, K_BLOCKS):
            for strip in range(self._rectangle.strips):
                fragments = [
                    _settled(x) for x in self._fragments(stage, strip, first, scales.get(strip))
                ]
                warpgroup.fence()
                for block, fragment in enumerate(fragments, first):
                    text = (
                        f"wgmma.mma_async.sync.aligned.m64n{sums.columns}k16.f32.{name}.{name} "
                        f"{ptx.registers(0, count)}, {ptx.registers(count, 4)}, ${count + 4}, "
                        f"{int(block > 0 or not overwrite)}, 1, 1, {int(not feed.k_major)};"
                    )
                    operands = *fragment, columns + (block_offset(feed, block) >> 4)
                    results = ptx.assemble(
                        text, [Float32] * count, *operands, updating=sums.get(strip)
                    )
                    sums.put(strip, 0, results)
                warpgroup.commit_group()


def _settled(words: Sequence[Any]) -> list[Any]:
    """Keeps the compiler from computing these after the fence that must follow them."""
    return ptx.assemble("", [Int32] * len(words), updating=words)
