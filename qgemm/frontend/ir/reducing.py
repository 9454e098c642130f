"""Records the language's reductions, and checks their options."""

from typing import Any, NamedTuple

import torch

from qgemm.frontend.ir.program import BLOCK_REDUCTION, MAX_TOP, ROW_REDUCTION, Columns, Output
from qgemm.frontend.ir.trace import mistake
from qgemm.frontend.ir.value import Finished, Operand, Value, lift, promote
from qgemm.frontend.ir.widths import Width
from qgemm.values import python_number

_AXES = "axis=1 (one value per row) or axis=0 (one per column)"


class Top(NamedTuple):
    values: Finished
    indices: Finished


def check_axis(function: str, axis: int | None, choices: str) -> int:
    """As 0 or 1."""
    axis = python_number(axis)
    if type(axis) is not int or axis not in (0, 1, -1, -2):
        raise mistake(f"axis is {axis!r}; ql.{function} needs {choices}")
    return axis % 2


def _operand(function: str, x: Operand, dtype: torch.dtype | None) -> tuple[str, Value]:
    """The entry of `REDUCTIONS` to use, and the value as that takes it."""
    value = lift(x)
    if dtype in (None, torch.float32):
        return function, promote(value, "float")
    if dtype != torch.int64:
        raise mistake(f"dtype is {dtype!r}; ql.{function} needs torch.float32 or torch.int64")
    if value.kind == "float":
        raise mistake(
            f"ql.{function} with dtype=torch.int64 needs integers or booleans, got a float; "
            "convert it with .to(torch.int64)"
        )
    return f"exact_{function}", promote(value, "int")


def reduce(
    function: str,
    x: Operand,
    axis: int | None,
    keepdim: bool = False,
    block: int | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """A `Value` with `keepdim` or `block`, and otherwise something that can only be returned."""
    block = python_number(block)
    if keepdim not in (False, True):
        raise mistake(f"keepdim is {keepdim!r}; it needs to be True or False")
    if block is not None and (type(block) is not int or block < 1):
        raise mistake(
            f"block is {block!r}; it needs a positive Python integer, such as a ql.constexpr"
        )
    axis = check_axis(function, 1 if axis is None and block else axis, _AXES)
    name, value = _operand(function, x, dtype)
    if not (keepdim or block):
        stored = "float32" if value.kind == "float" else "int64"
        output = Output(value.node, Columns(), stored, name, axis)
        return Finished(value, function, output, can_be_kept=True)
    if axis == 0:
        raise mistake(
            f"ql.{function} takes {'block' if block else 'keepdim=True'} only with axis=1; along "
            "axis=0 it can only be returned"
        )
    return keep(name, value, block)


def keep(name: str, value: Value, block: int | None) -> Value:
    """An entry of `REDUCTIONS` over each row, or over each block of one, spread back over it."""
    trace, source, kind = value.trace, value.node, value.kind
    if not trace.widths[source]:  # it is as wide as what it meets, or else as the accumulator
        source = trace.add("cast", [source], kind, "int64" if kind == "int" else "float32", Width())
    if not block:
        return Value(trace, trace.add(ROW_REDUCTION, [source], kind, name))
    detail, width = f"{name}, {block}", trace.widths[source]
    return Value(trace, trace.add(BLOCK_REDUCTION, [source], kind, detail, width))


def find(function: str, x: Operand, axis: int) -> Finished:
    """The index of the largest or the least element."""
    axis, exact = check_axis(function, axis, _AXES), lift(x).kind == "int"
    name, value = _operand(function, x, torch.int64 if exact else None)
    return Finished(value, function, Output(value.node, Columns(), "int64", name, axis))


def find_top(x: Operand, k: int) -> Top:
    k, value = python_number(k), promote(lift(x), "float")
    if type(k) is not int or not 1 <= k <= MAX_TOP:
        raise mistake(
            f"k is {k!r}; ql.topk needs a Python integer from 1 to {MAX_TOP}, such as a "
            "ql.constexpr"
        )
    parts = (Output(value.node, Columns(), dtype, "topk", 1, k=k) for dtype in ("float32", "int64"))
    return Top(*(Finished(value, "topk", part) for part in parts))
