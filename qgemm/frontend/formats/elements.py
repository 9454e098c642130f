"""Narrow element formats, in plain torch: their values, their rounding and their packing."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from qgemm.frontend.formats import dtypes


class Minifloat(NamedTuple):
    """A format of the OCP microscaling specification with no infinity and no NaN."""

    exponent_bits: int
    mantissa_bits: int

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent_bits - 1) - 1


PACKED = {"e2m1": Minifloat(2, 1), "e2m3": Minifloat(2, 3), "e3m2": Minifloat(3, 2)}
_E4M3 = Minifloat(4, 3)  # apart from its NaN
FP8 = ("float8_e4m3fn", "float8_e5m2")
NARROW_FLOATS = (*FP8, *PACKED)
NARROW = (*NARROW_FLOATS, "int8")
LARGEST = {
    "float8_e4m3fn": 448.0,
    "float8_e5m2": 57344.0,
    "e2m1": 6.0,
    "e2m3": 7.5,
    "e3m2": 28.0,
    "int8": 127.0,
}
FP4_PAIRS = "float4_e2m1fn_x2"


def bits_of(element: str) -> int:
    return PACKED[element].bits if element in PACKED else 8 * dtypes.size_of(element)


def format_named(dtype: object) -> str | None:
    """A narrow format, from a torch dtype or from a name such as "e4m3" or "e2m1"."""
    name = dtypes.name_of(dtype) if isinstance(dtype, torch.dtype) else dtype
    aliases = {"e4m3": FP8[0], "e5m2": FP8[1], FP4_PAIRS: "e2m1"}
    name = aliases.get(name, name) if isinstance(name, str) else None
    return name if name in NARROW else None


def unpack(packed: Tensor, element: str) -> Tensor:
    """One code to a byte, from bytes packed along the last dimension, lowest bits first."""
    data = packed.view(torch.uint8)
    if PACKED[element].bits == 4:
        return torch.stack([data & 15, data >> 4], -1).flatten(-2)
    x, y, z = data.unflatten(-1, (data.shape[-1] // 3, 3)).unbind(-1)
    return torch.stack([x, x >> 6 | y << 2, y >> 4 | z << 4, z >> 2], -1).flatten(-2) & 63


def pack(codes: Tensor, element: str) -> Tensor:
    if PACKED[element].bits == 4:
        return codes[..., 0::2] | codes[..., 1::2] << 4
    w, x, y, z = codes.unflatten(-1, (codes.shape[-1] // 4, 4)).unbind(-1)
    return torch.stack([w | x << 6, x >> 2 | y << 4, y >> 4 | z << 2], -1).flatten(-2)


@cache
def magnitudes(element: str) -> tuple[float, ...]:
    """The value of each code whose sign bit is clear."""
    layout = PACKED[element]
    fields = (divmod(code, 1 << layout.mantissa_bits) for code in range(1 << layout.bits - 1))
    return tuple(
        (min(exponent, 1) + mantissa / (1 << layout.mantissa_bits))
        * 2.0 ** (max(exponent, 1) - layout.bias)
        for exponent, mantissa in fields
    )


def decode(stored: Tensor, element: str) -> Tensor:
    """To fp32, with K last."""
    if element not in PACKED:
        return stored.float()
    # A code's fields fit in e4m3's, with another bias. A table would need a copy from the host.
    layout, codes = PACKED[element], unpack(stored, element)
    sign = codes >> layout.bits - 1 << 7
    size = (codes & (1 << layout.bits - 1) - 1) << _E4M3.mantissa_bits - layout.mantissa_bits
    return (sign | size).view(torch.float8_e4m3fn).float() * 2.0 ** (_E4M3.bias - layout.bias)


def encode(values: Tensor, element: str) -> Tensor:
    """Rounds fp32 to nearest even and saturates, with K last. Without a NaN, NaN becomes zero."""
    values = values.clamp(-LARGEST[element], LARGEST[element])
    if element in FP8:
        return values.to(dtypes.from_name(element))
    values = values.nan_to_num(0.0)
    if element == "int8":
        return values.round().to(torch.int8)
    layout, size = PACKED[element], values.abs()
    # Codes count steps, and the step doubles with each binade above the subnormal ones.
    binade = ((size.view(torch.int32) >> 23) - 128 + layout.bias).clamp(min=0)
    steps = torch.ldexp(size, layout.bias - 1 + layout.mantissa_bits - binade).round().int()
    codes = steps + (binade << layout.mantissa_bits) + (values.signbit().int() << layout.bits - 1)
    return pack(codes.to(torch.uint8), element)


def decode_e8m0(stored: Tensor) -> Tensor:
    """Byte b is 2**(b - 127), and 255 is NaN."""
    return stored.view(torch.float8_e8m0fnu).float()
