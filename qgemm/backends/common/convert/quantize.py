"""From fp32 to narrow codes and their scales: the device's form of `frontend.quantizer`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64

from qgemm.backends.common.convert.dequantize import FP8_NAMES, decode_scale
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import larger, select
from qgemm.backends.common.epilogue.maths import OPERATIONS, fold
from qgemm.frontend.formats import elements as formats
from qgemm.frontend.formats.quantizer import E8M0_NAN, MANTISSA_BITS, Quantizer


class Scale(NamedTuple):
    stored: Any  # a word
    divisor: Any


def largest_magnitude(values: Sequence[Any]) -> Any:
    return fold("max", [OPERATIONS["abs"](value) for value in values])


def scale_for(largest: Any, quantizer: Quantizer, whole: Any = None) -> Scale:
    ratio = largest / quantizer.largest
    if quantizer.kind == "nvfp4":
        byte = encode(ratio / whole, "float8_e4m3fn")
        return Scale(byte, decode_scale(byte, "nvfp4") * whole)
    if quantizer.kind != "mx":
        return Scale(ratio.bitcast(Int32), ratio)
    if quantizer.rounding == "floor":
        biased = (largest.bitcast(Int32) >> MANTISSA_BITS) - quantizer.largest_exponent
    else:
        biased = (ratio.bitcast(Int32) + (2**MANTISSA_BITS - 1)) >> MANTISSA_BITS
    byte = select(largest < math.inf, larger(biased, 0), E8M0_NAN)
    return Scale(byte, decode_scale(byte, "mx"))


def quantize_value(value: Any, scale: Scale, element: str, exact: bool) -> Any:
    """A value's code. Unless `exact`, the division may be two units off in fp32's last place."""
    quotient = value / scale.divisor if exact else OPERATIONS["div"](value, scale.divisor)
    return encode(select(scale.divisor == 0, 0.0, quotient), element)


def encode(value: Any, element: str) -> Any:
    if element in FP8_NAMES:
        convert = f"cvt.rn.satfinite.{FP8_NAMES[element]}x2.f32"
        text = f"{{ .reg .b16 pair; {convert} pair, 0f00000000, $1; cvt.u32.u16 $0, pair; }}"
        return ptx.assemble(text, [Int32], value, pure=True)[0]
    value = select(OPERATIONS["ne"](value, value), 0.0, value)
    size = OPERATIONS["minimum"](OPERATIONS["abs"](value), Float32(formats.LARGEST[element]))
    if element == "int8":
        return select(value < 0, -_rounded(size), _rounded(size)) & 0xFF
    layout = formats.PACKED[element]
    binade = larger((size.bitcast(Int32) >> MANTISSA_BITS) - 128 + layout.bias, 0)
    per_unit = ((126 + layout.bias + layout.mantissa_bits - binade) << MANTISSA_BITS).bitcast(
        Float32
    )
    sign = (value.bitcast(Int32) >> (32 - layout.bits)) & (1 << layout.bits - 1)
    return _rounded(size * per_unit) + (binade << layout.mantissa_bits) + sign


def _rounded(value: Any) -> Any:
    return ptx.assemble("cvt.rni.s32.f32 $0, $1;", [Int32], value, pure=True)[0]


def merge_bits(address: Any, bit: Any, word: Any) -> None:
    """Ors a word into zeroed memory, from any bit of an aligned line. Zeros touch nothing."""
    wide = (Int64(word) & 0xFFFFFFFF) << Int64(bit & 31)
    first = address + (Int64(bit) >> 5) * 4
    for offset, part in ((0, Int32(wide)), (4, Int32(wide >> 32))):
        ptx.assemble("@$2 red.global.or.b32 [$0], $1;", [], Int64(first + offset), part, part != 0)
