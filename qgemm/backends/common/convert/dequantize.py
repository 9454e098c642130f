"""From narrow elements to 16-bit ones, in registers, a run of 16 at a time.

An element times an MX or NVFP4 scale has at most six significant bits, so this is exact wherever
the 16-bit type has the range.
"""

from collections.abc import Callable
from typing import Any

import torch
from cutlass import Float32, Int32, cute

from qgemm.backends.common.dsl import codec
from qgemm.backends.common.dsl.flow import select
from qgemm.backends.common.dsl.ptx import Words, assemble
from qgemm.frontend.formats.elements import Element, Minifloat
from qgemm.frontend.formats.scale_kinds import ScaleKind

RUN = 16


def signed(word: int) -> int:
    return word - (word >> 31 << 32)


def permute(low: Any, high: Any, picks: Any) -> Any:
    return Int32(cute.arch.prmt(Int32(low), Int32(high), Int32(picks)))


def lop3(x: Any, y: Any, z: int, function: Callable[[int, int, int], int]) -> Any:
    """Any bitwise function in one instruction. With two constants, ptxas would take two."""
    words = (Int32(signed(word) if isinstance(word, int) else word) for word in (x, y, z))
    text = f"lop3.b32 $0, $1, $2, $3, {function(0xF0, 0xCC, 0xAA) & 0xFF};"
    return assemble(text, [Int32], *words, pure=True)[0]


def times(x: Any, y: Any, element: Element) -> Any:
    """Multiplies two words, each a pair of 16-bit numbers."""
    return assemble(f"mul.rn.{element.ptx}x2 $0, $1, $2;", [Int32], x, y, pure=True)[0]


def fp4_factor(target: Element) -> Any:
    """2**(bias - 1), twice in a word: by so much, an FP4 code's bits are too small in `target`."""
    return Int32((2 * target.bias - 1 << target.mantissa_bits) * 0x10001)


def tiny_ordered_pair(word: Any, index: int, target: Element) -> Any:
    """One of the four pairs in a word of `MinifloatInFragments`, over `fp4_factor`."""
    if index == 3:
        word = (word & 0x001B001B) * (1 << 3 | 1 << 8 | 1 << 14)
    elif index:
        word = assemble(f"shf.r.wrap.b32 $0, $1, $1, {3 * index};", [Int32], word, pure=True)[0]
    pair = word & signed(0x81C081C0)
    return pair if target.exponent_bits == 8 else pair * (1 | 1 << 3) & signed(0x8E008E00)


def _fp8_floats(word: Any, element: Element) -> list[Any]:
    convert = f"cvt.rn.f16x2.{element.ptx}x2"
    text = f"{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $2; {convert} $0, h0; {convert} $1, h1; }}"
    return codec.unpack(assemble(text, [Int32] * 2, word, pure=True), "float16", 4)


def decode_scale(byte: Any, kind: ScaleKind) -> Any:
    if not kind.power_of_two:
        return _fp8_floats(byte, kind.type)[0]
    # The two ends need a mantissa bit: 2**-127 is subnormal, and 255 is NaN.
    return ((byte << 23) | select((byte == 0) | (byte == 255), 1 << 22, 0)).bitcast(Float32)


def dequantize(words: Words, run: int, element: Element, target: Element, scale: Any) -> list[Any]:
    """One run of those in `words`, as eight words of `target` pairs. `scale` may be None."""
    count = RUN * element.bits // 32
    own = words[run * count : (run + 1) * count]
    if element.run > 1:
        tiny = (tiny_ordered_pair(word, 2 * run + i, target) for i in (0, 1) for word in words)
        pairs = [times(pair, fp4_factor(target), target) for pair in tiny]
    elif isinstance(element, Minifloat) and element.bits == 4:
        pairs = _look_up_fp4(own, element, target)
    else:
        return codec.pack(decode_run(own, element, scale), target.name)
    if scale is None:
        return pairs
    (both,) = codec.pack([scale, scale], target.name)
    return [times(pair, both, target) for pair in pairs]


def decode_run(words: Words, element: Element, scale: Any = None) -> list[Any]:
    """As fp32."""
    if element.bits == 6:
        x, y, z = words
        words = [x, permute(x, y, 0x0543), permute(y, z, 0x0432), z >> 8]
    elif element.bits == 4:
        words = [half for word in words for half in (word, word >> 16)]
    return [value for word in words for value in decode_four(word, element, scale)]


def decode_four(word: Any, element: Element, scale: Any = None) -> list[Any]:
    """The four elements in a word's lowest bits, as fp32, times any `scale`."""
    if isinstance(element, Minifloat):  # with its sign moved to the top, a code is one of FP8
        bits = element.bits
        spread = ((word << (8 - bits) * i) & ((1 << bits) - 1 << 8 * i) for i in (1, 2, 3))
        codes = sum(spread, word & (1 << bits) - 1) << (6 - bits)
        word = (codes & 0x1F1F1F1F) | ((codes & 0x20202020) << 2)
        factor, element = 2.0 ** (element.carrier.bias - element.bias), element.carrier
        scale = factor if scale is None else scale * factor
    if element.integer:
        values = [Float32(value) for value in codec.unpack([word], element.name, 4)]
    else:
        values = _fp8_floats(word, element)
    return values if scale is None else [value * scale for value in values]


def _byte_tables(element: Minifloat, target: Element) -> list[tuple[int, int]]:
    """The low bytes of FP4's eight magnitudes, and the high ones, each as two words."""
    pairs = torch.tensor(element.magnitudes, dtype=target.dtype, device="cpu")
    tables = pairs.view(torch.uint8).view(8, 2).T.contiguous().view(torch.int32)
    return [(first, second) for first, second in tables.tolist()]


def _look_up_fp4(words: Words, element: Minifloat, target: Element) -> list[Any]:
    """`prmt` looks four nibbles up at once, and copies a byte's sign for a nibble's top bit."""
    (lows, highs), signs, pairs = _byte_tables(element, target), signed(0x80808080), []
    for word in words:
        sizes = word & 0x77777777
        for codes, picks in ((word, sizes), (word >> 16, sizes >> 16)):
            negative = (permute(signs, signs, codes) << 1) & signs
            low, high = permute(*lows, picks), permute(*highs, picks) | negative
            pairs += [permute(low, high, 0x5140), permute(low, high, 0x7362)]
    return pairs
