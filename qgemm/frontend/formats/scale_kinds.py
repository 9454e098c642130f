"""Kinds of scale. Each is one record: its block, its type, and how a block's scale is found."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qgemm.frontend.formats.elements import E2M1, E4M3, E8M0, FP32, NARROW_FLOATS, Element

E8M0_NAN = 255


@dataclass(frozen=True, eq=False, repr=False)
class ScaleKind:
    name: str
    height: int  # of a block, across K; 0 for all the rows
    block: int  # its length along K; 0 for all of K
    type: Element = FP32
    elements: tuple[Element, ...] = ()  # the formats that it can scale; empty for all
    global_scale: bool = False  # whether an fp32 scale of the whole tensor may go with it

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return scale_kind, (self.name or None,)

    def __bool__(self) -> bool:
        return bool(self.name)

    @property
    def per_tensor(self) -> bool:
        return bool(self.name) and not self.height

    @property
    def per_channel(self) -> bool:
        return self.height == 1 and not self.block

    @property
    def along_k(self) -> bool:
        """Whether each row has its own scale for each block along K."""
        return self.height == 1 and self.block > 0

    @property
    def micro(self) -> bool:
        """Whether a scale is one byte, as in MX and NVFP4."""
        return self.type.narrow

    @property
    def power_of_two(self) -> bool:
        return self.type.mantissa_bits == 0

    @property
    def stored_as(self) -> tuple[str, ...]:
        return (self.type.name, "uint8") if self.micro else (self.type.name,)

    def decode(self, stored: Tensor) -> Tensor:
        return self.type.decode(stored.view(self.type.dtype)) if self.micro else stored

    def for_maximum(
        self, largest: Tensor, element: Element, rounding: str = "ceil", whole: Tensor | None = None
    ) -> Tensor:
        """The stored scale of a block with this largest magnitude. `whole` is the global scale."""
        # The divisor is a tensor, since torch would multiply by a number's rounded reciprocal.
        ratio = largest / torch.full_like(largest, element.largest)
        if not self.micro:
            return ratio
        if not self.power_of_two:
            return self.type.encode(ratio if whole is None else ratio / whole)
        shift = FP32.mantissa_bits
        if rounding == "floor":
            biased = (largest.view(torch.int32) >> shift) - int(math.log2(element.largest))
        else:
            biased = (ratio.view(torch.int32) + (2**shift - 1)) >> shift
        biased = torch.where(largest.isfinite(), biased.clamp(min=0), E8M0_NAN)
        return biased.to(torch.uint8).view(self.type.dtype)


_ENTRIES = (
    PER_TENSOR := ScaleKind("tensor", 0, 0),
    ScaleKind("channel", 1, 0),
    ScaleKind("1x128", 1, 128),
    ScaleKind("128x128", 128, 128),
    ScaleKind("mx", 1, 32, E8M0, NARROW_FLOATS),
    ScaleKind("nvfp4", 1, 16, E4M3, (E2M1,), global_scale=True),
)
SCALE_KINDS = {kind.name: kind for kind in _ENTRIES}
UNSCALED = ScaleKind("", 0, 0)


def scale_kind(name: str | None) -> ScaleKind:
    return UNSCALED if name is None else SCALE_KINDS[name]


def kinds_that(are: str) -> str:
    """The names of those with a property, for an error message."""
    *others, last = (repr(name) for name, kind in SCALE_KINDS.items() if getattr(kind, are))
    return f"{', '.join(others)} or {last}" if others else last
