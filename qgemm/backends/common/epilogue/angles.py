"""Brings any fp32 angle into the range where the hardware's sine and cosine are accurate.

This is Payne and Hanek's reduction. The library's version branches and indexes a table in local
memory, which an epilogue would repeat for each of a thread's elements.
"""

import math
from typing import Any

from cutlass import Float32, Int32

from qgemm.backends.common.dsl.flow import select
from qgemm.backends.common.dsl.ptx import assemble
from qgemm.frontend.ir.random_bits import signed

# 2**168 / (2 pi). Shifted right by 254 less an angle's biased exponent, its low 64 bits are the
# fraction of a turn in one unit of that angle's last place.
TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F
_WORDS = [signed(TURNS_PER_RADIAN >> 32 * i, 32) for i in range(6)]


def _integer(name: str, *operands: Any) -> Any:
    text = f"{name} $0, " + ", ".join(f"${i + 1}" for i in range(len(operands))) + ";"
    return assemble(text, [Int32], *operands, pure=True)[0]


def within_half_a_turn(x: Any) -> Any:
    """Angles below 1, infinities and NaN stay as they are."""
    word = x.bitcast(Int32)
    distance = 254 - ((word >> 23) & 0xFF)
    words: list[Any] = _WORDS
    for skipped in (2, 1):
        skips = (distance & 32 * skipped) != 0
        words = [select(skips, x, y) for x, y in zip(words[skipped:], words, strict=False)]
    low, high = (_integer("shf.r.wrap.b32", *words[i : i + 2], distance) for i in (0, 1))
    mantissa = (word & 0x7FFFFF) | 0x800000
    turns = _integer("mad.lo.s32", mantissa, high, _integer("mul.hi.u32", mantissa, low))
    angle = Float32(turns) * (2 * math.pi / 2**32)
    return select((distance & -128) == 0, select(word < 0, -angle, angle), x)
