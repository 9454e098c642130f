"""The device code of the random operations. `frontend/ir/random_bits.py` says what they mean."""

from typing import Any

from cutlass import Float32, Int32, Int64

from qgemm.backends.common.dsl.flow import select
from qgemm.backends.common.dsl.ptx import assemble
from qgemm.frontend.ir.random_bits import (
    BELOW_ONE,
    COLUMN_ROUNDS,
    COLUMN_SHIFT,
    COLUMN_STEP,
    KEY_ROUNDS,
    KEY_STEP,
)


def _xorshift(x: Any, distance: int) -> Any:
    return x ^ assemble(f"shr.u{x.width} $0, $1, {distance};", [type(x)], x, pure=True)[0]


def _multiply_add(x: Any, multiplier: int, addend: Any = None) -> Any:
    """In PTX, where overflow is sure to wrap."""
    if addend is None:
        return assemble(f"mul.lo.s{x.width} $0, $1, {multiplier};", [type(x)], x, pure=True)[0]
    text = f"mad.lo.s{x.width} $0, $1, {multiplier}, $2;"
    return assemble(text, [type(x)], x, addend, pure=True)[0]


def _scramble(x: Any, rounds: tuple[tuple[int, int], ...]) -> Any:
    for distance, multiplier in rounds:
        x = _xorshift(x, distance) if distance else x
        x = _multiply_add(x, multiplier) if multiplier != 1 else x
    return x


def row_key(seed: Any, group: Any, row: Any) -> Any:
    stepped = assemble(f"add.s64 $0, $1, {KEY_STEP};", [Int64], Int64(seed), pure=True)[0]
    place = (Int64(group) << 32) + Int64(row)
    return _scramble(_multiply_add(place, KEY_STEP, _scramble(stepped, KEY_ROUNDS)), KEY_ROUNDS)


def random_bits(key: Any, column: Any) -> Any:
    low, high = assemble("mov.b64 {$0, $1}, $2;", [Int32] * 2, Int64(key), pure=True)
    x = _multiply_add(Int32(column), COLUMN_STEP, low)
    return _scramble(_xorshift(x, COLUMN_SHIFT) ^ high, COLUMN_ROUNDS)


def uniform(bits: Any) -> Any:
    whole = assemble("cvt.rn.f32.u32 $0, $1;", [Float32], Int32(bits) | 1, pure=True)[0]
    operands = whole * 2.0**-32, Float32(BELOW_ONE)
    return assemble("min.f32 $0, $1, $2;", [Float32], *operands, pure=True)[0]


def round_randomly(x: Any, bits: Any, mask: Any) -> Any:
    word = (x.bitcast(Int32) + (Int32(bits) & mask)) & (mask ^ -1)
    return select(x == x, word.bitcast(Float32), x)
