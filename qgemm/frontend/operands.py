"""The two operands of a product, each with its element format and its scales."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.epilogue import TracedEpilogue
from qgemm.frontend.formats import dtypes, scales
from qgemm.frontend.formats.elements import BF16, ELEMENTS, Element, find_element
from qgemm.frontend.formats.scale_kinds import PER_TENSOR, ScaleKind, scale_kind
from qgemm.frontend.formats.scales import Geometry, k_last
from qgemm.frontend.sizes import holds, known
from qgemm.frontend.spec import Spec


@dataclass(frozen=True)
class Operand:
    name: str
    element: Element
    scale: ScaleKind
    blocked: bool
    prologue: TracedEpilogue | None = field(default=None, kw_only=True)

    @property
    def scale_key(self) -> str:
        return f"{self.name}_scale"

    @property
    def global_key(self) -> str:
        return f"{self.name}_global_scale"

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def holds_integers(self) -> bool:
        return self.element.integer and not self.scale

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """In elements, even where several share a byte."""
        shape = list(tensor.shape)
        if self.element.packed:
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
        if self.scale:
            key, layout = self.scale_key, "blocked" if self.blocked else "plain"
            scales.check_scale(key, given.get(key), self.scale, geometry, layout)
        if self.global_key in given:
            scales.check_scale(self.global_key, given[self.global_key], PER_TENSOR, geometry)

    def plain_scales(
        self, stored: Tensor, geometry: Geometry, given: Mapping[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        """The scales in the plain layout with K last, and the boundaries of any ragged groups."""
        total = geometry.k if geometry.ragged == "k" else geometry.rows
        bounds = scales.boundaries(given, total) if geometry.ragged else None
        if self.blocked:
            return scales.unblock(stored, self.scale, geometry, bounds), bounds
        return k_last(self.name, stored), bounds

    def values(self, geometry: Geometry, given: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
        """The elements times their block scales, and any per-tensor or global scale to apply."""
        stored = given[self.name]
        if self.element.narrow:
            stored = k_last(self.name, self.element.decode(k_last(self.name, stored)))
        whole = given[self.scale_key] if self.scale.per_tensor else given.get(self.global_key)
        if not self.scale.height:
            return stored, whole
        plain, bounds = self.plain_scales(given[self.scale_key], geometry, given)
        along_k = bounds if geometry.ragged == "k" else None
        factors = scales.expand(plain, self.scale, geometry.rows, geometry.k, along_k)
        return stored * k_last(self.name, factors), whole


def read_operands(spec: Spec, given: Mapping[str, Any]) -> tuple[Operand, Operand]:
    a, b = (_with_prologue(spec, _read(spec, name, given[name]), given) for name in "ab")
    if a.prologue or b.prologue:
        return a, b
    both_narrow = a.element.narrow_float and b.element.narrow_float
    narrow_weight = (a.bits == 16 and b.element.narrow) or (a.bits == 8 and b.bits == 4 and b.scale)
    if not (a.element == b.element or both_narrow or narrow_weight):
        raise SpecError(
            f"a has dtype {a.element} and b has {b.element}; they need the same, or two narrow "
            "floats, or a bfloat16 or float16 a with a narrow b, or an int8 a with a scaled FP4 b"
        )
    return a, b


def _with_prologue(spec: Spec, operand: Operand, given: Mapping[str, Any]) -> Operand:
    function = getattr(spec, f"{operand.name}_prologue")
    if function is None:
        return operand
    if operand.element.in_order is not operand.element:
        name = operand.name
        raise SpecError(f"{name}_dtype='{operand.element}' cannot be combined with {name}_prologue")
    kind = "int" if operand.holds_integers else "float"
    return replace(operand, prologue=function.trace(given, frozenset(), kind))


def _read(spec: Spec, name: str, tensor: Tensor) -> Operand:
    layout, stated, scale = (getattr(spec, f"{name}_{x}") for x in ("layout", "dtype", "scale"))
    kind, held = scale_kind(scale), dtypes.name_of(tensor.dtype)
    element = find_element(stated or held)
    if stated and held not in ELEMENTS[stated].stored_as:
        raise SpecError(f"{name} has dtype {tensor.dtype}; {name}_dtype={stated!r} needs uint8")
    if element is None:
        raise SpecError(
            f"{name} has dtype {tensor.dtype}; it needs bfloat16, float16, float32, an FP8 or FP4 "
            f"dtype or int8, or uint8 with {name}_dtype"
        )
    if tensor.dim() < 2:
        raise SpecError(f"{name} has shape {tuple(tensor.shape)}; it needs at least two dimensions")
    if element.bits == 6 and not holds(k_last(name, tensor).shape[-1] % 3 == 0):
        raise SpecError(
            f"{name} has shape {tuple(tensor.shape)}; {element} needs a multiple of 3 bytes along K"
        )
    if element.run > 1 and not holds(k_last(name, tensor).shape[-1] * 2 % element.run == 0):
        raise SpecError(
            f"{name} has shape {tuple(tensor.shape)}; {element} needs a K that is a multiple of "
            f"{element.run}"
        )
    if element.run > 1 and spec.varlen == "k":
        raise SpecError(f"{name}_dtype={stated!r} cannot be combined with varlen='k'")
    axis = -1 if layout == "row" else -2
    if layout and known(
        (tensor.numel() > 0) & (tensor.shape[axis] > 1) & (tensor.stride(axis) != 1)
    ):
        raise SpecError(
            f"{name} has strides {tensor.stride()}, but {name}_layout={layout!r} needs a "
            f"stride of 1 in dimension {axis}"
        )
    if name == "a" and spec.gather and spec.varlen == "k" and element.packed:
        raise SpecError("a holds packed elements, which gather=True cannot take along K")
    if kind.elements and element.in_order not in kind.elements:
        allowed = " or ".join(map(str, kind.elements))
        raise SpecError(f"{name} holds {element}; {name}_scale={scale!r} needs {allowed}")
    return Operand(name, element, kind, spec.scale_layout == "blocked" and kind.micro)


def sums_integers(operands: tuple[Operand, Operand]) -> bool:
    """Plain int8, whose accumulator is exact."""
    return all(x.holds_integers and not (x.element.packed or x.prologue) for x in operands)


def sixteen_bit_type(operands: tuple[Operand, Operand]) -> Element:
    """What dequantised elements and a prologue's values are multiplied as."""
    unchanged_first = sorted(operands, key=lambda x: x.prologue is not None)
    return next((x.element for x in unchanged_first if x.bits == 16), BF16)


def default_out_dtype(operands: tuple[Operand, Operand]) -> torch.dtype:
    if sums_integers(operands):
        return torch.int32
    element = operands[0].element
    return (sixteen_bit_type(operands) if element.narrow else element).dtype
