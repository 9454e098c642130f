"""Hands a product to Dynamo as one node, which AOTAutograd then traces down to operators.

A node's arguments are tensors and constants, so a spec travels as a key. This file imports Dynamo,
which is slow, so only a compilation imports it.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from qgemm import compat
from qgemm.errors import SpecError
from qgemm.frontend.epilogue import Epilogue, constant_key, epilogue_named
from qgemm.frontend.spec import Spec
from qgemm.planner.plan import Plan
from qgemm.quantization import dequantize, quantize
from qgemm.routing import Routing
from qgemm.torch.loss import linear_cross_entropy
from qgemm.torch.products import chain, product
from qgemm.torch.watching import watch_constants

_OPTIONS = tuple(field.name for field in fields(Spec) if field.name != "epilogue")
_SYMBOLIC = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}

_guard_identity, _guarded_handle = compat.identity_guard(), compat.likeness_guard()
_keys: dict[Any, str] = {}
_frozen: dict[str, tuple[Spec, dict[str, Any]]] = {}


@torch.compiler.assume_constant_result
def _key_of(handle: str, options: tuple[Any, ...], names: tuple[str, ...], *constants: Any) -> str:
    """Dynamo guards on each argument as it is read, so another spec compiles anew."""
    spec = Spec(epilogue=epilogue_named(handle), **dict(zip(_OPTIONS, options, strict=True)))
    constexprs = dict(zip(names, constants, strict=True))
    identity = (spec, names, *(constant_key(*item) for item in constexprs.items()))
    key = _keys.setdefault(identity, f"{spec.epilogue.name}-{len(_keys)}")
    _frozen[key] = spec, constexprs
    return key


@torch.compiler.assume_constant_result
def constant_call(function: Callable[..., Any], *constants: Any) -> Any:
    """Runs a function that Dynamo need not trace."""
    return function(*constants)


def _constant(value: Any) -> Any:
    if callable(value):  # Dynamo would take two closures of the same code for one function
        if _guard_identity is None:
            raise SpecError("this torch cannot compile a function that is passed as a ql.constexpr")
        _guard_identity(value)
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _freeze(spec: Spec, tensors: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    epilogue: Any = spec.epilogue
    names = tuple([name for name in tensors if name in epilogue.constexprs])
    constants = [_constant(tensors[name]) for name in names]
    options = tuple([getattr(spec, name) for name in _OPTIONS])
    rest = {name: value for name, value in tensors.items() if name not in names}
    return _key_of(_guarded_handle(epilogue), options, names, *constants), rest


def _thaw(key: str, tensors: Mapping[str, Any]) -> tuple[Spec, dict[str, Any]]:
    spec, constexprs = _frozen[key]
    thawed = dict(constexprs)
    device = next((value.device for value in tensors.values() if isinstance(value, Tensor)), None)
    for name, value in tensors.items():
        dtype = _SYMBOLIC.get(type(value))
        if dtype is None:
            thawed[name] = value
        elif name != "expected_rows":  # only a hint, which is not worth a graph for each value
            thawed[name] = torch.scalar_tensor(value, dtype=dtype, device=device)
    epilogue: Any = spec.epilogue
    epilogue.likeness.note(key, thawed)
    return spec, thawed


@torch.compiler.allow_in_graph
def _product(key: str, tensors: dict[str, Any], fp8: bool) -> Any:
    return product(*_thaw(key, tensors), None, fp8)


@torch.compiler.allow_in_graph
def _chain(first: Any, second: Any, routing: tuple[Tensor, ...] | None, fp8: bool) -> Any:
    routed = None if routing is None else Routing(*routing)
    return chain(*_thaw(*first), *_thaw(*second), routing=routed, fp8=fp8)


def product_in_graph(spec: Spec, tensors: Mapping[str, Any], plan: Plan | None, fp8: bool) -> Any:
    if plan is not None or not isinstance(spec.epilogue, Epilogue):
        return _outside_graph(spec, tensors, plan, fp8)
    watch_constants(spec.epilogue, tensors)
    return _product(*_freeze(spec, tensors), fp8)


def chain_in_graph(
    first: Spec, early: Any, second: Spec, late: Any, routing: Routing | None, fp8: bool
) -> Any:
    watch_constants(first.epilogue, early)
    watch_constants(second.epilogue, late)
    routed = None if routing is None else tuple(routing)
    return _chain(_freeze(first, early), _freeze(second, late), routed, fp8)


@torch.compiler.allow_in_graph
def loss_in_graph(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignored: int, reduction: str
) -> Tensor:
    return linear_cross_entropy(x, weight, target, bias, ignore_index=ignored, reduction=reduction)


@torch.compiler.allow_in_graph
def quantize_in_graph(
    x: Tensor, scale: str, dtype: Any, axis: int, rounding: str, cu_seqlens: Any, index: Any
) -> tuple[Tensor, ...]:
    return quantize(x, scale, dtype, axis, rounding=rounding, cu_seqlens=cu_seqlens, index=index)


@torch.compiler.allow_in_graph
def dequantize_in_graph(
    values: Tensor, scales: Tensor, scale: str, dtype: Any, axis: int, whole: Any, cu_seqlens: Any
) -> Tensor:
    return dequantize(values, scales, scale, dtype, axis, global_scale=whole, cu_seqlens=cu_seqlens)


_outside_graph = torch.compiler.disable(
    product, reason="a product with a plan, or with a plan's spec, runs outside the graph"
)
