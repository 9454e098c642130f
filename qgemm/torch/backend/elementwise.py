"""The element-wise ATen operations that are left after Inductor's decompositions, in `ql`."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import SymInt
from torch.fx import Node, map_arg

import qgemm.language as ql
from qgemm.frontend.formats import dtypes
from qgemm.frontend.ir.value import lift
from qgemm.torch.backend.nodes import CAST, is_tensor, op_of, value_of

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
RESULT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.bool)


def _scaled(x: Any, alpha: Any) -> Any:
    return x if not isinstance(alpha, ql.Value) and alpha == 1 else x * alpha


def _logical(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: op(*(lift(x).to(torch.bool) for x in values))


_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_SAME_NAME = (
    "abs", "clamp", "erf", "exp", "exp2", "log", "maximum", "minimum", "relu", "rsqrt", "sigmoid",
    "silu", "sqrt", "tanh", "where", "gelu", "sin", "cos", "log2", "log1p", "expm1", "floor",
    "ceil", "sign", "isnan",
)  # fmt: skip
_ATEN: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **{name: getattr(ql, name) for name in _SAME_NAME},
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": operator.pow,
    "reciprocal": lambda x: 1 / x,
    "clamp_min": ql.maximum,
    "clamp_max": ql.minimum,
    "log10": lambda x: ql.log(x) * math.log10(math.e),
    "round": ql.round,
    "clone": lambda x, memory_format=None: x,
    "logical_not": _logical(operator.invert),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "bitwise_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}
_MEANINGS = {f"aten.{name}": meaning for name, meaning in _ATEN.items()}
_MEANINGS |= {CAST: lambda x, dtype: x.to(dtype), "prims.fma": lambda x, y, z: x * y + z}


def is_elementwise(node: Node, widens: bool = False) -> bool:
    """`widens`: it may cast FP8, which only a product's operand can be.

    Integer results stay out, since an epilogue's integers do not wrap as narrower ones do.
    """
    widening = widens and op_of(node) == CAST and value_of(node.all_input_nodes[0]).dtype in FP8
    return (
        op_of(node) in _MEANINGS
        and is_tensor(node)
        and value_of(node).dtype in RESULT_DTYPES
        and node.kwargs.keys().isdisjoint(("rounding_mode", "decimals"))
        and (widening or all(map(_is_readable, node.all_input_nodes)))
    )


def _is_readable(node: Node) -> bool:
    if not is_tensor(node):
        return isinstance(value_of(node), SymInt)
    name = dtypes.name_of(value_of(node).dtype)
    return name in dtypes.BYTES and name != "float64"


def rounded(value: ql.Value, dtype: torch.dtype) -> ql.Value:
    return value if value.stored_as == dtypes.name_of(dtype) else value.to(dtype)


def evaluate(node: Node, values: Mapping[Node, ql.Value]) -> ql.Value:
    """In fp32, as Inductor does. Only casts and comparisons round."""
    look_up: Any = values.__getitem__
    arguments: Any = map_arg(node.args, look_up)
    keywords: Any = map_arg(node.kwargs, look_up)
    if op_of(node).removeprefix("aten.") in _COMPARISONS:
        arguments = _as_compared(node, arguments)
    result = lift(_MEANINGS[op_of(node)](*arguments, **keywords))
    if value_of(node).dtype == torch.bool:
        return result.to(torch.bool)
    return result if result.kind == "float" else result.to(torch.float32)


def _as_compared(node: Node, values: list[Any]) -> list[ql.Value]:
    """torch compares in the operands' common dtype, so 0.1 equals a bf16 0.1."""
    operands: Any = node.args
    given: Any = [
        value_of(x) if is_tensor(x) else 0 if isinstance(x, Node) else x for x in operands
    ]
    dtype = torch.result_type(*given)
    return [rounded(lift(x), dtype) if dtype.is_floating_point else lift(x) for x in values]
