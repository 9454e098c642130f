"""One rectangle of a warpgroup's product: the WGMMA instructions that multiply a stage of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from qgemm.backends.common.accumulator import Accumulator, sum_type
from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl.ptx import assemble, registers
from qgemm.backends.common.smem import (
    block_offset,
    matrix_strides,
    shared_pointer,
    swizzle_bits,
    uniform,
)
from qgemm.planner.arch.sm90 import WGMMA_ROWS
from qgemm.planner.config.kernel import K_BLOCK_BYTES, K_BLOCKS, LINE_BYTES, OperandLoad

DSL_TYPES = {"bfloat16": cutlass.BFloat16, "float16": cutlass.Float16, "int8": cutlass.Int8}


class MmaTile(NamedTuple):
    first_row: Any
    rows: int
    first_column: int
    columns: int

    @property
    def strips(self) -> int:
        return self.rows // WGMMA_ROWS


def sides(context: Context) -> tuple[OperandLoad, OperandLoad]:
    """The operand that gives the instruction its rows, and the one that gives it its columns."""
    a, b = context.config.loads
    return (b, a) if context.config.swap_ab else (a, b)


def _first_address(context: Context, load: OperandLoad, first: Any) -> Any:
    return context.stage_address(load, 0) + first * (load.stage_bytes // load.extent)


def descriptor(load: OperandLoad, address: Any) -> Any:
    """The lower word of an operand's, which counts 16 bytes. It is for inline PTX."""
    return Int32(address & 0x3FFFF) >> 4 | matrix_strides(load)[0] >> 4 << 16


def declare_descriptor(name: str, load: OperandLoad, operand: int) -> str:
    """PTX that joins an operand of the instruction, the lower word, to the constant upper one."""
    upper = -swizzle_bits(load.box) % 4 << 30 | matrix_strides(load)[1] >> 4
    return f".reg .b64 {name}; mov.b64 {name}, {{${operand}, {upper}}};"


def settled(words: Sequence[Any]) -> list[Any]:
    """Keeps the compiler from computing these after the fence that must follow them."""
    return assemble("", [Int32] * len(words), updating=words)


def multiply_fragments(
    context: Context,
    sums: Accumulator,
    strip: int,
    first_block: int,
    fragments: Sequence[Sequence[Any]],
    columns: Any,
    overwrite: bool,
) -> None:
    """One group of instructions: B's fragments by the stage of A whose descriptor is `columns`."""
    load, count = context.config.loads[0], sums.columns // 2
    a, b = (operand.staged for operand in context.desc.arithmetic.operands)
    name = f"m64n{sums.columns}k{8 * K_BLOCK_BYTES // a.bits}.{'s32' if a.integer else 'f32'}"
    options = ", 1, 1" * (not a.integer) + f", {int(not load.k_major)}" * (a.bits == 16)
    warpgroup.fence()
    for block, fragment in enumerate(fragments, first_block):
        text = (
            f"{{ {declare_descriptor('columns', load, count + 4)} "
            f"wgmma.mma_async.sync.aligned.{name}.{b.ptx}.{a.ptx} "
            f"{registers(0, count)}, {registers(count, 4)}, columns, "
            f"{int(block > 0 or not overwrite)}{options}; }}"
        )
        operands = *fragment, columns + (block_offset(load, block) >> 4)
        sums.put(
            strip, 0, assemble(text, [sums.dtype] * count, *operands, updating=sums.get(strip))
        )
    warpgroup.commit_group()


class Wgmma:
    def __init__(self, context: Context, mma_tile: MmaTile) -> None:
        self._context, self._columns, self._loads = context, mma_tile.columns, sides(context)
        self._element = DSL_TYPES[context.desc.arithmetic.a.staged.name]  # and b's
        mma = self._instruction()
        thread = mma.get_slice(0)
        self._a = mma.make_fragment_A(thread.partition_A(self._staged(0, *mma_tile[:2])))
        self._b = mma.make_fragment_B(thread.partition_B(self._staged(1, *mma_tile[2:])))

    def _instruction(self) -> Any:
        majors = (OperandMajorMode.K if f.k_major else OperandMajorMode.MN for f in self._loads)
        sums = sum_type(self._context.desc)
        return hopper_helpers.make_trivial_tiled_mma(
            self._element, self._element, *majors, sums, (1, 1, 1), (WGMMA_ROWS, self._columns)
        )

    def _staged(self, side: int, first: Any, extent: int) -> Any:
        """Rows or columns of an operand, as (M or N, K, stage), where its boxes put them."""
        config = self._context.config
        load, depth = self._loads[side], config.tile[2]
        length = load.box.length
        layout = cute.make_layout(
            (extent if load.k_major else (length, extent // length), depth, config.stages),
            stride=(
                *((depth, 1) if load.k_major else ((1, length * depth), length)),
                load.extent * depth,
            ),
        )
        pointer = shared_pointer(self._element, _first_address(self._context, load, first), 1024)
        swizzle = cute.make_swizzle(swizzle_bits(load.box), 4, 3)
        return cute.make_tensor(cute.recast_ptr(pointer, swizzle), layout)

    def issue(self, sums: Accumulator, stage: Any, overwrite: bool) -> None:
        mma = self._instruction()
        warpgroup.fence()
        for block in range(K_BLOCKS):
            mma.set(warpgroup.Field.ACCUMULATE, block > 0 or not overwrite)
            at = (None, None, block, stage)
            cute.gemm(mma, sums.registers, self._a[at], self._b[at], sums.registers)
        warpgroup.commit_group()


class InlineWgmma:
    """The same in inline PTX, for TF32, which the DSL lacks, and FP8. Both are always K-major.

    A promoting loop waits out every instruction before a stage's first WGMMA, so each descriptor is
    one addition from a value that is held.
    """

    def __init__(self, context: Context, mma_tile: MmaTile) -> None:
        self._mma_tile, self._loads = mma_tile, sides(context)
        pairs = zip(self._loads, (mma_tile.first_row, mma_tile.first_column), strict=True)
        self._descriptors = [
            uniform(descriptor(load, _first_address(context, load, first))) for load, first in pairs
        ]
        types = ".".join(context.desc.arithmetic.operand(f.name).staged.ptx for f in self._loads)
        depth = context.config.tile[2] // K_BLOCKS
        self._name = f"wgmma.mma_async.sync.aligned.m64n{mma_tile.columns}k{depth}.f32.{types}"

    def issue(self, sums: Accumulator, stage: Any, overwrite: bool) -> None:
        count, (rows, columns) = self._mma_tile.columns // 2, self._loads
        a, b = (
            first + stage * (load.stage_bytes >> 4)
            for first, load in zip(self._descriptors, self._loads, strict=True)
        )
        declared = declare_descriptor("a", rows, count)
        declared += declare_descriptor("b", columns, count + 1)
        warpgroup.fence()
        for block in range(K_BLOCKS):
            adds = int(block > 0 or not overwrite)
            text = f"{{ {declared} {self._name} {registers(0, count)}, a, b, {adds}, 1, 1; }}"
            along_k = block_offset(rows, block)
            for strip in range(self._mma_tile.strips):
                down = strip * WGMMA_ROWS * LINE_BYTES
                operands = a + ((down + along_k) >> 4), b + (along_k >> 4)
                sums.put(
                    strip, 0, assemble(text, [Float32] * count, *operands, updating=sums.get(strip))
                )
        warpgroup.commit_group()
