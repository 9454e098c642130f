"""From fp32 to narrow codes and their scales: the device's form of `frontend.formats`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64

from qgemm.backends.common.convert.dequantize import decode_scale
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import larger, select
from qgemm.backends.common.epilogue.maths import OPERATIONS
from qgemm.backends.common.epilogue.reducers import max_of
from qgemm.frontend.formats.elements import FP32, Element, Minifloat
from qgemm.frontend.formats.quantizer import Quantizer
from qgemm.frontend.formats.scale_kinds import E8M0_NAN


class Scale(NamedTuple):
    stored: Any  # a word
    divisor: Any


def largest_magnitude(values: Sequence[Any]) -> Any:
    return max_of([OPERATIONS["abs"](value) for value in values])


def scale_for(largest: Any, quantizer: Quantizer, whole: Any = None) -> Scale:
    kind, element, rounding, _ = quantizer
    ratio = largest / element.largest
    if not kind.micro:
        return Scale(ratio.bitcast(Int32), ratio)
    if not kind.power_of_two:
        byte = encode(ratio / whole if kind.global_scale else ratio, kind.type)
        divisor = decode_scale(byte, kind)
        return Scale(byte, divisor * whole if kind.global_scale else divisor)
    if rounding == "floor":
        biased = (largest.bitcast(Int32) >> FP32.mantissa_bits) - int(math.log2(element.largest))
    else:
        biased = (ratio.bitcast(Int32) + (2**FP32.mantissa_bits - 1)) >> FP32.mantissa_bits
    byte = select(largest < math.inf, larger(biased, 0), E8M0_NAN)
    return Scale(byte, decode_scale(byte, kind))


class Divisor:
    """Divides many values by one scale, through its reciprocal. A scale of zero gives zeros."""

    def __init__(self, scale: Any, exact: bool) -> None:
        """Unless `exact`, a quotient may be two units off in fp32's last place."""
        is_zero, self._exact = scale == 0, exact
        is_extreme = is_zero | (scale == math.inf)
        # A power of two on both sides keeps the reciprocal and the remainders normal.
        shift = select(scale < 2.0**-40, 2.0**96, select(scale > 2.0**40, 2.0**-96, Float32(1)))
        self._shift = select(is_extreme, 0.0, shift)
        self._zero = select(is_zero, Float32(0), Int32(-(2**31)).bitcast(Float32))  # -0 keeps signs
        self._scale = select(is_extreme, 1.0, scale * shift)
        text = f"rcp.{'rn' if exact else 'approx.ftz'}.f32 $0, $1;"
        (self._reciprocal,) = ptx.assemble(text, [Float32], self._scale, pure=True)

    def quotient(self, value: Any) -> Any:
        """One step of correction rounds it correctly (Brisebarre, Muller and Raina, 2004)."""
        text = "{ .reg .f32 x, rest; fma.rn.f32 x, $1, $2, $3; mul.rn.f32 $0, x, $4; "
        if self._exact:
            text += "neg.f32 x, x; fma.rn.f32 rest, $0, $5, x; neg.f32 rest, rest; "
            text += "fma.rn.f32 $0, rest, $4, $0; "
        operands = Float32(value), self._shift, self._zero, self._reciprocal, self._scale
        return ptx.assemble(text + "}", [Float32], *operands, pure=True)[0]


def encode_pair(low: Any, high: Any, element: Element) -> Any:
    """Two codes, side by side."""
    if not _is_fp8(element):
        return encode(low, element) | encode(high, element) << element.bits
    convert = f"cvt.rn.satfinite.{element.ptx}x2.f32"
    text = f"{{ .reg .b16 pair; {convert} pair, $2, $1; cvt.u32.u16 $0, pair; }}"
    return ptx.assemble(text, [Int32], Float32(low), Float32(high), pure=True)[0]


def _is_fp8(element: Element) -> bool:
    return element.narrow_float and not element.packed


def encode(value: Any, element: Element) -> Any:
    if _is_fp8(element):
        return encode_pair(value, 0.0, element)
    value = select(OPERATIONS["ne"](value, value), 0.0, value)
    size = OPERATIONS["minimum"](OPERATIONS["abs"](value), Float32(element.largest))
    if element.integer:
        return select(value < 0, -_rounded(size), _rounded(size)) & (1 << element.bits) - 1
    assert isinstance(element, Minifloat)
    binade = larger((size.bitcast(Int32) >> FP32.mantissa_bits) - 128 + element.bias, 0)
    exponent = 126 + element.bias + element.mantissa_bits - binade
    per_unit = (exponent << FP32.mantissa_bits).bitcast(Float32)
    sign = (value.bitcast(Int32) >> (32 - element.bits)) & (1 << element.bits - 1)
    return _rounded(size * per_unit) + (binade << element.mantissa_bits) + sign


def _rounded(value: Any) -> Any:
    return ptx.assemble("cvt.rni.s32.f32 $0, $1;", [Int32], value, pure=True)[0]


def merge_bits(address: Any, bit: Any, word: Any) -> None:
    """Ors a word into zeroed memory, from any bit of an aligned line. Zeros touch nothing."""
    wide = (Int64(word) & 0xFFFFFFFF) << Int64(bit & 31)
    first = address + (Int64(bit) >> 5) * 4
    for offset, part in ((0, Int32(wide)), (4, Int32(wide >> 32))):
        ptx.assemble("@$2 red.global.or.b32 [$0], $1;", [], Int64(first + offset), part, part != 0)
