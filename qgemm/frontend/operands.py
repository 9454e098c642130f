"""The two operands of a product, each with its element format and its scales."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.formats import dtypes, scales
from qgemm.frontend.formats import elements as formats
from qgemm.frontend.formats.scales import MICROSCALED, Geometry, k_last
from qgemm.frontend.sizes import holds, known
from qgemm.frontend.spec import Spec


@dataclass(frozen=True)
class Operand:
    name: str
    element: str
    scale: str | None
    blocked: bool

    @property
    def scale_key(self) -> str:
        return f"{self.name}_scale"

    @property
    def global_key(self) -> str:
        return f"{self.name}_global_scale"

    @property
    def bits(self) -> int:
        return formats.bits_of(self.element)

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """In elements, where the tensor packs them."""
        shape = list(tensor.shape)
        if self.element in formats.PACKED:
            axis = -1 if self.name == "a" else -2
            shape[axis] = shape[axis] * 8 // self.bits
        return tuple(shape)

    def geometry(self, spec: Spec, tensor: Tensor, groups: tuple[int, ...]) -> Geometry:
        *leading, rows, k = self.shape(tensor)
        rows, k = (rows, k) if self.name == "a" else (k, rows)
        if spec.varlen == "k":
            return Geometry((), rows, k, "k", groups[0])
        if spec.varlen == "m" and self.name == "a" and not spec.gather:
            return Geometry((), rows, k, "rows", groups[0])
        return Geometry(tuple(leading), rows, k)

    def check_scales(self, geometry: Geometry, given: Mapping[str, Any]) -> None:
        if self.scale is None:
            return
        if self.scale_key not in given:
            needed = scales.requirement(self.scale_key, self.scale, self.blocked, geometry)
            raise SpecError(f"{self.scale_key} is missing: {needed}")
        scales.check_scale(
            self.scale_key, given[self.scale_key], self.scale, self.blocked, geometry
        )
        if self.global_key in given:
            scales.check_scale(self.global_key, given[self.global_key], "tensor", False, geometry)

    def values(self, geometry: Geometry, given: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
        """Elements times their blocks' scales; and the scale of the whole, or of each group."""
        stored = given[self.name]
        if self.element in formats.NARROW:
            stored = k_last(self.name, formats.decode(k_last(self.name, stored), self.element))
        whole = given[self.scale_key] if self.scale == "tensor" else given.get(self.global_key)
        if self.scale in (None, "tensor"):
            return stored, whole
        assert self.scale is not None
        total = geometry.k if geometry.ragged == "k" else geometry.rows
        bounds = scales.boundaries(given, total) if geometry.ragged else None
        if self.blocked:
            plain = scales.unblock(given[self.scale_key], self.scale, geometry, bounds)
        else:
            plain = k_last(self.name, given[self.scale_key])
        along_k = bounds if geometry.ragged == "k" else None
        factors = scales.expand(plain, self.scale, geometry.rows, geometry.k, along_k)
        return stored * k_last(self.name, factors), whole


def read_operands(spec: Spec, given: Mapping[str, Any]) -> tuple[Operand, Operand]:
    a, b = (_read(spec, name, given[name]) for name in "ab")
    both_narrow = a.element in formats.NARROW_FLOATS and b.element in formats.NARROW_FLOATS
    narrow_weight = a.element in dtypes.HALVES and b.element in formats.NARROW
    if not (a.element == b.element or both_narrow or narrow_weight):
        raise SpecError(
            f"a has dtype {a.element} and b has {b.element}; they need the same, or two narrow "
            "floats, or a bfloat16 or float16 a with a narrow b"
        )
    return a, b


def _read(spec: Spec, name: str, tensor: Tensor) -> Operand:
    layout, stated, scale = (getattr(spec, f"{name}_{x}") for x in ("layout", "dtype", "scale"))
    element = dtypes.name_of(tensor.dtype)
    if element == formats.FP4_PAIRS and stated in (None, "e2m1"):
        element = "e2m1"
    elif stated and element != "uint8":
        raise SpecError(f"{name} has dtype {tensor.dtype}; {name}_dtype={stated!r} needs uint8")
    element = stated or element
    if element not in (*dtypes.FLOATS, *formats.NARROW):
        raise SpecError(
            f"{name} has dtype {tensor.dtype}; it needs bfloat16, float16, float32, an FP8 or FP4 "
            f"dtype or int8, or uint8 with {name}_dtype"
        )
    if tensor.dim() < 2:
        raise SpecError(f"{name} has shape {tuple(tensor.shape)}; it needs at least two dimensions")
    if formats.bits_of(element) == 6 and not holds(k_last(name, tensor).shape[-1] % 3 == 0):
        raise SpecError(
            f"{name} has shape {tuple(tensor.shape)}; {element} needs a multiple of 3 bytes along K"
        )
    axis = -1 if layout == "row" else -2
    if layout and known(
        (tensor.numel() > 0) & (tensor.shape[axis] > 1) & (tensor.stride(axis) != 1)
    ):
        raise SpecError(
            f"{name} has strides {tensor.stride()}, but {name}_layout={layout!r} needs a "
            f"stride of 1 in dimension {axis}"
        )
    if name == "a" and spec.gather and spec.varlen == "k" and element in formats.PACKED:
        raise SpecError("a holds packed elements, which gather=True cannot take along K")
    allowed = scales.ELEMENTS.get(scale, (element,))
    if element not in allowed:
        raise SpecError(
            f"{name} holds {element}; {name}_scale={scale!r} needs {' or '.join(allowed)}"
        )
    return Operand(name, element, scale, spec.scale_layout == "blocked" and scale in MICROSCALED)


def sums_integers(operands: tuple[Operand, Operand]) -> bool:
    """Plain int8, whose accumulator is exact."""
    return all(x.element == "int8" and x.scale is None for x in operands)


def default_out_dtype(operands: tuple[Operand, Operand]) -> torch.dtype:
    if sums_integers(operands):
        return torch.int32
    element = operands[0].element
    return torch.bfloat16 if element in formats.NARROW else dtypes.from_name(element)
