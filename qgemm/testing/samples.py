"""Random contents for a template's tensors, such that the accumulator is of order one."""

import math
import random
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from qgemm.frontend.call import INDEX_KEYS
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.elements import Element
from qgemm.frontend.formats.scale_kinds import ScaleKind
from qgemm.frontend.formats.scales import Geometry, blocked_offset, k_last
from qgemm.testing.template import TABLE_SIDE, ProductTemplate, Sizes
from qgemm.values import ceil_div, round_up

_SCALE_OCTAVES = 3  # so that a neighbour's scale is plainly wrong
_DECODED_SPREAD = 0.04  # of what the prologues in `testing` make of unsigned codes
_NAN_BYTE = 0xFF


class Sampler:
    """Even groups and indices within range, as a timing wants them."""

    def __init__(
        self, template: ProductTemplate, sizes: Sizes, seed: int, device: str = "cpu"
    ) -> None:
        self.template, self.sizes, self.device = template, sizes, device
        self.rng, self._generator = random.Random(seed), torch.Generator(device).manual_seed(seed)
        self.total = sizes.k if template.spec.varlen == "k" else sizes.m
        self.tokens = self.total if sizes.tokens is None else sizes.tokens
        self.bounds, self.counts = self.draw_bounds(), self.draw_counts()

    def draw_bounds(self) -> list[int]:
        groups = self.sizes.groups or 0
        return [self.total * group // max(groups, 1) for group in range(groups + 1)]

    def draw_counts(self) -> list[int]:
        expected = self.template.arguments.get("expected_rows", self.sizes.m)
        return [min(expected, self.sizes.m)] * (self.sizes.groups or 0)

    def draw_places(self) -> range:
        """Where gather may read and scatter may write."""
        return range(self.tokens)

    def spoil(self, values: Tensor, name: str) -> None:
        """A hook, to poison the elements of an operand that no group owns."""

    def tensors(self, metas: Mapping[str, Any]) -> dict[str, Any]:
        """Fills in what `meta_tensors` gave."""
        made: dict[str, Any] = {}
        for name, size in zip("ab", self._magnitudes(), strict=True):
            made |= self._operand(name, size, metas)
        for name, meta in metas.items():
            if name == "out":
                made[name] = tuple(torch.zeros_like(out, device=self.device) for out in meta)
            elif not isinstance(meta, Tensor):
                made[name] = meta
            else:
                values = made[name] if name in made else self._contents(name, meta)
                made[name] = torch.empty_like(meta, device=self.device)
                bits(made[name]).copy_(bits(values))
        return made

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.device)

    def _contents(self, name: str, meta: Tensor) -> Tensor:
        if name in INDEX_KEYS:
            indices = self._indices(name, len(meta))
            return torch.tensor(indices, dtype=meta.dtype, device=self.device)
        if meta.is_floating_point():
            rank = self.template.second[1] if self.template.second and name == "b2" else 1
            return (self._normal(*meta.shape) * rank**-0.5).to(meta.dtype)
        return (self._uniform(*meta.shape) * TABLE_SIDE).to(meta.dtype)

    def _indices(self, name: str, length: int) -> list[int]:
        places = self.draw_places()
        if name == "a_index":
            return self.rng.choices(places or [-1], k=length)
        if name == "out_index":  # rows for which there is no place are dropped
            return self.rng.sample(range(places.start, max(places.stop, length)), length)
        if name == "batch_order":
            return self.rng.sample(range(length), length)
        return {"counts": self.counts, "cu_seqlens": self.bounds, "offs": self.bounds[1:]}[name]

    def _magnitudes(self) -> tuple[float, float]:
        """Of a's values and b's. Where one is fixed by its format, the other makes up for it."""
        a, b = (
            None if self.template.scale(name) else _spread(self.template.element(name))
            for name in "ab"
        )
        product = max(self.sizes.k, 1) ** -0.5
        a = a or (product / b if b else 1.0)
        return a, b or product / a

    def _operand(self, name: str, size: float, metas: Mapping[str, Any]) -> dict[str, Tensor]:
        element, kind = self.template.element(name), self.template.scale(name)
        geometry = self.template.geometry(name, self.sizes)
        spread = (_spread(element) or 2.0) if kind else size
        values = self._normal(*geometry.leading, geometry.rows, geometry.k).mul_(spread)
        self.spoil(values, name)
        if element.unsigned:
            stored = element.pack((self._uniform(*values.shape) * 2**element.bits).byte())
        else:
            stored = _encode(values, element)
        made, factor = {name: k_last(name, stored)}, size / spread
        for key in (f"{name}_global_scale", f"{name}_scale"):
            if key not in metas:
                continue
            if kind.per_tensor or "global" in key:
                made[key], factor = self._factors(factor, *metas[key].shape), 1.0
                continue
            scales = self._factors(factor, *geometry.leading, *geometry.scale_extents(kind))
            if kind.micro:
                scales = _encode_scales(scales, kind)
            if self.template.is_blocked(name):
                made[key] = self._block(scales, kind, geometry, len(metas[key]))
            else:
                made[key] = k_last(name, scales)
        return made

    def _factors(self, typical: float, *shape: int) -> Tensor:
        return typical * 2 ** ((self._uniform(*shape) - 0.65) * _SCALE_OCTAVES)

    def _block(self, scales: Tensor, kind: ScaleKind, geometry: Geometry, length: int) -> Tensor:
        """The blocked layout, with NaN in its padding."""
        block, spans = kind.block, list(pairwise(self.bounds))
        if geometry.ragged == "k":
            pieces = [
                scales[:, start // block + group :][:, : ceil_div(end - start, block)]
                for group, (start, end) in enumerate(spans)
            ]
        elif geometry.ragged:
            pieces = [scales[start:end] for start, end in spans]
        else:
            pieces = list(scales) if geometry.leading else [scales]
        flat, start = scales.new_full((length,), _NAN_BYTE), 0
        for piece in pieces:
            rows, columns = (torch.arange(size, device=self.device) for size in piece.shape)
            pitch = round_up(len(columns), 4)
            flat[start + blocked_offset(rows[:, None], columns, pitch)] = piece
            start += round_up(len(rows), 128) * pitch
        return flat


class HardSampler(Sampler):
    """Uneven and empty groups, NaN where no group reaches, and indices out of range."""

    def draw_bounds(self) -> list[int]:
        rng, groups = self.rng, self.sizes.groups or 0
        step = rng.choice([1, 1, 128]) if self.total > 256 else 1
        bounds = sorted(rng.randint(0, self.total) // step * step for _ in range(groups + 1))
        if groups > 2 and rng.random() < 0.5:
            empty = rng.randrange(groups)
            bounds[empty + 1] = bounds[empty]
        if "offs" in self.template.extras or rng.random() < 0.7:
            bounds[0] = 0
        if groups and rng.random() < 0.6:
            bounds[-1] = self.total
        return bounds

    def draw_counts(self) -> list[int]:
        m, rng, groups = self.sizes.m, self.rng, self.sizes.groups or 0
        return [rng.choice([0, m, *rng.choices(range(m + 1), k=3)]) for _ in range(groups)]

    def draw_places(self) -> range:
        return range(-2, self.tokens + 2)

    def spoil(self, values: Tensor, name: str) -> None:
        spec = self.template.spec
        if name == "a" and spec.varlen == "masked":
            for group, count in enumerate(self.counts):
                values[group, count:] = math.nan
        elif spec.varlen == "k" if name == "b" else spec.varlen and not spec.gather:
            lines = values.mT if spec.varlen == "k" else values
            lines[: self.bounds[0]] = lines[self.bounds[-1] :] = math.nan


def bits(tensor: Tensor) -> Tensor:
    """A view as integers, which torch can copy and compare whatever the dtype."""
    return tensor.view(dtypes.from_name(f"int{8 * tensor.element_size()}"))


def _spread(element: Element) -> float | None:
    """The standard deviation at which a format of little range uses most of its codes."""
    if element.unsigned:
        return _DECODED_SPREAD
    return element.largest / 3 if element.packed or element.integer else None


def _encode(values: Tensor, element: Element) -> Tensor:
    if element.narrow:
        return element.encode(values)
    # Through fp16, so that fp32 values lose nothing as TF32.
    return values.half().float() if element.bits == 32 else values.to(element.dtype)


def _encode_scales(factors: Tensor, kind: ScaleKind) -> Tensor:
    if kind.power_of_two:
        return (factors.log2().round() + 127).to(torch.uint8)
    return kind.type.encode(factors).view(torch.uint8)
