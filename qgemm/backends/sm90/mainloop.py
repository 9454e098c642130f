"""The WGMMA mainloop: both operands from shared memory, one group of instructions in flight."""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Float32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from qgemm.backends.common.context import Context
from qgemm.backends.common.epilogue.fragments import Pair
from qgemm.backends.common.flow import Cell, loop
from qgemm.backends.common.pipelines import Cursor
from qgemm.backends.common.shared import shared_pointer, swizzle_bits
from qgemm.planner.blueprint import STRIP_ROWS, Feed

_WGMMA_ROWS = 64
_ELEMENTS = {"bfloat16": cutlass.BFloat16, "float16": cutlass.Float16}


class RegisterAccumulator:
    def __init__(self, registers: Any) -> None:
        self._registers = registers

    def read(self, strip: int, column: int) -> Pair:
        first = column // 8 * 4 + column % 2
        return self._registers[first, strip, 0], self._registers[first + 2, strip, 0]

    def release(self) -> None:
        """Registers are free again as soon as they have been read."""


class WgmmaMainloop:
    def __init__(self, context: Context, first_row: Any) -> None:
        blueprint = context.blueprint
        self._context, self._element = context, _ELEMENTS[context.form.storage["a"].dtype]
        rows, columns = blueprint.warpgroup_rows, blueprint.tile[1]
        warp_row = first_row + (context.warp & 3) * STRIP_ROWS
        self.strips: Sequence[Any] = [warp_row + row for row in range(0, rows, _WGMMA_ROWS)]

        mma = self._instruction()
        thread, (a, b) = mma.get_slice(0), blueprint.feeds
        self._a = mma.make_fragment_A(thread.partition_A(self._staged(a, first_row, rows)))
        self._b = mma.make_fragment_B(thread.partition_B(self._staged(b, 0, columns)))
        self._shape = mma.partition_shape_C((rows, columns))

    def _instruction(self) -> Any:
        blueprint = self._context.blueprint
        majors = (OperandMajorMode.K if f.k_major else OperandMajorMode.MN for f in blueprint.feeds)
        shape = (_WGMMA_ROWS, blueprint.tile[1])
        return hopper_helpers.make_trivial_tiled_mma(
            self._element, self._element, *majors, Float32, (1, 1, 1), shape
        )

    def _staged(self, feed: Feed, first: Any, extent: int) -> Any:
        """Rows or columns of an operand, as (M or N, K, stage), where its boxes put them."""
        blueprint, box = self._context.blueprint, feed.box
        depth = blueprint.tile[2]
        shape: int | tuple[int, int]
        stride: int | tuple[int, int]
        if feed.k_major:
            shape, stride = extent, depth
        else:
            shape, stride = (box.length, extent // box.length), (1, box.length * depth)
        layout = cute.make_layout(
            (shape, depth, blueprint.stages),
            stride=(stride, 1 if feed.k_major else box.length, feed.extent * depth),
        )
        address = self._context.memory.address(f"{feed.name} stages")
        pointer = shared_pointer(self._element, address + first * depth * box.element_bytes, 1024)
        swizzle = cute.make_swizzle(swizzle_bits(box), 4, 3)
        return cute.make_tensor(cute.recast_ptr(pointer, swizzle), layout)

    def _issue(self, registers: Any, cursor: Cursor, overwrite: bool) -> None:
        self._context.stages.wait_until_full(cursor)
        mma = self._instruction()
        warpgroup.fence()
        for block in range(cute.size(self._a, mode=[2])):
            mma.set(warpgroup.Field.ACCUMULATE, block > 0 or not overwrite)
            at = (None, None, block, cursor.index.value)
            cute.gemm(mma, registers, self._a[at], self._b[at], registers)
        warpgroup.commit_group()

    def multiply(
        self, cursor: Cursor, k_tiles: Any, issued: Callable[[], None]
    ) -> RegisterAccumulator:
        stages, registers = self._context.stages, cute.make_rmem_tensor(self._shape, Float32)
        self._issue(registers, cursor, overwrite=True)
        in_flight = Cell(cursor.index.value)
        cursor.advance()
        for _ in loop(1, k_tiles):
            self._issue(registers, cursor, overwrite=False)
            warpgroup.wait_group(1)
            stages.release(in_flight.value)
            in_flight.value = cursor.index.value
            cursor.advance()
        issued()
        warpgroup.wait_group(0)
        stages.release(in_flight.value)
        return RegisterAccumulator(registers)
