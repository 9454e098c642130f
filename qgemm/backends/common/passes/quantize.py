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
    Scale,
    largest_magnitude,
    merge_bits,
    quantize_value,
    scale_for,
)
from qgemm.backends.common.dsl import codec, ptx
from qgemm.backends.common.dsl.flow import Cell, clamp, loop, repeat_while, select
from qgemm.backends.common.epilogue.reducers import warp_max
from qgemm.backends.common.passes.base import Pass
from qgemm.frontend.formats.quantizer import Quantizer
from qgemm.frontend.formats.scales import blocked_offset
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.config.kernel import WARP
from qgemm.values import ceil_div

_LANES = 8  # side by side along K
_STRETCH = _LANES * RUN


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
    """A thread takes a run of 16 elements. `option` is the quantizer."""

    @property
    def threads(self) -> int:  # type: ignore[override]
        return _LANES * max(self.option.kind.height, 32)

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
        bands = ceil_div(self._rows(tensors), self.threads // _LANES)
        return tensors["values"].view.matrices * bands * self._stretches(tensors)

    def locate(self, tensors: dict[str, GlobalTensor], *extras: Any) -> tuple[Any, ...]:
        block, thread = Int32(cute.arch.block_idx()[0]), cute.arch.thread_idx()[0]
        height, stretches = self.threads // _LANES, Int32(self._stretches(tensors))
        bands = ceil_div(Int32(self._rows(tensors)), height)
        row = block // stretches % bands * height + thread // _LANES
        return (
            block // stretches // bands,
            row,
            block % stretches * _STRETCH + thread % _LANES * RUN,
        )

    def run(self, tensors: dict[str, GlobalTensor], *located: Any) -> None:
        batch, row, place = located
        line = _Line(self.option, tensors, self._depth(tensors), batch, row)
        if self.option.kind.per_channel:
            line.quantize_whole(place)
        else:
            line.quantize_run(place)


@dataclass
class _Line:
    """One row of x."""

    quantizer: Quantizer
    tensors: dict[str, GlobalTensor]
    depth: Any
    batch: Any
    row: Any

    def __post_init__(self) -> None:
        self.exists = self.row < self.tensors["x"].view.rows

    def read(self, k: Any, count: Any) -> list[Any]:
        """Up to 16 values from `k` on, then zeros."""
        x, index = self.tensors["x"], self.tensors.get("index")
        if x.storage.aligned:
            per_load = ALIGNMENT // x.storage.element_bytes
            loads = (
                ptx.load_global(
                    x.address(self.batch, self.row, k + i), ALIGNMENT, self.exists & (count > i)
                )
                for i in range(0, RUN, per_load)
            )
            return [
                value for words in loads for value in codec.unpack(words, x.storage.dtype, per_load)
            ]
        values = []
        for i in range(RUN):
            source, valid = k + i, self.exists & (count > i)
            if index:
                source = index.load(index.address(0, 0, source), valid, -1)
                valid &= (source >= 0) & (source < x.view.columns)
            values.append(x.load(x.address(self.batch, self.row, source), valid))
        return values

    def write(self, k: Any, count: Any, values: Sequence[Any], scale: Scale) -> None:
        element, bits = self.quantizer.element, self.quantizer.element.bits
        codes = [
            select(count > i, quantize_value(x, scale, element, exact=True), 0)
            for i, x in enumerate(values)
        ]
        words = [_word_from(first, codes, bits) for first in range(0, RUN * bits, 32)]
        start = self.tensors["values"].address(self.batch, self.row)
        if "cu_seqlens" in self.tensors:  # a group may start within a byte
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
        for k in loop(first, self.depth, _STRETCH, unroll=2):
            self.write(*self.owned(k), self.read(*self.owned(k)), scale)

    def quantize_run(self, place: Any) -> None:
        """`place` counts along K as the scales do, with each group moved to its first block."""
        whole = self.tensors.get("whole")
        whole = whole and whole.load(whole.base)
        k, count = self.owned(place)
        if self.quantizer.kind.per_tensor:
            self.write(k, count, self.read(k, count), Scale(None, whole))
            return
        height, block = self.quantizer.kind.height, self.quantizer.kind.block
        if offsets := self.tensors.get("cu_seqlens"):
            group, start, end = _find_group(
                offsets, self.depth, lambda g, at: (at // block + g) * block <= place
            )
            k = start + place - (start // block + group) * block
            count = select(k >= start, clamp(end - k, 0, RUN), 0)
        values = self.read(k, count)
        lanes = [distance for distance in (1, 2, 4, 8, 16) if distance < height * block // RUN]
        largest = warp_max(largest_magnitude(values), lanes)
        scale = scale_for(_across_warps(largest) if height > 1 else largest, self.quantizer, whole)
        row, column = self.row // height, place // block
        self.store_scale(scale, row, column, (place % block == 0) & (self.row % height == 0))
        self.write(k, count, values, scale)


def _word_from(first: int, codes: Sequence[Any], bits: int) -> Any:
    """32 bits of the packed codes, from bit `first` on."""
    placed = ((code, i * bits - first) for i, code in enumerate(codes))
    return reduce(or_, (x << at if at >= 0 else x >> -at for x, at in placed if -bits < at < 32))


def _across_warps(largest: Any) -> Any:
    """The CTA's 32 warps hold one block."""
    shared = cute.make_tensor(cute.arch.alloc_smem(Float32, WARP), WARP)
    shared[cute.arch.warp_idx()] = largest
    cute.arch.sync_threads()
    return warp_max(shared[cute.arch.lane_idx()], (1, 2, 4, 8, 16))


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
