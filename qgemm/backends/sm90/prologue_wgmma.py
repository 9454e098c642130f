"""WGMMA on B's integer codes, staged as they are stored: each thread runs the prologue."""

from functools import partial
from itertools import product
from typing import Any

from cutlass.cute.nvgpu import warpgroup

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context
from qgemm.backends.common.convert.code_fragments import ByteFragments, CodeFragments
from qgemm.backends.common.dsl.flow import either
from qgemm.backends.common.work import WorkTile
from qgemm.backends.sm90.wgmma import MmaTile, descriptor, multiply_fragments, settled
from qgemm.planner.arch.sm90 import WGMMA_ROWS
from qgemm.planner.config.kernel import K_BLOCKS, STRIP_ROWS

_BLOCK = 16  # elements along K, of a 16-bit instruction


def _first_lines(context: Context, mma_tile: MmaTile) -> list[Any]:
    first = mma_tile.first_row + (context.warp & 3) * STRIP_ROWS
    return [first + row for row in range(0, mma_tile.rows, WGMMA_ROWS)]


def _columns(context: Context, stage: Any) -> Any:
    load = context.config.loads[0]
    return descriptor(load, context.stage_address(load, stage))


class PrologueWgmma:
    def __init__(self, context: Context, mma_tile: MmaTile, work: WorkTile) -> None:
        self._context = context
        self._codes = CodeFragments(context, work, _first_lines(context, mma_tile))
        first_blocks = range(0, context.config.tile[2] // _BLOCK, K_BLOCKS)
        self._groups = list(product(first_blocks, range(mma_tile.strips)))
        self.look_ahead = self._codes.look_ahead

    def accumulate(self, sums: Accumulator, stage: Any) -> None:
        multiply = partial(self._multiply, sums, stage)
        if self._codes.is_safe_past_k:
            return multiply(False)
        is_whole = self._codes.k + self._context.config.tile[2] <= self._context.arguments.sizes.k
        return either(is_whole, partial(multiply, False), partial(multiply, True))

    def _multiply(self, sums: Accumulator, stage: Any, masks: bool) -> None:
        """While one group is decoded, the next one loads and the last one is multiplied."""
        codes, columns = self._codes, _columns(self._context, stage)
        loads = (codes.words(stage, strip, first) for first, strip in self._groups)
        stretch, following = codes.stretch(), next(loads)
        for first, strip in self._groups:
            words, following = following, next(loads, ())
            fragments = [
                settled(codes.fragment(stretch, words, strip, block, masks))
                for block in range(first, first + K_BLOCKS)
            ]
            multiply_fragments(self._context, sums, strip, first, fragments, columns, False)
        warpgroup.wait_group(0)


class ByteWgmma:
    """One strip of 4-bit weights, by an 8-bit A."""

    def __init__(self, context: Context, mma_tile: MmaTile, work: WorkTile) -> None:
        self._context = context
        self._codes = ByteFragments(context, work, _first_lines(context, mma_tile))
        self.look_ahead, self.scales = self._codes.look_ahead, self._codes.scales

    def issue(self, sums: Accumulator, stage: Any, overwrite: bool) -> None:
        fragments = [settled(self._codes.fragment(stage, block)) for block in range(K_BLOCKS)]
        columns = _columns(self._context, stage)
        multiply_fragments(self._context, sums, 0, 0, fragments, columns, overwrite)
