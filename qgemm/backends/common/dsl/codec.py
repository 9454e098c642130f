"""Between stored elements, packed in 32-bit words, and the values that an epilogue works on.

Floats work as Float32 and booleans as Boolean. Integers mean int64, but stay Int32 where they fit.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from qgemm.backends.common.dsl.flow import select
from qgemm.backends.common.dsl.ptx import Words, assemble
from qgemm.frontend.formats import dtypes

PAIR_TYPES = {"bfloat16": "bf16x2", "float16": "f16x2"}
# The working type, and the instructions that convert to it and from it.
_WIDE_TYPES = {
    "int64": (Int64, "mov.b64", "mov.b64"),
    "float64": (Float32, "cvt.rn.f32.f64", "cvt.f64.f32"),
}
_SPARE_BITS = {"int8": 24, "int16": 16, "int32": 0}  # of a signed integer in a word


def convert(value: Any, kind: dtypes.Kind) -> Any:
    if kind == "bool":
        return value if isinstance(value, Boolean) else value != 0
    if isinstance(value, Boolean):
        value = select(value, 1, 0)
    if kind == "float":
        return Float32(value)
    return Int64(value) if isinstance(value, Float32) else value


def unpack(words: Words, dtype: str, count: int = 1) -> list[Any]:
    size = dtypes.BYTES[dtype]
    if size == 8:
        kind, load, _ = _WIDE_TYPES[dtype]
        text = f"{{ .reg .b64 x; mov.b64 x, {{$1, $2}}; {load} $0, x; }}"
        halves = (words[2 * i : 2 * i + 2] for i in range(count))
        return [assemble(text, [kind], low, high, pure=True)[0] for low, high in halves]
    return [_element(words[i * size // 4], i * size % 4 * 8, dtype) for i in range(count)]


def _element(word: Any, bit: int, dtype: str) -> Any:
    if dtype == "float32":
        return word.bitcast(Float32)
    if dtype == "bfloat16":
        return (word & -0x10000 if bit else word << 16).bitcast(Float32)
    if dtype == "float16":
        text = f"{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{bit // 16}; }}"
        return assemble(text, [Float32], word, pure=True)[0]
    if dtype in ("uint8", "bool"):
        return convert((word >> bit) & 0xFF, dtypes.kind_of(dtype))
    spare = _SPARE_BITS[dtype]
    return (word << (spare - bit)) >> spare


def pack(values: Sequence[Any], dtype: str) -> list[Any]:
    """Rounds values to `dtype`, as torch's `.to` does."""
    size = dtypes.BYTES[dtype]
    values = [convert(value, dtypes.kind_of(dtype)) for value in values]
    if dtype in PAIR_TYPES:
        text = f"cvt.rn.{PAIR_TYPES[dtype]}.f32 $0, $2, $1;"
        pairs = zip(values[::2], [*values[1::2], values[-1]], strict=False)
        return [assemble(text, [Int32], low, high, pure=True)[0] for low, high in pairs]
    if dtype == "float32":
        return [value.bitcast(Int32) for value in values]
    if size == 8:
        kind, _, store = _WIDE_TYPES[dtype]
        text = f"{{ .reg .b64 x; {store} x, $2; mov.b64 {{$0, $1}}, x; }}"
        wide = [kind(value) for value in values]
        return [word for value in wide for word in assemble(text, [Int32] * 2, value, pure=True)]
    assert dtype not in dtypes.FLOATS, dtype
    integers = [Int32(convert(value, "int")) for value in values]
    if size == 4:
        return integers
    words = [Int32(0)] * -(-len(values) * size // 4)
    for i, integer in enumerate(integers):
        words[i * size // 4] |= (integer & (256**size - 1)) << (i * size % 4 * 8)
    return words


def round_to(value: Any, dtype: str) -> Any:
    if dtype in ("float32", "int64", "bool"):
        return convert(value, dtypes.kind_of(dtype))
    return unpack(pack([value], dtype), dtype)[0]
