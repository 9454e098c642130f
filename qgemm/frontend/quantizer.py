"""The rule that takes a block's largest magnitude to its scale."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qgemm.frontend import formats
from qgemm.frontend.scales import KINDS

_MANTISSA_BITS = 23
E8M0_NAN = 255


class Quantizer(NamedTuple):
    kind: str
    element: str
    rounding: str = "ceil"

    @property
    def largest(self) -> float:
        return formats.LARGEST[self.element]

    @property
    def largest_exponent(self) -> int:
        return int(math.log2(self.largest))

    def scales_for(self, largest: Tensor, whole: Tensor | None = None) -> Tensor:
        """As they are stored. `whole` is NVFP4's global scale."""
        ratio = largest / torch.full_like(
            largest, self.largest
        )  # by a number, torch would multiply
        if self.kind == "nvfp4":
            return formats.encode(ratio if whole is None else ratio / whole, "float8_e4m3fn")
        if self.kind != "mx":
            return ratio
        if self.rounding == "floor":
            biased = (largest.view(torch.int32) >> _MANTISSA_BITS) - self.largest_exponent
        else:
            biased = (ratio.view(torch.int32) + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS
        biased = torch.where(largest.isfinite(), biased.clamp(min=0), E8M0_NAN)
        return biased.to(torch.uint8).view(torch.float8_e8m0fnu)


def check_quantizer(
    kind: object, dtype: object, rounding: object, error: Callable[[str], Exception]
) -> Quantizer:
    if not isinstance(kind, str) or kind not in KINDS:
        raise error(f"scale is {kind!r}; it needs to be one of {KINDS}")
    element = formats.format_named(dtype)
    allowed = {"mx": formats.NARROW_FLOATS, "nvfp4": ("e2m1",)}.get(kind, formats.NARROW)
    if element is None or element not in allowed:
        raise error(f"dtype is {dtype!r}; {kind!r} scales need one of {', '.join(allowed)}")
    if rounding != "ceil" and (rounding != "floor" or kind != "mx"):
        raise error(f"rounding is {rounding!r}; it needs to be 'ceil', or for 'mx' scales 'floor'")
    return Quantizer(kind, element, str(rounding))
