"""Records the language's reductions, and checks their options."""

import torch

from qgemm.frontend.ir.program import Columns, Output
from qgemm.frontend.ir.trace import mistake
from qgemm.frontend.ir.value import Finished, Operand, Value, lift, promote
from qgemm.values import python_number

_AXES = "axis=1 (one value per row) or axis=0 (one per column)"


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


def reduce(function: str, x: Operand, axis: int, dtype: torch.dtype | None = None) -> Finished:
    axis = check_axis(function, axis, _AXES)
    name, value = _operand(function, x, dtype)
    stored = "float32" if value.kind == "float" else "int64"
    return Finished(value, function, Output(value.node, Columns(), stored, name, axis))


def find(function: str, x: Operand, axis: int) -> Finished:
    """The index of the largest or the least element."""
    axis, exact = check_axis(function, axis, _AXES), lift(x).kind == "int"
    name, value = _operand(function, x, torch.int64 if exact else None)
    return Finished(value, function, Output(value.node, Columns(), "int64", name, axis))
