"""A dequantising thread's share of an operand that has a prologue, or holds unsigned codes."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32

from qgemm.backends.common.context import Context
from qgemm.backends.common.convert.affine import affine_pair, side_by_side
from qgemm.backends.common.convert.dequantize import RUN, decode_run, decode_scale
from qgemm.backends.common.convert.prologue import Prologue, Stretch
from qgemm.backends.common.dsl import codec, ptx
from qgemm.backends.common.dsl.flow import Cell, clamp, loop, select, when
from qgemm.backends.common.smem import swizzled
from qgemm.backends.common.work import WorkTile
from qgemm.frontend.formats.elements import Unsigned
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.config.kernel import DEQUANT_CHUNK, WARP, OperandLoad

_STAGED_BYTES = 2


class PrologueChunks:
    """Half of a line of each stage, for each of the thread's lines."""

    def __init__(self, context: Context, load: OperandLoad, work: WorkTile, thread: Any) -> None:
        arguments, self._operand = context.arguments, context.desc.arithmetic.operand(load.name)
        self._context, self._load, self._work = context, load, work
        self._offset = swizzled(thread * (load.box.pitch // 2), load.box)
        self._start = (thread & 1) * DEQUANT_CHUNK
        apart = context.config.role["widener"].warps * WARP // 2
        self._firsts = range(0, load.extent, apart)
        self._exists, self._sources, self._kept, lines = [], [], [], []
        for first in self._firsts:
            line = first + (thread >> 1)
            exists = True if first + apart <= load.extent else line < load.extent
            source = work.source_line(arguments, load.name, context.first_line(load) + line)
            source = place = select(exists, source, -1)
            kept = DEQUANT_CHUNK
            if load.name == "a" and context.desc.gather:  # an index out of range adds nothing
                inside = work.row + line < work.rows(arguments)
                place = select(inside, work.first_row(arguments) + work.row + line, -1)
                kept = select(inside & (source < 0), 0, kept)
            self._exists.append(exists)
            self._sources.append(source)
            self._kept.append(kept)
            lines.append(place)
        self._prologue = Prologue(arguments, work, self._operand, lines).hoisted()
        self._words = DEQUANT_CHUNK * self._operand.bits // 32
        self._whole_scale = self._load_whole_scale() if self._operand.prologue else None

    def _load_whole_scale(self) -> Any:
        operand, arguments = self._operand, self._context.arguments
        key = operand.scale_key if operand.scale.per_tensor else operand.global_key
        tensor = arguments.tensors.get(key)
        return tensor and tensor.load(tensor.address(self._work.batch, 0))

    def _left(self, k: Any) -> Any:
        return self._work.depth(self._context.arguments) - k - self._start

    def _load_elements(self, line: int, k: Any, offsets: range) -> list[Any]:
        arguments, work, bits = self._context.arguments, self._work, self._operand.bits
        source, tensor = self._sources[line], arguments.tensors[self._load.name]
        left = select(source >= 0, self._left(k), 0)
        along = work.first_k(arguments) + k + self._start
        along = (along >> 3) * bits if bits < 8 else along  # packed elements count in bytes
        address = tensor.address(
            work.batch, *(source, along)[:: 1 if self._load.name == "a" else -1]
        )
        return [
            word
            for at in offsets
            for word in ptx.load_global(address + at, offsets.step, left > 8 * at // bits, 0, True)
        ]

    def _load_scales(self, line: int, k: Any) -> list[Any]:
        """A word for each run, where they apply before the prologue."""
        arguments, work, kind = self._context.arguments, self._work, self._operand.scale
        if not (self._operand.prologue and kind.height):
            return []
        scales, source = arguments.tensors[self._operand.scale_key], self._sources[line]
        words: list[Any] = []
        for run in range(0, DEQUANT_CHUNK, min(kind.block or DEQUANT_CHUNK, DEQUANT_CHUNK)):
            block = 0
            if kind.block:
                block = work.first_block(arguments, kind.block)
                block += (k + self._start + run) >> (kind.block.bit_length() - 1)
            across = source >> (kind.height.bit_length() - 1)
            address = scales.scale_address(self._load.name, work.batch, across, block)
            valid = (source >= 0) & (self._left(k) > run)
            words += ptx.load_global(address, kind.type.bits // 8, valid)
        return words

    def load(self, k: Any) -> list[Any]:
        """Each line's elements, if there are registers to hold them a stage, and its scales."""
        nbytes = 4 * self._words * self._load.looks_ahead
        offsets = range(0, nbytes, ALIGNMENT if nbytes % ALIGNMENT == 0 else ALIGNMENT // 2)
        return [
            word
            for line in range(len(self._firsts))
            for word in (*self._load_elements(line, k, offsets), *self._load_scales(line, k))
        ]

    def clip(self, cells: Sequence[Cell], k: Any) -> None:
        """A prologue may turn a zero into anything, so `store` clears its results instead."""

    def _elements(self, line: int, held: Sequence[Any], k: Any, first: int) -> list[Any]:
        """A run of them, with any scales applied."""
        element, kind = self._operand.element, self._operand.scale
        size = RUN * element.bits // 8
        scales = held[self._words * self._load.looks_ahead :]
        if isinstance(element, Unsigned):
            places = (divmod(element.position(first + i), 32) for i in range(RUN))
            values = [held[word] >> bit for word, bit in places]
            if self._operand.takes_codes:
                return values
            values = [Float32(value & (1 << element.bits) - 1) for value in values]
        else:
            at = first // RUN * size
            words = held[at // 4 : (at + size) // 4]
            if not self._load.looks_ahead:
                words = self._load_elements(line, k, range(at, at + size, ALIGNMENT))
            is_plain = self._operand.holds_integers or not element.narrow
            values = (
                codec.unpack(words, element.name, RUN) if is_plain else decode_run(words, element)
            )
        if scales:
            word = scales[first // RUN % len(scales)]
            scale = decode_scale(word, kind) if kind.micro else word.bitcast(Float32)
            values = [value * scale for value in values]
        return values if self._whole_scale is None else [x * self._whole_scale for x in values]

    def _pairs(
        self, stretch: Stretch, line: int, held: Sequence[Any], k: Any, first: int
    ) -> list[Any]:
        """A run of results, two to a word."""
        desc, element, pairs = self._context.desc, self._operand.element, []
        if self._load.name == "a" or not desc.packed_affine or desc.varlen == "k":
            values = self._elements(line, held, k, first)
            return [stretch.pair(line, first + i, values[i : i + 2]) for i in range(0, RUN, 2)]
        assert isinstance(element, Unsigned)
        for offset in range(first, first + RUN, 2):
            word, bit = divmod(element.position(offset), 32)
            codes = held[word] >> bit
            if element.run == 1:
                codes = side_by_side(codes & (1 << 2 * element.bits) - 1, element.bits)
            pairs.append(affine_pair(stretch, line, offset, codes))
        return pairs

    def store(self, words: Sequence[Any], stage: Any, k: Any) -> None:
        """Run by run, so that the lines share what varies only along K."""
        ragged = self._context.desc.varlen == "k"
        first_k = k + self._start + (self._work.start if ragged else 0)
        stretch = Stretch(self._prologue, first_k, 1 if ragged else DEQUANT_CHUNK)
        base, each = self._context.stage_address(self._load, stage), len(words) // len(self._firsts)
        starts = [base + first * self._load.box.pitch for first in self._firsts]
        for run in range(0, DEQUANT_CHUNK, RUN):
            for line, start in enumerate(starts):
                pairs = self._pairs(stretch, line, words[line * each :][:each], k, run)
                with when(self._exists[line]):
                    for half in (0, 1):
                        address = start + (self._offset ^ run * _STAGED_BYTES + half * ALIGNMENT)
                        ptx.store_shared(address, ALIGNMENT, pairs[4 * half : 4 * half + 4])
        for start, exists, kept in zip(starts, self._exists, self._kept, strict=True):
            first = select(exists, clamp(self._left(k), 0, kept), DEQUANT_CHUNK)
            for i in loop(first, DEQUANT_CHUNK):
                ptx.store_shared(
                    start + (self._offset ^ i * _STAGED_BYTES), _STAGED_BYTES, [Int32(0)]
                )
