"""What the random operations mean. The backends' `epilogue/random_bits.py` gives the same bits.

The seed, the group and the row make a 64-bit key, by two steps of SplitMix64 (Steele, Lea and
Flood). A kernel does that once for each row. An element then costs only a keyed 32-bit hash of its
column, whose multipliers are from Chris Wellons's hash prospector.
"""

import torch
from torch import Tensor


def signed(value: int, bits: int = 64) -> int:
    """The two's-complement number with these low bits."""
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


# A step is odd, and near the golden ratio. A round is an xorshift and then a multiplier.
KEY_STEP = signed(0x9E3779B97F4A7C15)
KEY_ROUNDS = ((30, signed(0xBF58476D1CE4E5B9)), (27, signed(0x94D049BB133111EB)), (31, 1))
COLUMN_STEP, COLUMN_SHIFT = signed(0x9E3779B9, 32), 16
COLUMN_ROUNDS = ((0, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))
BELOW_ONE = 1 - 2**-24


def _xorshift(x: Tensor, distance: int) -> Tensor:
    """torch shifts signed numbers only, so the copies of the sign are masked off."""
    kept = 8 * x.element_size() - distance
    return x ^ ((x >> distance) & (2**kept - 1))


def _scramble(x: Tensor, rounds: tuple[tuple[int, int], ...]) -> Tensor:
    for distance, multiplier in rounds:
        x = (_xorshift(x, distance) if distance else x) * multiplier
    return x


def row_key(seed: Tensor, group: Tensor, row: Tensor) -> Tensor:
    start = _scramble(seed + KEY_STEP, KEY_ROUNDS)
    return _scramble(start + ((group << 32) + row) * KEY_STEP, KEY_ROUNDS)


def random_bits(key: Tensor, column: Tensor) -> Tensor:
    """32 bits, as a signed number."""
    x = column.int() * COLUMN_STEP + key.int()
    return _scramble(_xorshift(x, COLUMN_SHIFT) ^ (key >> 32).int(), COLUMN_ROUNDS).long()


def uniform(bits: Tensor) -> Tensor:
    """Small results keep 31 bits of resolution, which the tail of a softmax needs."""
    return (((bits & 0xFFFFFFFF) | 1).float() * 2**-32).clamp(max=BELOW_ONE)


def round_randomly(x: Tensor, bits: Tensor, mask: Tensor) -> Tensor:
    """Adds random bits to the low bits of an fp32 that `mask` names, and then clears those."""
    value = x.detach()
    word = value.float().view(torch.int32)
    rounded = ((word + (bits & mask).int()) & ~mask.int()).view(torch.float32)
    rounded = torch.where(value.isnan(), value, rounded)
    return rounded - torch.where(value.isfinite(), value - x, 0)  # as a cast, it passes gradients
