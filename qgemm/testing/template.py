"""A product described in words, and the meta tensors that it has at given sizes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.arguments import domain_of
from qgemm.frontend.call import check_call
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.elements import ELEMENTS, Element
from qgemm.frontend.formats.scale_kinds import ScaleKind, scale_kind
from qgemm.frontend.formats.scales import Geometry, k_last
from qgemm.frontend.ir.program import Columns, Node, Program
from qgemm.frontend.shapes import Shapes
from qgemm.frontend.spec import Spec

TABLE_SIDE = 64
_MAX_ELEMENTS = 2**60


class Sizes(NamedTuple):
    m: int
    n: int
    k: int
    groups: int | None = None  # or dense batches
    tokens: int | None = None  # that gather reads from, or scatter writes to


class Wanted(NamedTuple):
    """Stands for a tensor that a function takes. Its shape follows from the sizes."""

    dtype: str = "bfloat16"
    layout: str = "row"
    per_group: bool = False  # of a `PerColumn`, or a prologue's argument


@dataclass(frozen=True)
class ProductTemplate:
    spec: Spec
    a: str  # the elements
    b: str
    arguments: Mapping[str, Any] = field(default_factory=dict)  # Python values, or `Wanted`
    index_dtype: torch.dtype = torch.int32
    # Among "offs", "batch_order", "global_scales", "group_scales" and "shared_b".
    extras: frozenset[str] = frozenset()
    second: tuple[str, int] | None = None  # the dtype and the rank of a2 and b2

    @staticmethod
    def of(
        a: str = "bfloat16",
        b: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> "ProductTemplate":
        elements = {"a_dtype": a, "b_dtype": b or a}
        fields |= {name: element for name, element in elements.items() if ELEMENTS[element].packed}
        return ProductTemplate(Spec(**fields), a, b or a, arguments or {})

    @property
    def sums_integers(self) -> bool:
        plain = all(self.element(name).integer and not self.scale(name) for name in "ab")
        return plain and not (self.spec.a_prologue or self.spec.b_prologue)

    def element(self, name: str) -> Element:
        return ELEMENTS[self.a if name == "a" else self.b]

    def scale(self, name: str) -> ScaleKind:
        return scale_kind(self.spec.a_scale if name == "a" else self.spec.b_scale)

    def is_blocked(self, name: str) -> bool:
        return self.spec.scale_layout == "blocked" and self.scale(name).micro

    def geometry(self, name: str, sizes: Sizes) -> Geometry:
        spec, groups = self.spec, sizes.groups or 0
        rows, k = sizes.m if name == "a" else sizes.n, sizes.k
        gathered = name == "a" and spec.gather and sizes.tokens is not None
        if spec.varlen == "k":
            return Geometry((), rows, sizes.tokens or 0 if gathered else k, "k", groups)
        rows = sizes.tokens or 0 if gathered else rows
        if name == "a" and spec.varlen == "m":
            return Geometry((), rows, k) if spec.gather else Geometry((), rows, k, "rows", groups)
        shared = name == "b" and "shared_b" in self.extras and not spec.varlen
        return Geometry(() if shared or sizes.groups is None else (groups,), rows, k)


def _meta(shape: tuple[int, ...], dtype: torch.dtype, layout: str = "row") -> Tensor:
    if math.prod(shape) >= _MAX_ELEMENTS:
        raise SpecError("the tensors would have 2**60 elements or more")
    if layout == "col" and len(shape) > 1:
        return _meta((*shape[:-2], shape[-1], shape[-2]), dtype).mT
    return torch.empty(shape, dtype=dtype, device="meta")


def meta_tensors(template: ProductTemplate, sizes: Sizes) -> dict[str, Any]:
    """Every tensor of the product, compact. Only scatter has `out`."""
    spec = template.spec
    if spec.varlen and sizes.groups is None:
        raise SpecError(f"varlen={spec.varlen!r} needs a number of groups")
    tensors = _operand(template, "a", sizes) | _operand(template, "b", sizes)
    tensors |= _indices(template, sizes) | _arguments(template, sizes) | _second(template, sizes)
    if spec.scatter:
        tensors["out"] = meta_outputs(spec, tensors, sizes.tokens)
        tensors["out_index"] = _meta((sizes.m,), template.index_dtype)
    return tensors


def meta_outputs(spec: Spec, tensors: Mapping[str, Any], tokens: int | None) -> tuple[Tensor, ...]:
    call = check_call(replace(spec, scatter=False), tensors)
    outputs = []
    for output, result in zip(call.program.outputs, call.results, strict=True):
        shape = list(result.shape)
        if spec.scatter and output.axis != 0 and tokens is not None:
            shape[len(call.shapes.batch)] = tokens
        layout = "row" if output.reduction else spec.out_layout
        outputs.append(_meta(tuple(shape), result.dtype, layout))
    return tuple(outputs)


def _operand(template: ProductTemplate, name: str, sizes: Sizes) -> dict[str, Any]:
    element, kind = template.element(name), template.scale(name)
    geometry = template.geometry(name, sizes)
    length, spare_bits = divmod(geometry.k * min(element.bits, 8), 8)
    if spare_bits:
        raise SpecError(f"k is {geometry.k}; {element} needs its elements to fill whole bytes")
    extents = (geometry.rows, length) if name == "a" else (length, geometry.rows)
    usual = "row" if (name == "a") != (template.spec.varlen == "k") else "col"
    layout = getattr(template.spec, f"{name}_layout") or usual
    tensors = {name: _meta((*geometry.leading, *extents), element.dtype, layout)}

    per_group = name == "b" and "group_scales" in template.extras
    groups = geometry.leading or ((geometry.groups,) if geometry.ragged else ())
    whole = _meta(groups if per_group else (), torch.float32)
    if kind.global_scale and "global_scales" in template.extras:
        tensors[f"{name}_global_scale"] = whole
    if kind:
        tensors[f"{name}_scale"] = whole if kind.per_tensor else _scales(template, name, geometry)
    return tensors


def _scales(template: ProductTemplate, name: str, geometry: Geometry) -> Tensor:
    kind = template.scale(name)
    dtype = kind.type.dtype
    if not template.is_blocked(name):
        return k_last(name, _meta((*geometry.leading, *geometry.scale_extents(kind)), dtype))
    rows, columns = geometry.blocked_extents(kind)
    # Each ragged group is padded apart, so this is room for any grouping.
    rows += 128 * geometry.groups * (geometry.ragged == "rows")
    columns += 4 * geometry.groups * (geometry.ragged == "k")
    return _meta((math.prod((*geometry.leading, rows, columns)),), dtype)


def _second(template: ProductTemplate, sizes: Sizes) -> dict[str, Tensor]:
    if template.second is None:
        return {}
    dtype, rank = dtypes.from_name(template.second[0]), template.second[1]
    groups = () if sizes.groups is None else (sizes.groups,)
    a2 = _meta((*(() if template.spec.varlen == "m" else groups), sizes.m, rank), dtype)
    b2 = _meta((*(() if "shared_b" in template.extras else groups), rank, sizes.n), dtype, "col")
    return {"a2": a2, "b2": b2}


def _indices(template: ProductTemplate, sizes: Sizes) -> dict[str, Any]:
    spec, groups, lengths = template.spec, sizes.groups or 0, {}
    if spec.varlen == "masked":
        lengths["counts"] = groups
    elif spec.varlen:
        lengths |= {"offs": groups} if "offs" in template.extras else {"cu_seqlens": groups + 1}
    if spec.gather:
        lengths["a_index"] = sizes.k if spec.varlen == "k" else sizes.m
    if "batch_order" in template.extras and sizes.groups is not None:
        lengths["batch_order"] = groups
    return {name: _meta((length,), template.index_dtype) for name, length in lengths.items()}


def _stand_ins(template: ProductTemplate) -> dict[str, Any]:
    return {
        name: _meta((), dtypes.from_name(value.dtype)) if isinstance(value, Wanted) else value
        for name, value in template.arguments.items()
    }


def trace(template: ProductTemplate) -> Program:
    accumulator: dtypes.Kind = "int" if template.sums_integers else "float"
    return template.spec.epilogue.trace(_stand_ins(template), frozenset(), accumulator).program


def _arguments(template: ProductTemplate, sizes: Sizes) -> dict[str, Any]:
    """Only tracing tells how wide each of the epilogue's tensors is."""
    given = _stand_ins(template)
    for name, node in trace(template).arguments.items():
        if isinstance(wanted := template.arguments.get(name), Wanted):
            layout = wanted.layout if node.op == "tile" else "row"
            given[name] = _meta(_shape(node, wanted, template, sizes), given[name].dtype, layout)
    for of in "ab":
        if prologue := getattr(template.spec, f"{of}_prologue"):
            given |= _prologue_arguments(template, sizes, of, prologue)
    return given


def _prologue_arguments(
    template: ProductTemplate, sizes: Sizes, of: str, prologue: Any
) -> dict[str, Tensor]:
    integers = template.element(of).integer and not template.scale(of)
    program = prologue.trace(
        _stand_ins(template), frozenset(), "int" if integers else "float"
    ).program
    groups = () if sizes.groups is None else (sizes.groups,)
    domain = domain_of(of, template.spec.varlen, Shapes(*sizes[:3], groups, groups))
    made = {}
    for name, node in program.arguments.items():
        if isinstance(wanted := template.arguments.get(name), Wanted):
            shape = (TABLE_SIDE,) * len(node.inputs)
            if node.op not in ("scalar", "table"):
                shape = domain.leading(node.op) * wanted.per_group + domain.tail(program, node)
            made[name] = _meta(shape, dtypes.from_name(wanted.dtype), wanted.layout)
    return made


def _shape(node: Node, wanted: Wanted, template: ProductTemplate, sizes: Sizes) -> tuple[int, ...]:
    spec, head_dim = template.spec, template.arguments.get("head_dim")
    if node.op == "table" and len(node.inputs) == 2 and isinstance(head_dim, int):  # for rotary
        rows = TABLE_SIDE if "positions" in template.arguments else max(TABLE_SIDE, sizes.m)
        return rows, max(TABLE_SIDE, head_dim // 2)
    groups = () if sizes.groups is None else (sizes.groups,)
    batch, width = () if spec.varlen == "m" else groups, (node.columns or Columns()).width(sizes.n)
    return {
        "scalar": (),
        "per_row": (*batch, sizes.m),
        "per_column": (*groups, width) if wanted.per_group else (width,),
        "tile": (*batch, sizes.m, width),
        "table": (TABLE_SIDE,) * len(node.inputs),
    }[node.op]
