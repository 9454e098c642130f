"""Hands a call to Dynamo as one node, which AOTAutograd then traces down to operators.

A node's arguments are tensors and constants, so a function or a spec travels as a key. This file
imports Dynamo, which is slow, so only a compilation imports it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from qgemm import compat
from qgemm.errors import SpecError
from qgemm.frontend.constants import reached_by
from qgemm.frontend.epilogue import Epilogue, constant_key, epilogue_named
from qgemm.frontend.packed.layout import layout_named
from qgemm.frontend.packed.weight import PackedWeight
from qgemm.frontend.routing import Routing
from qgemm.frontend.spec import PROLOGUES, Spec, functions_of
from qgemm.planner.plan import Plan

Function = Callable[..., Any]

_FUNCTIONS = ("epilogue", *PROLOGUES)
_OPTIONS = tuple(field.name for field in fields(Spec) if field.name not in _FUNCTIONS)
_PACKED_B = "b.packed"  # in place of a PackedWeight: the name of its layout, and its tensors
_SYMBOLIC = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}

_guarded_handle = compat.likeness_guard()
_functions: dict[str, Function] = {}
_keys: dict[Any, str] = {}
_frozen: dict[str, tuple[Spec, dict[str, Any]]] = {}


@compat.assume_constant_text
def _key_of(
    handles: tuple[str, ...], options: tuple[Any, ...], names: tuple[str, ...], *constants: Any
) -> str:
    """Dynamo guards on each argument as it is read, so another spec compiles anew."""
    functions: list[Any] = [epilogue_named(handle) if handle else None for handle in handles]
    spec = Spec(**dict(zip(_FUNCTIONS + _OPTIONS, (*functions, *options), strict=True)))
    constexprs = dict(zip(names, constants, strict=True))
    identity = (spec, names, *(constant_key(*item) for item in constexprs.items()))
    key = _keys.setdefault(identity, f"{spec.epilogue.name}-{len(_keys)}")
    _frozen[key] = spec, constexprs
    return key


@torch.compiler.assume_constant_result
def constant_call(function: Function, *constants: Any) -> Any:
    """Runs a function that Dynamo need not trace."""
    return function(*constants)


@torch.compiler.assume_constant_result
def _name_of(function: Function) -> str:
    _functions[function.__name__] = function
    return function.__name__


def _refuse_negative_zero(value: float) -> None:
    """Dynamo makes a symbol of a float that has changed, and a symbol's zero has no sign."""
    if value == 0 and math.copysign(1, value) < 0:
        raise SpecError("torch.compile takes a ql.constexpr of -0.0 for 0.0; use dynamic=False")


_guard = compat.state_guard(
    partial(constant_key, "a constexpr"), partial(reached_by, "a constexpr")
)
_guard_positive_zero = compat.state_guard(_refuse_negative_zero)


def _watch(value: Any) -> None:
    """Dynamo's own guards take -0.0 for 0.0, and miss the state that only an epilogue reads."""
    if isinstance(value, (tuple, list)):  # it may be made in the graph, of values from outside
        for item in value:
            _watch(item)
    elif isinstance(value, float):
        if value == 0:
            negative = math.copysign(1, guard_scalar(value)) < 0
            (_guard if negative else _guard_positive_zero)(value)
    elif not (value is None or isinstance(value, (int, str, torch.dtype, torch.Tensor))):
        _guard(value)


def _freeze(spec: Spec, tensors: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    functions: Any = functions_of(spec)
    constexprs = [name for name in tensors for x in functions if name in x.constexprs]
    names = tuple([name for name in tensors if name in constexprs])
    given = [tensors[name] for name in names]
    _watch(given + [default for x in functions for _, default in x.changing_defaults])
    constants = [guard_scalar(x) if isinstance(x, (int, float)) else x for x in given]
    options = tuple([getattr(spec, name) for name in _OPTIONS])
    rest = {name: value for name, value in tensors.items() if name not in names}
    if isinstance(weight := rest.get("b"), PackedWeight):
        rest[_PACKED_B] = weight.layout.name, dict(weight.parts)
        del rest["b"]
    slots = [getattr(spec, name) for name in _FUNCTIONS]
    handles = tuple(["" if x is None else _guarded_handle(x) for x in slots])
    return _key_of(handles, options, names, *constants), rest


def _thaw(key: str, tensors: Mapping[str, Any]) -> tuple[Spec, dict[str, Any]]:
    spec, constexprs = _frozen[key]
    thawed = dict(constexprs)
    device = next((value.device for value in tensors.values() if isinstance(value, Tensor)), None)
    for name, value in tensors.items():
        dtype = _SYMBOLIC.get(type(value))
        if name == _PACKED_B:
            thawed["b"] = PackedWeight(layout_named(value[0]), dict(value[1]))
        elif dtype is None:
            thawed[name] = value
        elif name == "expected_rows":  # only a hint, which is not worth a graph for each value
            continue
        elif dtype.is_floating_point:  # torch keeps a float symbolic only through arithmetic
            thawed[name] = torch.ones((), dtype=dtype, device=device) * value
        else:
            thawed[name] = torch.scalar_tensor(value, dtype=dtype, device=device)
    functions: Any = functions_of(spec)
    for function in functions:
        function.likeness.note(key, thawed)
    return spec, thawed


@torch.compiler.allow_in_graph
def _call(name: str, *arguments: Any, **keywords: Any) -> Any:
    return _functions[name](*arguments, **keywords)


@torch.compiler.allow_in_graph
def _products(name: str, frozen: tuple[Any, ...], fp8: bool, routing: Any = None) -> Any:
    thawed = [part for product in frozen for part in _thaw(*product)]
    routed = {} if routing is None else {"routing": Routing(*routing)}
    return _functions[name](*thawed, fp8=fp8, **routed)


@torch.compiler.disable(
    reason="a product with a plan, or with a plan's spec, runs outside the graph"
)
def _outside_graph(product: Function, *arguments: Any) -> Any:
    return product(*arguments)


def call_in_graph(function: Function, *arguments: Any, **keywords: Any) -> Any:
    return _call(_name_of(function), *arguments, **keywords)


def product_in_graph(
    product: Function, spec: Spec, tensors: Mapping[str, Any], plan: Plan | None, fp8: bool
) -> Any:
    if plan is not None or not all(isinstance(x, Epilogue) for x in functions_of(spec)):
        return _outside_graph(product, spec, tensors, plan, fp8)
    return _products(_name_of(product), (_freeze(spec, tensors),), fp8)


def chain_in_graph(
    chain: Function, first: Spec, early: Any, second: Spec, late: Any, routing: Any, fp8: bool
) -> Any:
    routed = None if routing is None else tuple(routing)
    return _products(_name_of(chain), (_freeze(first, early), _freeze(second, late)), fp8, routed)
