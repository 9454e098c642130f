"""The kernels behind `qgemm.quantize` and `qgemm.dequantize`. Every tensor has K last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from qgemm.backends.common.arguments import GlobalTensor
from qgemm.backends.common.convert.dequantize import RUN, decode_four, decode_scale
from qgemm.backends.common.convert.quantize import (
    Divisor,
    Scale,
    encode_pair,
    largest_magnitude,
    merge_bits,
    scale_for,
)
from qgemm.backends.common.dsl import codec, ptx
from qgemm.backends.common.dsl.flow import Cell, clamp, loop, repeat_while, select, when
from qgemm.backends.common.epilogue.reducers import warp_max
from qgemm.backends.common.passes.base import Pass, divide
from qgemm.frontend.formats.quantizer import Quantizer
from qgemm.frontend.formats.scales import blocked_offset
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.config.kernel import WARP
from qgemm.values import ceil_div

_LANES = 8  # side by side along K
_STRETCH = _LANES * RUN
_LINES_ALONG_K = 4  # of a thread, so that enough loads are in flight to fill HBM


def _find_group(
    offsets: GlobalTensor, total: Any, starts_by: Callable[[Any, Any], Any]
) -> tuple[Any, Any, Any]:
    """The last group for which `starts_by(group, start)` holds, with its start and its end."""

    def boundary(group: Any) -> Any:
        exists = group < offsets.view.columns
        return Int32(clamp(offsets.load(offsets.address(0, 0, group), exists), 0, total))

    low, high = Cell(Int32(0)), Cell(Int32(offsets.view.columns) - 1)
    for _ in repeat_while(lambda: high.value - low.value > 1):
        middle = (low.value + high.value) >> 1
        reached = starts_by(middle, boundary(middle))
        low.value = select(reached, middle, low.value)
        high.value = select(reached, high.value, middle)
    return low.value, boundary(low.value), boundary(low.value + 1)


class Quantize(Pass):
    """A thread takes a run of 16 elements, in each of a few rows. `option` is the quantizer."""

    @property
    def _lines(self) -> int:
        """A thread's rows. Across K they are those of one vector."""
        x = self.storages[0]
        if not x.aligned or self.option.kind.per_channel:
            return 1
        return ALIGNMENT // x.element_bytes if x.order == "col" else _LINES_ALONG_K

    @property
    def _band(self) -> int:
        """A CTA's rows."""
        return max(self.option.kind.height, 32 if self._lines == 1 else 128)

    @property
    def threads(self) -> int:  # type: ignore[override]
        return _LANES * self._band // self._lines

    def _stretches(self, tensors: dict[str, GlobalTensor]) -> Any:
        """How many CTAs lie side by side along K."""
        if self.option.kind.block:
            return ceil_div(tensors["scales"].view.columns * self.option.kind.block, _STRETCH)
        return 1 if self.option.kind.per_channel else ceil_div(self._depth(tensors), _STRETCH)

    def _depth(self, tensors: dict[str, GlobalTensor]) -> Any:
        return Int32(tensors.get("index", tensors["x"]).view.columns)

    def _rows(self, tensors: dict[str, GlobalTensor]) -> Any:
        """Threads also fill the padding of blocked scales."""
        return tensors["scales" if self.option.blocked else "x"].view.rows

    def blocks(self, tensors: dict[str, GlobalTensor]) -> Any:
        bands = ceil_div(self._rows(tensors), self._band)
        return tensors["values"].view.matrices * bands * self._stretches(tensors)

    def locate(self, tensors: dict[str, GlobalTensor], *extras: Any) -> tuple[Any, ...]:
        block, stretch = divide(Int32(cute.arch.block_idx()[0]), Int32(self._stretches(tensors)))
        batch, band = divide(block, ceil_div(Int32(self._rows(tensors)), self._band))
        line, lane = divide(Int32(cute.arch.thread_idx()[0]), _LANES)
        row = band * self._band + line * (self._lines if self.storages[0].order == "col" else 1)
        return batch, row, stretch * _STRETCH + lane * RUN

    def run(self, tensors: dict[str, GlobalTensor], *located: Any) -> None:
        (batch, top, place), depth = located, self._depth(tensors)
        step = 1 if self.storages[0].order == "col" else self.threads // _LANES
        lines = [
            _Line(self.option, tensors, depth, batch, top + i * step) for i in range(self._lines)
        ]
        if self.option.kind.per_channel:
            lines[0].quantize_whole(place)
        else:
            self._quantize_runs(lines, place)

    def _quantize_runs(self, lines: Sequence["_Line"], place: Any) -> None:
        """`place` counts along K as the scales do, with each group moved to its first block."""
        first, kind = lines[0], self.option.kind
        whole, (k, count) = first.tensors.get("whole"), first.owned(place)
        whole = whole and whole.load(whole.base)
        if offsets := first.tensors.get("cu_seqlens"):
            group, start, end = _find_group(
                offsets, first.depth, lambda g, at: (at // kind.block + g) * kind.block <= place
            )
            k = start + place - (start // kind.block + group) * kind.block
            count = select(k >= start, clamp(end - k, 0, RUN), 0)
        if self.storages[0].order == "col":
            runs = first.read_across(k, count)
        else:
            runs = [line.read(k, count) for line in lines]

        def store_scale(line: _Line, scale: Scale) -> None:
            opens_block = (place % kind.block == 0) & (line.row % kind.height == 0)
            line.store_scale(scale, line.row // kind.height, place // kind.block, opens_block)

        if kind.per_tensor or kind.height > 1:
            if not kind.per_tensor:
                largest = largest_magnitude([value for run in runs for value in run])
                scale = scale_for(_across_cta(largest, self.threads // WARP), self.option)
                store_scale(first, scale)
            divisor = Divisor(whole if kind.per_tensor else scale.divisor, exact=True)
            for line, run in zip(lines, runs, strict=True):
                line.write(k, count, run, divisor)
            return
        lanes = [distance for distance in (1, 2, 4) if distance < kind.block // RUN]
        for line, run in zip(lines, runs, strict=True):
            # A warp with no row skips the arithmetic, which a decoding step would wait for.
            with when(cute.arch.vote_any_sync(line.row < self._rows(line.tensors))):
                scale = scale_for(warp_max(largest_magnitude(run), lanes), self.option, whole)
                store_scale(line, scale)
                line.write(k, count, run, Divisor(scale.divisor, exact=True))


@dataclass
class _Line:
    """One row of x."""

    quantizer: Quantizer
    tensors: dict[str, GlobalTensor]
    depth: Any
    batch: Any
    row: Any

    def __post_init__(self) -> None:
        self.exists = self.row < Int32(self.tensors["x"].view.rows)

    def _places(self, k: Any, count: Any) -> list[tuple[Any, Any]]:
        """The address of each element of a run, and whether there is one."""
        x, index = self.tensors["x"], self.tensors.get("index")
        start, places = x.address(self.batch, self.row), []
        for i in range(RUN):
            source, valid = k + i, self.exists & (count > i)
            if index:
                source = index.load(index.address(0, 0, source), valid, -1)
                valid &= (source >= 0) & (source < x.view.columns)
            places.append((start + x.offset(0, source), valid))
        return places

    def _vector(self, address: Any, valid: Any) -> list[Any]:
        storage = self.tensors["x"].storage
        words = ptx.load_global(address, ALIGNMENT, valid)
        return codec.unpack(words, storage.dtype, ALIGNMENT // storage.element_bytes)

    def read(self, k: Any, count: Any) -> list[Any]:
        """Up to 16 values from `k` on, then zeros."""
        x, places = self.tensors["x"], self._places(k, count)
        if not x.storage.aligned:
            return [x.load(*place) for place in places]
        firsts = places[:: ALIGNMENT // x.storage.element_bytes]
        return [value for place in firsts for value in self._vector(*place)]

    def read_across(self, k: Any, count: Any) -> list[list[Any]]:
        """The same for this row and the next few, where x is contiguous down its columns."""
        columns = [self._vector(*place) for place in self._places(k, count)]
        return list(map(list, zip(*columns, strict=True)))

    def write(self, k: Any, count: Any, values: Sequence[Any], divisor: Divisor) -> None:
        element, bits = self.quantizer.element, self.quantizer.element.bits
        quotients, is_ragged = list(map(divisor.quotient, values)), "cu_seqlens" in self.tensors
        if is_ragged:  # under a scale of NaN, the zeros past a group would spoil the next one
            quotients = [select(count > i, x, 0.0) for i, x in enumerate(quotients)]
        pairs = [encode_pair(quotients[i], quotients[i + 1], element) for i in range(0, RUN, 2)]
        words = [_word_from(first, pairs, 2 * bits) for first in range(0, RUN * bits, 32)]
        start = self.tensors["values"].address(self.batch, self.row)
        if is_ragged:  # a group may start within a byte
            for i, word in enumerate(words):
                merge_bits(start, Int64(k) * bits + 32 * i, select(self.exists, word, 0))
            return
        per_store = 1 if bits == 6 else len(words)
        for i in range(0, len(words), per_store):
            valid = self.exists & (count * bits > 32 * i)
            ptx.store_global(
                start + Int64(k >> 3) * bits + 4 * i, 4 * per_store, words[i : i + per_store], valid
            )

    def owned(self, k: Any) -> tuple[Any, Any]:
        """A run's start, and how much of it lies within K."""
        return k, clamp(self.depth - k, 0, RUN)

    def store_scale(self, scale: Scale, row: Any, column: Any, valid: Any) -> None:
        scales = self.tensors["scales"]
        if self.quantizer.blocked:
            valid &= column < scales.view.columns
            within = blocked_offset(Int64(row), column, scales.view.columns)
            address = scales.address(self.batch, 0) + within
            is_padding = (self.exists & (column * self.quantizer.kind.block < self.depth)) ^ True
            stored = select(is_padding, 0, scale.stored)
        else:
            valid &= self.exists & (column < scales.view.columns)
            address, stored = scales.address(self.batch, row, column), scale.stored
        ptx.store_global(address, scales.storage.element_bytes, [stored], valid)

    def quantize_whole(self, first: Any) -> None:
        """Eight lanes read the row twice. The second time, it comes from the cache."""
        largest = Cell(Float32(0.0))
        for k in loop(first, self.depth, _STRETCH, unroll=4):
            largest.value = largest_magnitude([largest.value, *self.read(*self.owned(k))])
        scale = scale_for(warp_max(largest.value, (1, 2, 4)), self.quantizer)
        self.store_scale(scale, self.row, Int32(0), first == 0)
        divisor = Divisor(scale.divisor, exact=True)
        for k in loop(first, self.depth, _STRETCH, unroll=2):
            self.write(*self.owned(k), self.read(*self.owned(k)), divisor)


def _word_from(first: int, codes: Sequence[Any], bits: int) -> Any:
    """32 bits of the packed codes, from bit `first` on."""
    placed = ((code, i * bits - first) for i, code in enumerate(codes))
    return reduce(or_, (x << at if at >= 0 else x >> -at for x, at in placed if -bits < at < 32))


def _across_cta(largest: Any, warps: int) -> Any:
    distances = 1, 2, 4, 8, 16
    shared = cute.make_tensor(cute.arch.alloc_smem(Float32, warps), warps)
    shared[cute.arch.warp_idx()] = warp_max(largest, distances)
    cute.arch.sync_threads()
    return warp_max(shared[cute.arch.lane_idx() & (warps - 1)], [x for x in distances if x < warps])


class Dequantize(Pass):
    """A thread takes four elements, which are whole bytes in every format."""

    def blocks(self, tensors: dict[str, GlobalTensor]) -> Any:
        view = tensors["out"].view
        return ceil_div(view.matrices * view.rows * ceil_div(view.columns, 4), self.threads)

    def locate(self, tensors: dict[str, GlobalTensor], *extras: Any) -> tuple[Any, ...]:
        view = tensors["out"].view
        thread, runs = self.thread_in_grid(), ceil_div(view.columns, 4)
        line = thread // runs
        return line // view.rows, Int32(line % view.rows), Int32(thread - line * runs) * 4

    def run(self, tensors: dict[str, GlobalTensor], *located: Any) -> None:
        values, out, bits = tensors["values"], tensors["out"], self.option.element.bits
        batch, row, k = located
        exists = batch < out.view.matrices
        word = Int32(0)
        for i in range(bits // 2):
            byte = (k >> 2) * (bits // 2) + i
            address, valid = values.address(batch, row, byte), exists & (byte < values.view.columns)
            word |= ptx.load_global(address, 1, valid)[0] << 8 * i
        whole, shared_scale = tensors.get("whole"), None
        for i, value in enumerate(decode_four(word, self.option.element)):
            valid = exists & (k + i < out.view.columns)
            if shared_scale is None or "cu_seqlens" in tensors:
                shared_scale = self._scale(tensors, batch, row, k + i, valid)
            value *= shared_scale
            address = out.address(batch, row, k + i)
            out.store(address, value * whole.load(whole.base) if whole else value, valid)

    def _scale(
        self, tensors: dict[str, GlobalTensor], batch: Any, row: Any, k: Any, valid: Any
    ) -> Any:
        scales, kind = tensors["scales"], self.option.kind
        row, column = (0 if kind.per_tensor else row), 0
        if block := kind.block:
            row, column = row // kind.height, k // block
            if offsets := tensors.get("cu_seqlens"):
                group, start, end = _find_group(
                    offsets, Int32(tensors["out"].view.columns), lambda _, at: at <= k
                )
                column = start // block + group + (k - start) // block
                valid = valid & (k >= start) & (k < end)
        scale = scales.load(scales.address(batch, row, column), valid)
        return decode_scale(scale, kind) if kind.micro else scale
