"""The meaning of quantising, in plain torch, with K last."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qgemm.frontend.formats import scales
from qgemm.frontend.formats.elements import NARROW, Element, find_element
from qgemm.frontend.formats.scale_kinds import SCALE_KINDS, ScaleKind, kinds_that
from qgemm.frontend.formats.scales import Geometry
from qgemm.frontend.storage import ALIGNMENT
from qgemm.values import round_up


class Quantizer(NamedTuple):
    kind: ScaleKind
    element: Element
    rounding: str = "ceil"
    blocked: bool = False  # the layout of its scales

    def __str__(self) -> str:
        return f"{self.kind}, {self.element}, {self.rounding}" + ", blocked" * self.blocked

    def empty_values(self, geometry: Geometry, device: torch.device | str) -> Tensor:
        """Each line starts on 16 bytes, as kernels want it."""
        length = geometry.k * self.element.bits // 8
        shape = (*geometry.leading, geometry.rows, round_up(length, ALIGNMENT))
        padded = torch.empty(shape, dtype=self.element.dtype, device=device)
        # Slicing would add a guard on a symbolic length.
        return padded.as_strided((*shape[:-1], length), padded.stride())

    def empty_scales(
        self, geometry: Geometry, device: torch.device | str, by_columns: bool = False
    ) -> Tensor:
        extents = geometry.scale_extents(self.kind)
        shape = (*geometry.leading, *(extents[::-1] if by_columns else extents))
        shape = geometry.blocked_shape(self.kind) if self.blocked else shape
        factors = torch.empty(shape, dtype=self.kind.type.dtype, device=device)
        return factors.mT if by_columns else factors


def check_quantizer(
    name: object,
    dtype: object,
    rounding: object,
    error: Callable[[str], Exception],
    scale_layout: object = "plain",
) -> Quantizer:
    if not isinstance(name, str) or name not in SCALE_KINDS:
        raise error(f"scale is {name!r}; it needs to be one of {tuple(SCALE_KINDS)}")
    kind, element = SCALE_KINDS[name], find_element(dtype)
    allowed = kind.elements or NARROW
    if element is None or element not in allowed:
        listed = ", ".join(map(str, allowed))
        raise error(f"dtype is {dtype!r}; {name!r} scales need one of {listed}")
    if rounding != "ceil" and (rounding != "floor" or not kind.power_of_two):
        roundings = f"'ceil', or for {kinds_that('power_of_two')} scales 'floor'"
        raise error(f"rounding is {rounding!r}; it needs to be {roundings}")
    if scale_layout != "plain" and (scale_layout != "blocked" or not kind.micro):
        layouts = f"'plain', or for {kinds_that('micro')} scales 'blocked'"
        raise error(f"scale_layout is {scale_layout!r}; it needs to be {layouts}")
    return Quantizer(kind, element, str(rounding), scale_layout == "blocked")


def _largest_of(x: Tensor, dimensions: tuple[int, ...]) -> Tensor:
    if x.numel() == 0:
        return x.sum(dimensions, keepdim=True).float()
    return torch.linalg.vector_norm(x, float("inf"), dimensions, keepdim=True).float()


def largest_overall(x: Tensor) -> Tensor:
    return _largest_of(x, tuple(range(x.dim()))).reshape(())


def global_scale_of(x: Tensor, quantizer: Quantizer) -> Tensor:
    """The scale that makes the largest block scale the largest value of its type."""
    largest = largest_overall(x)
    reach = quantizer.element.largest * quantizer.kind.type.largest
    return torch.where(largest == 0, 1.0, largest / torch.full_like(largest, reach))


def quantize_in_torch(
    x: Tensor,
    quantizer: Quantizer,
    whole: Tensor | None,
    cu_seqlens: Tensor | None,
    index: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The scales are plain, whatever the quantizer's layout."""
    x, (kind, element, rounding, _) = x.float(), quantizer
    if index is not None:
        x = scales.take(x, index.long(), index >= 0)
    rows, k = x.shape[-2:]
    bounds = None if cu_seqlens is None else scales.boundaries({"cu_seqlens": cu_seqlens}, k)
    if bounds is not None:
        x = torch.where(scales.locate(bounds[:-1], bounds.diff(), k)[2], x, 0)
    if kind.block:
        height, block = kind.height, kind.block
        spread = x if bounds is None else scales.spread_groups(x, bounds, block)
        spread = torch.nn.functional.pad(spread, (0, -spread.shape[-1] % block, 0, -rows % height))
        blocks = spread.unflatten(-1, (spread.shape[-1] // block, block))
        blocks = blocks.unflatten(-3, (spread.shape[-2] // height, height))
        largest = _largest_of(blocks, (-3, -1))[..., 0, :, 0]
    else:
        largest = _largest_of(x, (-1,)) if kind.per_channel else largest_overall(x)
    factors = kind.for_maximum(largest, element, rounding, whole)
    divisors = scales.expand(factors, kind, rows, k, bounds) * (1 if whole is None else whole)
    return element.encode(torch.where(divisors == 0, 0, x / divisors).contiguous()), factors


def moves_scales_as_bits(kind: ScaleKind, ragged_k: bool) -> bool:
    """Whether `scales.expand` reinterprets such scales, which autograd cannot follow."""
    return kind.micro or (ragged_k and kind.block > 0)


def dequantize_in_torch(
    values: Tensor,
    factors: Tensor,
    quantizer: Quantizer,
    whole: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Tensor:
    decoded = quantizer.element.decode(values)
    rows, k = decoded.shape[-2:]
    bounds = None if cu_seqlens is None else scales.boundaries({"cu_seqlens": cu_seqlens}, k)
    decoded = decoded * scales.expand(factors, quantizer.kind, rows, k, bounds)
    return decoded if whole is None else decoded * whole.reshape(())
