"""`(codes - zero) * scale` on two codes at a time, rounded once, as the fp32 prologue would be.

Decoding a code in the mantissa of a 16-bit float follows FasterTransformer and Marlin.
"""

from typing import Any

import torch
from cutlass import Int32

from qgemm.backends.common.convert.dequantize import lop3, times
from qgemm.backends.common.convert.prologue import Stretch
from qgemm.backends.common.dsl import codec, ptx
from qgemm.backends.common.epilogue.maths import OPERATIONS
from qgemm.frontend.formats.elements import BF16

_BOTH_HALVES = 0x10001
SHRINKAGE = 2.0**8  # lets a scale under 8, over a subnormal step, fit in bf16
_SUBNORMAL_STEP = 2.0**-133  # of bf16


def side_by_side(neighbours: Any, bits: int) -> Any:
    """From a word that holds only two codes to one with a code at the bottom of each half."""
    return neighbours * (1 + (1 << 16 - bits))


def affine_pair(stretch: Stretch, line: int, offset: int, codes: Any, factor: float = 1) -> Any:
    """`codes` has one at the bottom of each half, and anything above it."""
    prologue = stretch.prologue
    desc, target, nodes = prologue.arguments.desc, prologue.operand.staged, prologue.program.nodes
    form = desc.packed_affine
    assert form is not None

    def twice(value: Any) -> Any:
        return codec.pack([value, value], target.name)[0]

    def paired(name: str, *operands: Any) -> Any:
        text = f"{name}.rn.{target.ptx}x2 $0, " + ", ".join(
            f"${i + 1}" for i in range(len(operands))
        )
        return ptx.assemble(text + ";", [Int32], *map(Int32, operands), pure=True)[0]

    # From 2**mantissa_bits up, a float's lowest bits count ones.
    base = 1 << target.mantissa_bits
    bases = (target.bias + target.mantissa_bits << target.mantissa_bits) * _BOTH_HALVES
    mask = ((1 << prologue.operand.bits) - 1) * _BOTH_HALVES
    values = lop3(codes, mask, bases, lambda x, mask, bases: x & mask | bases)
    if (constant := form.constant_zero(prologue.program)) is not None:
        values = paired("sub", values, bases + constant * _BOTH_HALVES)
    else:
        assert form.zero is not None
        zero = stretch.value(form.zero, line, offset)
        if base < 256 and desc.dtype_of(nodes[form.zero]) == "uint8":  # their sum would be rounded
            values = paired("sub", paired("sub", values, bases), twice(zero))
        else:
            values = paired("sub", values, twice(zero + base))
    scale = stretch.value(form.scale, line, offset) * factor
    if desc.dtype_of(nodes[form.scale]) == target.name:
        return times(values, twice(scale), target)
    rest = twice(scale - codec.round_to(scale, target.name))
    return paired("fma", values, twice(scale), times(values, rest, target))


def shrunk_pair(stretch: Stretch, line: int, offset: int, word: Any) -> Any:
    """Of a word in the fragments' order, over SHRINKAGE."""
    return affine_pair(stretch, line, offset, word >> offset % 32 // 2, 1 / SHRINKAGE)


def is_small(scale: Any) -> Any:
    """Whether `subnormal_pair` has the range for it."""
    return OPERATIONS["abs"](scale) < 2.0**128 * _SUBNORMAL_STEP * SHRINKAGE


def subnormal_pair(stretch: Stretch, line: int, offset: int, word: Any) -> Any:
    """The same in one FMA. Either nibble of a byte is, as it lies, a bf16 that counts subnormal
    steps, and the zero point of 8 times a scale is exact."""
    form = stretch.prologue.arguments.desc.packed_affine
    byte, nibble = divmod(offset % 32 // 8, 2)
    assert form is not None
    (scale,) = codec.pack([stretch.value(form.scale, line, offset)] * 2, BF16.name)
    slope, intercept = (
        times(scale, Int32(_twice(x / SHRINKAGE)), BF16)
        for x in (16.0**-nibble / _SUBNORMAL_STEP, -8)
    )
    codes = word >> 8 * byte & 0x000F000F << 4 * nibble
    text = "fma.rn.bf16x2 $0, $1, $2, $3;"
    return ptx.assemble(text, [Int32], codes, slope, intercept, pure=True)[0]


def _twice(value: float) -> int:
    return int(torch.tensor([value] * 2, dtype=torch.bfloat16, device="cpu").view(torch.int32))
