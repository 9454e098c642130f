"""The meaning of quantising, in plain torch, with K last."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qgemm.frontend.formats import dtypes, scales
from qgemm.frontend.formats import elements as formats
from qgemm.frontend.formats.scales import BLOCKS, KINDS, STORED_AS, Geometry
from qgemm.frontend.storage import ALIGNMENT
from qgemm.values import round_up

MANTISSA_BITS = 23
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

    def empty_values(self, geometry: Geometry, device: torch.device | str) -> Tensor:
        """Each line starts on 16 bytes, as kernels want it."""
        length = geometry.k * formats.bits_of(self.element) // 8
        dtype = torch.uint8 if self.element in formats.PACKED else dtypes.from_name(self.element)
        shape = (*geometry.leading, geometry.rows, round_up(length, ALIGNMENT))
        padded = torch.empty(shape, dtype=dtype, device=device)
        # A slice would ask whether a symbolic length fits.
        return padded.as_strided((*shape[:-1], length), padded.stride())

    def empty_scales(self, geometry: Geometry, device: torch.device | str) -> Tensor:
        dtype = dtypes.from_name(STORED_AS.get(self.kind, ("float32",))[0])
        return torch.empty(
            (*geometry.leading, *geometry.scale_extents(self.kind)), dtype=dtype, device=device
        )

    def scales_for(self, largest: Tensor, whole: Tensor | None = None) -> Tensor:
        """As they are stored. `whole` is NVFP4's global scale."""
        # By a tensor, since torch divides by a number through its reciprocal.
        ratio = largest / torch.full_like(largest, self.largest)
        if self.kind == "nvfp4":
            return formats.encode(ratio if whole is None else ratio / whole, "float8_e4m3fn")
        if self.kind != "mx":
            return ratio
        if self.rounding == "floor":
            biased = (largest.view(torch.int32) >> MANTISSA_BITS) - self.largest_exponent
        else:
            biased = (ratio.view(torch.int32) + (2**MANTISSA_BITS - 1)) >> MANTISSA_BITS
        biased = torch.where(largest.isfinite(), biased.clamp(min=0), E8M0_NAN)
        return biased.to(torch.uint8).view(torch.float8_e8m0fnu)


def check_quantizer(
    kind: object, dtype: object, rounding: object, error: Callable[[str], Exception]
) -> Quantizer:
    if not isinstance(kind, str) or kind not in KINDS:
        raise error(f"scale is {kind!r}; it needs to be one of {KINDS}")
    element = formats.format_named(dtype)
    allowed = scales.ELEMENTS.get(kind, formats.NARROW)
    if element is None or element not in allowed:
        raise error(f"dtype is {dtype!r}; {kind!r} scales need one of {', '.join(allowed)}")
    if rounding != "ceil" and (rounding != "floor" or kind != "mx"):
        raise error(f"rounding is {rounding!r}; it needs to be 'ceil', or for 'mx' scales 'floor'")
    return Quantizer(kind, element, str(rounding))


def _largest_of(x: Tensor, dimensions: tuple[int, ...]) -> Tensor:
    if x.numel() == 0:
        return x.sum(dimensions, keepdim=True).float()
    return torch.linalg.vector_norm(x, float("inf"), dimensions, keepdim=True).float()


def largest_overall(x: Tensor) -> Tensor:
    return _largest_of(x, tuple(range(x.dim()))).reshape(())


def global_scale_of(x: Tensor) -> Tensor:
    """It brings the largest block scale to e4m3's largest."""
    largest = largest_overall(x)
    reach = formats.LARGEST["e2m1"] * formats.LARGEST["float8_e4m3fn"]
    return torch.where(largest == 0, 1.0, largest / torch.full_like(largest, reach))


def quantize_in_torch(
    x: Tensor,
    quantizer: Quantizer,
    whole: Tensor | None,
    cu_seqlens: Tensor | None,
    index: Tensor | None,
) -> tuple[Tensor, Tensor]:
    x, kind = x.float(), quantizer.kind
    if index is not None:
        x = scales.take(x, index.long(), index >= 0)
    rows, k = x.shape[-2:]
    bounds = None if cu_seqlens is None else scales.boundaries({"cu_seqlens": cu_seqlens}, k)
    if bounds is not None:
        x = torch.where(scales.locate(bounds[:-1], bounds.diff(), k)[2], x, 0)
    if kind in BLOCKS:
        height, block = BLOCKS[kind]
        spread = x if bounds is None else scales.spread_groups(x, bounds, block)
        spread = torch.nn.functional.pad(spread, (0, -spread.shape[-1] % block, 0, -rows % height))
        blocks = spread.unflatten(-1, (spread.shape[-1] // block, block))
        blocks = blocks.unflatten(-3, (spread.shape[-2] // height, height))
        largest = _largest_of(blocks, (-3, -1))[..., 0, :, 0]
    else:
        largest = _largest_of(x, (-1,)) if kind == "channel" else largest_overall(x)
    factors = quantizer.scales_for(largest, whole)
    divisors = scales.expand(factors, kind, rows, k, bounds) * (1 if whole is None else whole)
    return formats.encode(
        torch.where(divisors == 0, 0, x / divisors).contiguous(), quantizer.element
    ), factors


def moves_scales_as_bits(kind: str | None, ragged_k: bool) -> bool:
    """Whether `scales.expand` reinterprets such scales, which autograd cannot follow."""
    return kind in scales.MICROSCALED or (ragged_k and kind in BLOCKS)


def dequantize_in_torch(
    values: Tensor,
    factors: Tensor,
    kind: str,
    element: str,
    whole: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Tensor:
    decoded = formats.decode(values, element)
    rows, k = decoded.shape[-2:]
    bounds = None if cu_seqlens is None else scales.boundaries({"cu_seqlens": cu_seqlens}, k)
    decoded = decoded * scales.expand(factors, kind, rows, k, bounds)
    return decoded if whole is None else decoded * whole.reshape(())
