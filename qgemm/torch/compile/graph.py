"""Hands a call to Dynamo as one node, which AOTAutograd then traces down to operators.

A node's arguments are tensors and constants, so a function or a spec travels as a key.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from qgemm import compat
from qgemm.frontend.epilogue import Epilogue, constant_key, epilogue_named
from qgemm.frontend.routing import Routing
from qgemm.frontend.spec import Spec
from qgemm.planner.plan import Plan
from qgemm.torch.compile.guards import watch_constants

Function = Callable[..., Any]

_OPTIONS = tuple(field.name for field in fields(Spec) if field.name != "epilogue")
_SYMBOLIC = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}

_guarded_handle = compat.likeness_guard()
_functions: dict[str, Function] = {}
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
def constant_call(function: Function, *constants: Any) -> Any:
    """Runs a function that Dynamo need not trace."""
    return function(*constants)


@torch.compiler.assume_constant_result
def _name_of(function: Function) -> str:
    _functions[function.__name__] = function
    return function.__name__


def _freeze(spec: Spec, tensors: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    epilogue: Any = spec.epilogue
    names = tuple([name for name in tensors if name in epilogue.constexprs])
    watch_constants(epilogue, tensors)
    given = [tensors[name] for name in names]
    constants = [guard_scalar(x) if isinstance(x, (int, float)) else x for x in given]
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
def _call(name: str, *arguments: Any, **keywords: Any) -> Any:
    return _functions[name](*arguments, **keywords)


@torch.compiler.allow_in_graph
def _product(name: str, key: str, tensors: dict[str, Any], fp8: bool) -> Any:
    return _functions[name](*_thaw(key, tensors), None, fp8)


@torch.compiler.allow_in_graph
def _chain(name: str, first: Any, second: Any, routing: Any, fp8: bool) -> Any:
    routed = None if routing is None else Routing(*routing)
    return _functions[name](*_thaw(*first), *_thaw(*second), routing=routed, fp8=fp8)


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
    if plan is not None or not isinstance(spec.epilogue, Epilogue):
        return _outside_graph(product, spec, tensors, plan, fp8)
    return _product(_name_of(product), *_freeze(spec, tensors), fp8)


def chain_in_graph(
    chain: Function, first: Spec, early: Any, second: Spec, late: Any, routing: Any, fp8: bool
) -> Any:
    routed = None if routing is None else tuple(routing)
    return _chain(_name_of(chain), _freeze(first, early), _freeze(second, late), routed, fp8)
