"""The MX or NVFP4 scales of a B that each thread dequantises in its own registers."""

import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.convert.dequantize import decode_scale, signed
from qgemm.backends.common.dsl import codec, ptx
from qgemm.backends.common.dsl.flow import Cell
from qgemm.backends.common.producer.microscales import staged_address
from qgemm.backends.common.work import WorkTile
from qgemm.frontend.formats.scales import TILE_COLUMNS
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.config.kernel import WARP

ScaleAt = Callable[[int, int], Any]  # the top or bottom row's scale at some k, twice in a word

TINY_FP4_EXPONENT = 126  # an FP4 code's bits, in place in a bf16, are too small by this power of 2


class StripScales:
    """One strip's MX or NVFP4 scales. Of a row's four lanes, lane q decodes those of row q % 2 and
    of every other block.

    Where they cannot travel with the stage, they come straight from global memory, a stage ahead.
    """

    def __init__(self, context: Context, work: WorkTile, first_line: Any) -> None:
        arithmetic, lane = context.desc.arithmetic, cute.arch.lane_idx()
        self._context, self._work = context, work
        self._kind, self._target = arithmetic.b.scale, arithmetic.b.staged.name
        self._block = self._kind.block
        self._blocks = range(0, context.config.tile[2] // self._block, 2)
        self._line, self._odd = first_line + (lane >> 2) + 8 * (lane & 1), (lane >> 1) & 1
        self._load = next(iter(context.config.microscale_loads), None)
        if self._load is None:
            self._column = work.source_line(context.arguments, "b", self._line)
            self._next = Cell(work.first_k_tile * self._blocks.stop + self._odd)
            self._ahead = [Cell(byte) for byte in self._fetch()]

    def _fetch(self) -> list[Any]:
        """Padding is never read."""
        arguments, first = self._context.arguments, self._next.value
        self._next.value += self._blocks.stop
        scales, codes = arguments.tensors["b_scale"], []
        for block in (first + ahead for ahead in self._blocks):
            address = scales.scale_address("b", self._work.batch, self._column, block)
            valid = (self._column >= 0) & (block * self._block < arguments.sizes.k)
            codes.append(ptx.load_global(address, 1, valid, whole_line=True)[0])
        return codes

    def look_ahead(self) -> None:
        if self._load is None:
            self._fetched = [cell.value for cell in self._ahead]
            for cell, byte in zip(self._ahead, self._fetch(), strict=True):
                cell.value = byte

    def of_stage(self, stage: Any) -> ScaleAt:
        if load := self._load:
            tiles = (
                staged_address(self._context, load, stage, self._line, t)
                for t in range(load.k_tiles)
            )
            codes = [ptx.load_shared(tile + self._odd + i, 1)[0] for tile in tiles for i in (0, 2)]
        else:
            codes = self._fetched
        held = [codec.pack([decode_scale(code, self._kind)] * 2, self._target)[0] for code in codes]

        @cache
        def shared(half: int, block: int) -> Any:
            lane, among_four = block % 2 * 2 + half, 28 << 8 | 31
            return cute.arch.shuffle_sync(held[block // 2], lane, mask_and_clamp=among_four)

        return lambda half, k: shared(half, k // self._block)


class SmallScales:
    """A stage's MX scales, if none is over 1, as with nearly all weights.

    Each then has room in bf16 for TINY_FP4_EXPONENT, so one multiplication does the work of two.
    """

    def __init__(self, context: Context, stage: Any) -> None:
        self._context, self._stage = context, stage
        (self._load,) = context.config.microscale_loads

    def all_are_small(self) -> Any:
        """Every warp reads them all, since a warpgroup must issue the same WGMMA."""
        first = staged_address(self._context, self._load, self._stage, 0, 0)
        first += cute.arch.lane_idx() * ALIGNMENT
        chunks = range(0, self._load.stage_bytes, WARP * ALIGNMENT)
        codes = reduce(
            operator.or_, (word for at in chunks for word in ptx.load_shared(first + at, ALIGNMENT))
        )
        return cute.arch.vote_all_sync(codes & signed(0x80808080) == 0)

    def of_strip(self, first_line: Any) -> ScaleAt:
        top = first_line + (cute.arch.lane_idx() >> 2)

        @cache
        def evens_and_odds(half: int, tile: int) -> tuple[Any, Any]:
            address = staged_address(self._context, self._load, self._stage, top + 8 * half, tile)
            exponents = ptx.load_shared(address, TILE_COLUMNS)[0] + TINY_FP4_EXPONENT * 0x01010101
            return exponents << 7 & 0x7F807F80, exponents >> 1 & 0x7F807F80

        def scale_at(half: int, k: int) -> Any:
            tile, byte = divmod(k // self._context.desc.arithmetic.b.scale.block, TILE_COLUMNS)
            return _twice(evens_and_odds(half, tile)[byte % 2], byte // 2)

        return scale_at


def _twice(pair: Any, half: int) -> Any:
    """ptxas folds this into the instruction that reads it."""
    text = f"{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; mov.b32 $0, {{h{half}, h{half}}}; }}"
    return ptx.assemble(text, [Int32], pair, pure=True)[0]
