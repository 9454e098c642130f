"""The bit fields that describe a tcgen05 instruction and its operands, from the PTX manual."""

from typing import Any

from cutlass import Int64

from qgemm.backends.common.dsl.ptx import BLOCK_SCALED_KINDS
from qgemm.backends.common.smem import matrix_strides, swizzle_bits
from qgemm.lowering.arithmetic import Arithmetic
from qgemm.planner.config.kernel import KernelConfig, OperandLoad

# Each type's kind of instruction when it has no block scales, and its code in a descriptor.
_TYPES = {
    "f16": ("f16", 0), "bf16": ("f16", 1), "tf32": ("tf32", 2), "s8": ("i8", 1),
    "e4m3": ("f8f6f4", 0), "e5m2": ("f8f6f4", 1),
    "e2m3": ("f8f6f4", 3), "e3m2": ("f8f6f4", 4), "e2m1": ("f8f6f4", 5),
}  # fmt: skip
_PACKED_FP4 = 1  # its code in the kinds that take nothing else
_SWIZZLES = (0, 6, 4, 2)  # none, 32, 64 and 128 bytes


def kind(arithmetic: Arithmetic) -> str:
    if not arithmetic.block_scaled:
        return _TYPES[arithmetic.a.staged.ptx][0]
    block = arithmetic.a.scale.block
    return f"{BLOCK_SCALED_KINDS[arithmetic.staged_bits, block]}.block_scale.block{block}"


def instruction(config: KernelConfig, scale_byte: int = 0) -> int:
    arithmetic = config.desc.arithmetic
    (m, n), (a, b) = config.in_mma_order(config.tiling.tile), config.in_mma_order(config.loads)
    a_type, b_type = (
        _PACKED_FP4 if arithmetic.staged_bits == 4 else _TYPES[x.staged.ptx][1]
        for x in config.in_mma_order(arithmetic.operands)
    )
    fields = {7: a_type, 10: b_type, 15: not a.k_major, 16: not b.k_major, 17: n >> 3, 24: m >> 4}
    if arithmetic.block_scaled:
        fields |= {4: scale_byte, 23: arithmetic.a.scale.power_of_two, 29: scale_byte}
    else:
        fields[4] = 2 if arithmetic.a.staged.integer else 1  # the type of the sums
    return sum(value << bit for bit, value in fields.items())


def _matrix(address: Any, leading: int, stride: int, swizzle: int) -> Any:
    fields = swizzle << 61 | 1 << 46 | stride >> 4 << 32 | leading >> 4 << 16
    return Int64((address & 0x3FFFF) >> 4) + (fields - (fields >> 63 << 64))


def operand(load: OperandLoad, address: Any) -> Any:
    return _matrix(address, *matrix_strides(load), _SWIZZLES[swizzle_bits(load.box)])


def scale_tile(address: Any) -> Any:
    """32 lines of 16 bytes, one after another."""
    return _matrix(address, 0, 8 * 16, 0)
