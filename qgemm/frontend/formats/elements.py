"""Element formats. Each is one record, with its values, rounding and packing in plain torch."""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from qgemm.frontend.formats import dtypes


@dataclass(frozen=True, eq=False, repr=False)
class Element:
    """A float for which torch has a dtype of the same name."""

    name: str
    bits: int
    exponent_bits: int
    mantissa_bits: int
    ptx: str = ""  # as the tensor cores' instructions spell it, if any take it
    largest: float = 0.0  # where quantising saturates; only narrow formats have it
    alias: str = ""
    packed_dtype: str = ""  # a torch dtype that holds it packed, beside uint8

    integer = packed = unsigned = False
    run = 1  # K is a multiple of it, where elements are stored out of order

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return element_named, (self.name,)

    @property
    def in_order(self) -> "Element":
        """The format of the same values, stored in the order of K."""
        return self

    @property
    def narrow(self) -> bool:
        return self.bits <= 8

    @property
    def narrow_float(self) -> bool:
        return self.narrow and not self.integer

    @property
    def decodes_in_fragments(self) -> bool:
        """Whether a thread has the code to decode its own fragment of an MMA operand."""
        return self.bits == 8 or (self.exponent_bits, self.mantissa_bits) == (2, 1)

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent_bits - 1) - 1

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.packed else dtypes.from_name(self.name)

    @property
    def stored_as(self) -> tuple[str, ...]:
        return tuple(filter(None, (dtypes.name_of(self.dtype), self.packed_dtype)))

    def unpack(self, stored: Tensor) -> Tensor:
        """One code to an entry, with K last."""
        return stored

    def pack(self, codes: Tensor) -> Tensor:
        return codes

    def decode(self, stored: Tensor) -> Tensor:
        """To fp32, with K last."""
        return stored.float()

    def encode(self, values: Tensor) -> Tensor:
        """Rounds fp32 to nearest even and saturates. Without a NaN, NaN becomes zero."""
        values = values.clamp(-self.largest, self.largest)
        return (values.nan_to_num(0.0).round() if self.integer else values).to(self.dtype)


class Integer(Element):
    integer = True


class Unsigned(Element):
    """Codes packed along K with the lowest bits first. A prologue gives them their meaning."""

    integer = packed = unsigned = True

    def position(self, k: int) -> int:
        """A code's lowest bit, counted from the start of its line."""
        return k * self.bits

    def unpack(self, stored: Tensor) -> Tensor:
        fields = [stored >> bit & (1 << self.bits) - 1 for bit in range(0, 8, self.bits)]
        return torch.stack(fields, -1).flatten(-2)

    def pack(self, codes: Tensor) -> Tensor:
        each = 8 // self.bits
        return reduce(operator.or_, (codes[..., i::each] << i * self.bits for i in range(each)))

    def decode(self, stored: Tensor) -> Tensor:
        return self.unpack(stored).float()


class UnsignedInFragments(Unsigned):
    """4-bit codes in the order of an MMA's fragments, so that `ldmatrix` deals them to the lanes.

    A run of 32 codes is four words. Word q holds codes 8i + 2q and 8i + 2q + 1 in its nibbles i and
    i + 4, so one shift and one mask put the pair in the halves of a register.
    """

    run = 32

    def position(self, k: int) -> int:
        return 4 * (k // 32 * 32 + k % 8 // 2 * 8 + k % 2 * 4 + k % 32 // 8)

    def unpack(self, stored: Tensor) -> Tensor:
        codes = super().unpack(stored)
        return codes.unflatten(-1, (codes.shape[-1] // self.run, 8, 4)).mT.flatten(-3)

    def pack(self, codes: Tensor) -> Tensor:
        runs = codes.unflatten(-1, (codes.shape[-1] // self.run, 4, 8))
        return super().pack(runs.mT.flatten(-3))


class Minifloat(Element):
    """An OCP float with no infinity and no NaN, packed along K with the lowest bits first."""

    packed = True

    @property
    def magnitudes(self) -> list[float]:
        """The value of each code whose sign bit is clear."""
        steps = 1 << self.mantissa_bits
        fields = (divmod(code, steps) for code in range(1 << self.bits - 1))
        return [(min(e, 1) + m / steps) * 2.0 ** (max(e, 1) - self.bias) for e, m in fields]

    @property
    def carrier(self) -> Element:
        """The FP8 format whose lowest five bits a code's magnitude fills, with another bias."""
        return {2: E4M3, 3: E5M2}[self.exponent_bits]

    def unpack(self, stored: Tensor) -> Tensor:
        data = stored.view(torch.uint8)
        if self.bits == 4:
            return torch.stack([data & 15, data >> 4], -1).flatten(-2)
        assert self.bits == 6
        x, y, z = data.unflatten(-1, (data.shape[-1] // 3, 3)).unbind(-1)
        return torch.stack([x, x >> 6 | y << 2, y >> 4 | z << 4, z >> 2], -1).flatten(-2) & 63

    def pack(self, codes: Tensor) -> Tensor:
        if self.bits == 4:
            return codes[..., 0::2] | codes[..., 1::2] << 4
        assert self.bits == 6
        w, x, y, z = codes.unflatten(-1, (codes.shape[-1] // 4, 4)).unbind(-1)
        return torch.stack([w | x << 6, x >> 2 | y << 4, y >> 4 | z << 2], -1).flatten(-2)

    def decode(self, stored: Tensor) -> Tensor:
        """Moves each code's fields into an e4m3. A table would need a copy from the host."""
        codes = self.unpack(stored)
        sign = codes >> self.bits - 1 << 7
        size = (codes & (1 << self.bits - 1) - 1) << E4M3.mantissa_bits - self.mantissa_bits
        return (sign | size).view(E4M3.dtype).float() * 2.0 ** (E4M3.bias - self.bias)

    def encode(self, values: Tensor) -> Tensor:
        values = values.clamp(-self.largest, self.largest).nan_to_num(0.0)
        size, sign = values.abs(), values.signbit().int() << self.bits - 1
        # Codes count steps, and the step doubles with each binade above the subnormal ones.
        binade = ((size.view(torch.int32) >> 23) - 128 + self.bias).clamp(min=0)
        steps = torch.ldexp(size, self.bias - 1 + self.mantissa_bits - binade).round().int()
        return self.pack((steps + (binade << self.mantissa_bits) + sign).to(torch.uint8))


class MinifloatInFragments(Minifloat):
    """FP4 in runs of 32, dealt to four words as `UnsignedInFragments` deals its codes.

    Within a word, rotating right by 3i puts pair i where bf16 has its sign and its three bits round
    the binary point. The fourth pair has the eight bits that this leaves, and one multiplication
    moves them there. Triton's MXFP4 layout for Hopper has a like idea.
    """

    run = 32

    @property
    def in_order(self) -> Element:
        return E2M1

    @staticmethod
    def _fields(slot: int) -> list[tuple[int, int, int]]:
        """Where a word keeps one of its codes: a bit of the code, of the word, and a mask."""
        pair, first = slot // 2, slot % 2 * 16
        if pair == 3:
            return [(0, first + 3, 3), (2, first, 3)]
        return [(0, first + 6 + 3 * pair, 7), (3, (first + 15 + 3 * pair) % 32, 1)]

    def unpack(self, stored: Tensor) -> Tensor:
        parts = stored.unflatten(-1, (stored.shape[-1] // 16, 4, 4)).int().unbind(-1)
        words = reduce(operator.or_, (part << 8 * i for i, part in enumerate(parts)))
        codes = [
            reduce(operator.or_, ((words >> at & mask) << bit for bit, at, mask in self._fields(i)))
            for i in range(8)
        ]
        by_word = torch.stack([code.to(torch.uint8) for code in codes], -1).unflatten(-1, (4, 2))
        return by_word.transpose(-3, -2).flatten(-4)

    def pack(self, codes: Tensor) -> Tensor:
        runs = codes.unflatten(-1, (codes.shape[-1] // self.run, 4, 4, 2))
        fields = (
            (runs[..., slot // 2, :, slot % 2] >> bit & mask).int() << at
            for slot in range(8)
            for bit, at, mask in self._fields(slot)
        )
        return reduce(operator.or_, fields).flatten(-2).contiguous().view(torch.uint8)


_ENTRIES = (
    BF16 := Element("bfloat16", 16, 8, 7, "bf16"),
    Element("float16", 16, 5, 10, "f16"),
    FP32 := Element("float32", 32, 8, 23, "tf32"),
    Element("float64", 64, 11, 52),
    E4M3 := Element("float8_e4m3fn", 8, 4, 3, "e4m3", 448.0, alias="e4m3"),
    E5M2 := Element("float8_e5m2", 8, 5, 2, "e5m2", 57344.0, alias="e5m2"),
    E2M1 := Minifloat("e2m1", 4, 2, 1, "e2m1", 6.0, packed_dtype="float4_e2m1fn_x2"),
    Minifloat("e2m3", 6, 2, 3, "e2m3", 7.5),
    Minifloat("e3m2", 6, 3, 2, "e3m2", 28.0),
    Integer("int8", 8, 0, 7, "s8", 127.0),
    Unsigned("u2", 2, 0, 2),
    Unsigned("u4", 4, 0, 4),
    UnsignedInFragments("u4_fragments", 4, 0, 4),
    MinifloatInFragments("e2m1_fragments", 4, 2, 1, largest=6.0),
)
ELEMENTS = {element.name: element for element in _ENTRIES}
E8M0 = Element("float8_e8m0fnu", 8, 8, 0, "e8m0")  # for scales: 2**(byte - 127), and 255 is NaN
# `quantize` makes these.
NARROW = tuple(x for x in ELEMENTS.values() if x.narrow and not x.unsigned and x.run == 1)
NARROW_FLOATS = tuple(x for x in NARROW if x.narrow_float)
PACKED = tuple(x for x in NARROW if x.packed)
UNSIGNED = tuple(x for x in ELEMENTS.values() if x.unsigned)


def element_named(name: str) -> Element:
    return ELEMENTS[name]


def find_element(dtype: object) -> Element | None:
    """From what a user may write: a torch dtype, or a name such as "e4m3" or "e2m1"."""
    name = dtypes.name_of(dtype) if isinstance(dtype, torch.dtype) else dtype
    if not isinstance(name, str) or not name:
        return None
    return next((x for x in ELEMENTS.values() if name in (x.name, x.alias, x.packed_dtype)), None)
