"""Rewrites a product whose `b` is a `PackedWeight` as one of plain tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.call import check_devices
from qgemm.frontend.formats.scale_kinds import scale_kind
from qgemm.frontend.formats.scales import boundaries, take
from qgemm.frontend.packed.decoders import spec_fields
from qgemm.frontend.packed.formats import take_columns
from qgemm.frontend.packed.layout import Layout
from qgemm.frontend.packed.weight import PackedWeight
from qgemm.frontend.shapes import broadcasts_to
from qgemm.frontend.sizes import holds, same_shape
from qgemm.frontend.spec import Spec, variant
from qgemm.values import BoundedCache

Product = tuple[Spec, Mapping[str, Any]]

_specs: BoundedCache[tuple[Spec, Spec]] = BoundedCache()


def with_plain_b(spec: Spec, tensors: Mapping[str, Any]) -> Product:
    """Any other call, even a malformed one, comes back as it is."""
    packed = isinstance(tensors, Mapping) and type(tensors.get("b")) is PackedWeight
    return unpacked(spec, tensors) if packed else (spec, tensors)


def permutes_a(tensors: Mapping[str, Any]) -> bool:
    weight = tensors.get("b")
    return type(weight) is PackedWeight and "order" in weight.parts


def unpacked(spec: Spec, tensors: Mapping[str, Any]) -> Product:
    weight: PackedWeight = tensors["b"]
    key, operands = (id(spec), weight.layout), weight.operands
    plain = (_specs.get(key) or _specs.keep(key, (_spec_for(spec, weight.layout), spec)))[0]
    merged = {**tensors, **operands}
    if len(merged) != len(tensors) + len(operands) - 1:
        for name in operands:
            if name != "b" and tensors.get(name) is not None:
                raise SpecError(f"{name} was given, but a PackedWeight b brings its own")
    order = weight.parts.get("order")
    return (plain, merged) if order is None else _with_sorted_k(plain, merged, order)


def _spec_for(spec: Spec, layout: Layout) -> Spec:
    if not isinstance(spec, Spec):
        raise SpecError(f"spec is a {type(spec).__name__}; it needs to be a qgemm.Spec")
    fields = spec_fields(layout)
    # A plan's spec has these fields already, with its prologue traced.
    stated = {name: x for name in fields if (x := getattr(spec, name)) is not None}
    for name, value in stated.items():
        if getattr(value, "name", value) != getattr(fields[name], "name", fields[name]):
            raise SpecError(
                f"{name}={getattr(value, 'name', value)!r} cannot be combined with a PackedWeight "
                f"of {layout.format.name}, which has its own"
            )
    obstacles = {
        "varlen='k'": spec.varlen == "k",
        "b_layout='row'": spec.b_layout == "row",
        "scale_layout='blocked'": spec.scale_layout == "blocked" and layout.format.micro,
    }
    for text, present in obstacles.items():
        if present:
            raise SpecError(f"{text} cannot be combined with a PackedWeight")
    return replace(spec, **fields | stated, constant_b=True)


def _with_sorted_k(spec: Spec, tensors: dict[str, Any], order: Tensor) -> Product:
    """A weight in activation order has its K sorted by group, so `a` is sorted alike."""
    a = tensors.get("a")
    if not isinstance(a, Tensor):
        return spec, tensors  # the checks will name it
    obstacles = {
        f"a_scale={spec.a_scale!r}": scale_kind(spec.a_scale).block,
        "a packed a": spec.a_dtype or a.dtype == torch.float4_e2m1fn_x2,
        "a_prologue": spec.a_prologue,
    }
    for text, present in obstacles.items():
        if present:
            raise SpecError(
                f"{text} cannot be combined with a PackedWeight in activation order, which "
                "permutes a along K"
            )
    if not same_shape(a.shape[-1:], order.shape[-1:]):
        raise SpecError(f"a has shape {tuple(a.shape)}; it needs b's K, {order.shape[-1]}, last")
    check_devices({"b": order}, a.device, "a")
    if spec.a_layout:
        spec = variant(spec, a_layout=None)
    if order.dim() == 1:
        return spec, tensors | {"a": _as_bits(take_columns, a, order)}
    if a.dim() < 2:
        raise SpecError("a 1-D a cannot be combined with experts in activation order")
    if spec.gather:  # a token's experts each have an order, so it needs a copy for each
        spec, tensors = _gathered(spec, tensors)
        a = tensors["a"]
    if spec.varlen == "m":
        order = order.index_select(0, _expert_of_each_row(tensors, len(order))).long()
        return spec, tensors | {"a": _as_bits(torch.gather, a, -1, order)}
    if a.dim() > 2 and not (holds(len(order) == 1) or broadcasts_to(a.shape[-3:-2], (len(order),))):
        raise SpecError(f"a has shape {tuple(a.shape)}; it needs b's {len(order)} experts")
    return spec, tensors | {"a": _as_bits(take_columns, a, order)}


def _as_bits(move: Any, a: Tensor, *arguments: Any) -> Tensor:
    """Torch cannot index FP8 on every device."""
    if a.itemsize > 1:
        return move(a, *arguments)
    return move(a.view(torch.uint8), *arguments).view(a.dtype)


def _index(tensors: Mapping[str, Any], name: str) -> Tensor:
    index, a = tensors.get(name), tensors["a"]
    vector = isinstance(index, Tensor) and index.dim() == 1 and index.device == a.device
    if not (vector and a.dim() == 2 and index.dtype in (torch.int32, torch.int64)):  # type: ignore
        raise SpecError(
            f"with experts in activation order, {name} needs to be an integer vector on "
            f"{a.device}, and a needs two dimensions"
        )
    return tensors[name]


def _gathered(spec: Spec, tensors: dict[str, Any]) -> tuple[Spec, dict[str, Any]]:
    index, a = _index(tensors, "a_index").long(), tensors["a"]
    tokens = a.shape[0]
    rows = torch.where((index >= 0) & (index < tokens), index, tokens)
    gathered = {name: x for name, x in tensors.items() if name != "a_index"}
    gathered["a"] = _as_bits(lambda x: torch.nn.functional.pad(x, (0, 0, 0, 1))[rows], a)
    scale = tensors.get("a_scale")
    if scale_kind(spec.a_scale).per_channel and isinstance(scale, Tensor):
        if not same_shape(scale.shape, (tokens, 1)):
            raise SpecError(f"a_scale has shape {tuple(scale.shape)}; it needs {(tokens, 1)}")
        gathered["a_scale"] = take(scale.mT, index, index >= 0).mT
    return variant(spec, gather=False), gathered


def _expert_of_each_row(tensors: Mapping[str, Any], experts: int) -> Tensor:
    """A row that no expert owns gets the nearest."""
    _index(tensors, "cu_seqlens" if tensors.get("offs") is None else "offs")
    total = tensors["a"].shape[0]
    ends = boundaries(tensors, total)[1:]
    rows = torch.arange(total, device=ends.device)
    return torch.searchsorted(ends, rows, right=True).clamp_(max=experts - 1)
