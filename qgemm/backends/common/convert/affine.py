"""`(codes - zero) * scale` on two codes at a time, rounded once, as the fp32 prologue would be.

Decoding a code in the mantissa of a 16-bit float follows FasterTransformer and Marlin.
"""

from typing import Any

from cutlass import Int32

from qgemm.backends.common.convert.dequantize import times
from qgemm.backends.common.convert.prologue import Stretch
from qgemm.backends.common.dsl import codec, ptx

_BOTH_HALVES = 0x10001


def side_by_side(neighbours: Any, bits: int) -> Any:
    """From a word that holds only two codes to one with a code at the bottom of each half."""
    return neighbours * (1 + (1 << 16 - bits))


def affine_pair(stretch: Stretch, line: int, offset: int, codes: Any) -> Any:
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
    and_or = "lop3.b32 $0, $1, $2, $3, 0xEA;"
    values = ptx.assemble(and_or, [Int32], codes, Int32(mask), Int32(bases), pure=True)[0]
    if (constant := form.constant_zero(prologue.program)) is not None:
        values = paired("sub", values, bases + constant * _BOTH_HALVES)
    else:
        assert form.zero is not None
        zero = stretch.value(form.zero, line, offset)
        if base < 256 and desc.dtype_of(nodes[form.zero]) == "uint8":  # their sum would be rounded
            values = paired("sub", paired("sub", values, bases), twice(zero))
        else:
            values = paired("sub", values, twice(zero + base))
    scale = stretch.value(form.scale, line, offset)
    if desc.dtype_of(nodes[form.scale]) == target.name:
        return times(values, twice(scale), target)
    rest = twice(scale - codec.round_to(scale, target.name))
    return paired("fma", values, twice(scale), times(values, rest, target))
