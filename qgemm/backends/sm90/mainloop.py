"""Hopper's mainloops. Both operands come from shared memory."""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Float32, cute
from cutlass.cute.nvgpu import warpgroup

from qgemm.backends.common.context import Context
from qgemm.backends.common.epilogue.fragments import NATIVE_SPREAD, Pair, held_columns
from qgemm.backends.common.flow import Cell, loop
from qgemm.backends.common.pipelines import Cursor
from qgemm.backends.common.ptx import assemble
from qgemm.backends.common.stage_scales import StageFactors
from qgemm.backends.sm90.wgmma import WGMMA_ROWS, Tf32Wgmma, Wgmma, make_registers
from qgemm.planner.blueprint import STRIP_ROWS


def _top(column: int) -> int:
    """The register of a column's top value. Its bottom one is two further on."""
    return column // 8 * 4 + column % 2


class RegisterAccumulator:
    def __init__(self, registers: Any) -> None:
        self._registers = registers

    def read(self, strip: int, column: int) -> Pair:
        return self._registers[_top(column), strip, 0], self._registers[_top(column) + 2, strip, 0]

    def release(self) -> None:
        """Registers are free again as soon as they have been read."""


def _strips(context: Context, first_row: Any) -> Sequence[Any]:
    warp_row = first_row + (context.warp & 3) * STRIP_ROWS
    return [warp_row + row for row in range(0, context.blueprint.warpgroup_rows, WGMMA_ROWS)]


def _wgmma(context: Context, *rectangle: Any) -> Wgmma | Tf32Wgmma:
    tf32 = context.form.arithmetic.staged("a") == "float32"
    return (Tf32Wgmma if tf32 else Wgmma)(context, *rectangle)


def _add_in_order(total: Any, term: Any, factor: Any) -> Any:
    """As plain arithmetic, this would sink below the next WGMMA, and keep its term alive."""
    if factor is None:
        return assemble("add.f32 $0, $0, $1;", [Float32], term, updating=[total])[0]
    return assemble("fma.rn.f32 $0, $1, $2, $0;", [Float32], term, factor, updating=[total])[0]


class AccumulatingMainloop:
    """The tensor cores sum the whole of K, with one group of instructions always in flight."""

    def __init__(self, context: Context, first_row: Any) -> None:
        self._stages, self.strips = context.stages, _strips(context, first_row)
        rows, columns = self._shape = context.blueprint.warpgroup_rows, context.blueprint.tile[1]
        self._wgmma = _wgmma(context, first_row, rows, 0, columns)

    def multiply(
        self, cursor: Cursor, k_tiles: Any, issued: Callable[[], None]
    ) -> RegisterAccumulator:
        stages, registers = self._stages, make_registers(*self._shape, self._wgmma.sums)
        stages.wait_until_full(cursor)
        self._wgmma.issue(registers, cursor.index.value, overwrite=True)
        in_flight = Cell(cursor.index.value)
        cursor.advance()
        for _ in loop(1, k_tiles):
            stages.wait_until_full(cursor)
            self._wgmma.issue(registers, cursor.index.value, overwrite=False)
            warpgroup.wait_group(1)
            stages.release(in_flight.value)
            in_flight.value = cursor.index.value
            cursor.advance()
        issued()
        warpgroup.wait_group(0)
        stages.release(in_flight.value)
        return RegisterAccumulator(registers)


class PromotingMainloop:
    """Each stage is summed apart, a part of the tile at a time, then scaled and added in fp32.

    While one warpgroup adds, the tensor cores work for the others.
    """

    def __init__(self, context: Context, first_row: Any) -> None:
        self._context, self.strips = context, _strips(context, first_row)
        self._width = width = context.blueprint.mma_columns
        self._parts = [
            (
                strip,
                first,
                _wgmma(context, first_row + strip * WGMMA_ROWS, WGMMA_ROWS, first, width),
            )
            for strip in range(len(self.strips))
            for first in range(0, context.blueprint.tile[1], width)
        ]

    def multiply(
        self, cursor: Cursor, k_tiles: Any, issued: Callable[[], None]
    ) -> RegisterAccumulator:
        context, blueprint = self._context, self._context.blueprint
        totals = make_registers(blueprint.warpgroup_rows, blueprint.tile[1], Float32)
        totals.fill(0.0)
        sums = make_registers(WGMMA_ROWS, self._width, self._parts[0][2].sums)
        for _ in loop(0, k_tiles):
            context.stages.wait_until_full(cursor)
            stage = cursor.index.value
            for number, (strip, first, wgmma) in enumerate(self._parts, 1):
                wgmma.issue(sums, stage, overwrite=True)
                factors = StageFactors(context, stage, self.strips[strip])
                warpgroup.wait_group(0)
                if number == len(self._parts) and factors.all_read:
                    self._release(stage)
                for column in held_columns(self._width, NATIVE_SPREAD):
                    for row, factor in zip((0, 2), factors.at(first + column), strict=True):
                        term = Float32(sums[_top(column) + row, 0, 0])
                        at = _top(first + column) + row, strip, 0
                        totals[at] = _add_in_order(totals[at], term, factor)
            if not factors.all_read:
                self._release(stage)
            cursor.advance()
        issued()
        return RegisterAccumulator(totals)

    def _release(self, stage: Any) -> None:
        cute.arch.sync_warp()  # one lane speaks for the scales that all have read
        self._context.stages.release(stage)
