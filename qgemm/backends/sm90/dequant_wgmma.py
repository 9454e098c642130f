"""WGMMA on a narrow B that TMA staged as it is stored: each thread decodes its own fragments."""

from collections.abc import Callable
from typing import Any

from cutlass import Int32
from cutlass.cute.nvgpu import warpgroup

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context
from qgemm.backends.common.convert.code_fragments import ByteFragments, fragments_of_b
from qgemm.backends.common.convert.format_fragments import FormatFragments
from qgemm.backends.common.convert.staged_lines import Groups
from qgemm.backends.common.dsl.flow import Cell
from qgemm.backends.common.dsl.ptx import assemble
from qgemm.backends.common.smem import uniform
from qgemm.backends.common.work import WorkTile
from qgemm.backends.sm90.wgmma import MmaTile, descriptor, multiply_fragments, settled
from qgemm.planner.arch.sm90 import WGMMA_ROWS
from qgemm.planner.config.kernel import BLOCK_DEPTH, K_BLOCKS, LINE_BYTES, STRIP_ROWS

Fragments = list[list[Any]]  # four words for each block along K


def first_lines(context: Context, mma_tile: MmaTile) -> list[Any]:
    first = mma_tile.first_row + (context.warp & 3) * STRIP_ROWS
    return [first + row for row in range(0, mma_tile.rows, WGMMA_ROWS)]


def _columns(context: Context, stage: Any) -> Any:
    load = context.config.loads[0]
    return descriptor(load, context.stage_address(load, stage))


class HeldFragments:
    """A group's fragments, across a loop's back edge."""

    def __init__(self, context: Context) -> None:
        self._zero = uniform(context.arguments.sizes.k >> 31)
        self._cells = [[Cell(Int32(0)) for _ in range(4)] for _ in range(K_BLOCKS)]

    def set(self, fragments: Fragments) -> None:
        """Adding an opaque zero keeps the copies here, where no WGMMA may read their registers."""
        for cells, fragment in zip(self._cells, fragments, strict=True):
            for cell, word in zip(cells, fragment, strict=True):
                cell.value = assemble("add.s32 $0, $1, $2;", [Int32], word, self._zero)[0]

    def get(self) -> Fragments:
        return [[cell.value for cell in cells] for cells in self._cells]


class DequantWgmma:
    def __init__(self, context: Context, mma_tile: MmaTile, work: WorkTile) -> None:
        self._context = context
        self._b = fragments_of_b(context, work, first_lines(context, mma_tile))
        self.look_ahead = self._b.look_ahead

    def issue(self, sums: Accumulator, stage: Any, overwrite: bool) -> None:
        assert isinstance(self._b, FormatFragments)  # a prologue's sums are not promoted
        self._issue(sums, stage, self._b.groups(stage), overwrite)

    def accumulate(self, sums: Accumulator, stage: Any) -> None:
        """A whole stage, to its end: the next one's fragments take the same registers."""

        def multiply(groups: Groups) -> None:
            self._issue(sums, stage, groups, False)
            warpgroup.wait_group(0)

        self._b.decode(stage, multiply)

    def _issue(self, sums: Accumulator, stage: Any, groups: Groups, overwrite: bool) -> None:
        columns = _columns(self._context, stage)
        for strip, first, fragments in groups:
            ready = list(map(settled, fragments))
            multiply_fragments(self._context, sums, strip, first, ready, columns, overwrite)


class PipelinedDequantWgmma(DequantWgmma):
    """Only fragments cross the loop's back edge, and never a WGMMA that is reading them."""

    def __init__(self, context: Context, mma_tile: MmaTile, work: WorkTile) -> None:
        super().__init__(context, mma_tile, work)
        self._last_group = mma_tile.strips - 1, context.config.tile[2] // BLOCK_DEPTH - K_BLOCKS
        self._held = HeldFragments(context)

    def begin_stage(self, sums: Accumulator, stage: Any, new_block: Callable[[], None]) -> None:
        """Multiplies all but the stage's last group, which is only decoded, and waits.

        `new_block` ends a basic block, or ptxas would move that decoding after the wait.
        """

        def multiply(groups: Groups) -> None:
            for strip, first, fragments in groups:
                ready = list(map(settled, fragments))
                if (strip, first) != self._last_group:
                    self._issue(sums, stage, iter([(strip, first, ready)]), False)
            new_block()
            warpgroup.wait_group(0)
            self._held.set(ready)

        self._b.decode(stage, multiply)

    def end_stage(self, sums: Accumulator, stage: Any) -> None:
        self._issue(sums, stage, iter([(*self._last_group, self._held.get())]), False)


class ByteWgmma:
    """One strip of 4-bit weights, by an 8-bit A."""

    def __init__(self, context: Context, mma_tile: MmaTile, work: WorkTile) -> None:
        self._context = context
        self._codes = ByteFragments(context, work, first_lines(context, mma_tile))
        self.look_ahead, self.scales = self._codes.look_ahead, self._codes.scales

    def decode(self, stage: Any) -> Fragments:
        return [settled(self._codes.fragment(stage, block)) for block in range(K_BLOCKS)]

    def issue(
        self, sums: Accumulator, stage: Any, fragments: Fragments, first_column: int = 0
    ) -> None:
        columns = _columns(self._context, stage) + (first_column * LINE_BYTES >> 4)
        multiply_fragments(self._context, sums, 0, 0, fragments, columns, overwrite=True)
