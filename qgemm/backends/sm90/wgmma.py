"""One rectangle of a warpgroup's product: the WGMMA instructions that multiply a stage of it."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from qgemm.backends.common.context import Context
from qgemm.backends.common.ptx import assemble
from qgemm.backends.common.shared import shared_pointer, swizzle_bits
from qgemm.planner.blueprint import Feed

WGMMA_ROWS = 64
_K_BLOCKS, _K_BLOCK_BYTES = 4, 32  # of a stage
_ELEMENTS = {
    "bfloat16": cutlass.BFloat16,
    "float16": cutlass.Float16,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "int8": cutlass.Int8,
}


def make_registers(rows: int, columns: int, dtype: Any) -> Any:
    """Indexed by [value, strip, 0], where value 4i + 2r + c is column 8i + c of row r."""
    return cute.make_rmem_tensor(((2, 2, columns // 8), rows // WGMMA_ROWS, 1), dtype)


def _first_address(context: Context, feed: Feed, first: Any) -> Any:
    line_bytes = feed.stage_bytes // feed.extent
    return context.memory.address(f"{feed.name} stages") + first * line_bytes


class Wgmma:
    def __init__(
        self, context: Context, first_row: Any, rows: int, first_column: int, columns: int
    ) -> None:
        self._context, self._columns = context, columns
        self._elements = [_ELEMENTS[context.form.arithmetic.staged(name)] for name in "ab"]
        self.sums = Int32 if self._elements[0] is cutlass.Int8 else Float32
        mma = self._instruction()
        thread = mma.get_slice(0)
        self._a = mma.make_fragment_A(thread.partition_A(self._staged(0, first_row, rows)))
        self._b = mma.make_fragment_B(thread.partition_B(self._staged(1, first_column, columns)))

    def _instruction(self) -> Any:
        feeds = self._context.blueprint.feeds
        majors = (OperandMajorMode.K if feed.k_major else OperandMajorMode.MN for feed in feeds)
        return hopper_helpers.make_trivial_tiled_mma(
            *self._elements, *majors, self.sums, (1, 1, 1), (WGMMA_ROWS, self._columns)
        )

    def _staged(self, side: int, first: Any, extent: int) -> Any:
        """Rows or columns of an operand, as (M or N, K, stage), where its boxes put them."""
        blueprint = self._context.blueprint
        feed, depth = blueprint.feeds[side], blueprint.tile[2]
        length = feed.box.length
        layout = cute.make_layout(
            (extent if feed.k_major else (length, extent // length), depth, blueprint.stages),
            stride=(
                *((depth, 1) if feed.k_major else ((1, length * depth), length)),
                feed.extent * depth,
            ),
        )
        pointer = shared_pointer(
            self._elements[side], _first_address(self._context, feed, first), 1024
        )
        swizzle = cute.make_swizzle(swizzle_bits(feed.box), 4, 3)
        return cute.make_tensor(cute.recast_ptr(pointer, swizzle), layout)

    def issue(self, registers: Any, stage: Any, overwrite: bool) -> None:
        mma = self._instruction()
        warpgroup.fence()
        for block in range(_K_BLOCKS):
            mma.set(warpgroup.Field.ACCUMULATE, block > 0 or not overwrite)
            at = (None, None, block, stage)
            cute.gemm(mma, registers, self._a[at], self._b[at], registers)
        warpgroup.commit_group()


class Tf32Wgmma:
    """The same in inline PTX, since the DSL has no TF32 WGMMA."""

    sums = Float32
    # A matrix descriptor, less its address: a 128-byte swizzle, and 1024 bytes to every 8 lines.
    _K_MAJOR = 1 << 62 | (1024 >> 4) << 32 | 1 << 16

    def __init__(
        self, context: Context, first_row: Any, rows: int, first_column: int, columns: int
    ) -> None:
        self._feeds, self._strips, self._count = (
            context.blueprint.feeds,
            rows // WGMMA_ROWS,
            columns // 2,
        )
        pairs = zip(self._feeds, (first_row, first_column), strict=True)
        self._addresses = [_first_address(context, feed, first) for feed, first in pairs]

    def issue(self, registers: Any, stage: Any, overwrite: bool) -> None:
        count = self._count
        a, b = (
            Int64(((address + stage * feed.stage_bytes) & 0x3FFFF) >> 4) + self._K_MAJOR
            for address, feed in zip(self._addresses, self._feeds, strict=True)
        )
        sums = "{" + ", ".join(f"${i}" for i in range(count)) + "}"
        warpgroup.fence()
        for block in range(_K_BLOCKS):
            text = (
                f"wgmma.mma_async.sync.aligned.m64n{2 * count}k8.f32.tf32.tf32 {sums}, "
                f"${count}, ${count + 1}, {int(block > 0 or not overwrite)}, 1, 1;"
            )
            along_k = block * _K_BLOCK_BYTES
            for strip in range(self._strips):
                down = strip * WGMMA_ROWS * self._feeds[0].box.pitch
                descriptors = a + ((down + along_k) >> 4), b + (along_k >> 4)
                before = [registers[i, strip, 0] for i in range(count)]
                for i, value in enumerate(
                    assemble(text, [Float32] * count, *descriptors, updating=before)
                ):
                    registers[i, strip, 0] = value
        warpgroup.commit_group()
