"""The values that an epilogue computes with, and the advice given when it misuses one."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import torch

from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.dtypes import Kind
from qgemm.frontend.ir.ops import BITWISE, OPS
from qgemm.frontend.ir.program import Output
from qgemm.frontend.ir.random_bits import KEY_STEP, signed
from qgemm.frontend.ir.trace import Trace, current_trace, mistake
from qgemm.frontend.ir.widths import Width
from qgemm.values import python_number

Operand: TypeAlias = "Value | float"

_KINDS: tuple[Kind, ...] = ("bool", "int", "float")
_WORKING_DTYPE = {"bool": "bool", "int": "int64", "float": "float32"}
_LARGEST_UNROLLED_POWER = 64
_DROPPED_BITS = {"bfloat16": 0xFFFF, "float16": 0x1FFF}  # of an fp32, by rounding to these
_LEAST_NORMAL_HALF = torch.finfo(torch.float16).smallest_normal


def _operator(op: str, swapped: bool = False) -> Callable[..., "Value"]:
    return lambda *operands: apply(op, *(reversed(operands) if swapped else operands))


def _operators(op: str) -> tuple[Callable[["Value", Operand], "Value"], ...]:
    return _operator(op), _operator(op, swapped=True)


class Value:
    """A matrix, or something that broadcasts to one, while an epilogue is traced."""

    __array_ufunc__ = None  # numpy's scalars then defer to the reflected operators

    def __init__(self, trace: Trace, node: int, stored_as: str | None = None) -> None:
        self.trace, self.node, self.stored_as = trace, node, stored_as

    @property
    def kind(self) -> Kind:
        return self.trace.nodes[self.node].kind

    def to(self, dtype: torch.dtype, seed: "Operand | None" = None) -> "Value":
        """Rounds to `dtype`, stochastically with a `seed`, and sets a returned value's dtype."""
        name = dtypes.name_of(dtype)
        if not isinstance(dtype, torch.dtype) or name not in dtypes.BYTES or name == "float64":
            known = ", ".join(known for known in dtypes.BYTES if known != "float64")
            raise mistake(f".to() got {dtype!r}; it needs a torch dtype among {known}")
        value = lift(self) if seed is None else _round_randomly(lift(self), name, seed)
        return Value(self.trace, _cast(value, name).node, stored_as=name)

    def detach(self) -> "Value":
        """The same value, through which no gradient passes."""
        return Value(self.trace, apply("detach", self).node, self.stored_as)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __and__, __rand__ = _operators("and")
    __or__, __ror__ = _operators("or")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _operators("shift_left")
    __rshift__, __rrshift__ = _operators("shift_right")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")
    __eq__ = _operator("eq")  # type: ignore[assignment]
    __ne__ = _operator("ne")  # type: ignore[assignment]
    __rpow__ = _operator("pow", swapped=True)
    __neg__, __abs__, __invert__ = map(_operator, ("neg", "abs", "not"))
    __hash__ = object.__hash__

    def __pow__(self, power: Operand) -> "Value":
        power = python_number(power)
        if isinstance(power, Value) or not abs(power) <= _LARGEST_UNROLLED_POWER:
            return apply("pow", self, power)
        if abs(power) == 0.5:
            return apply("sqrt" if power > 0 else "rsqrt", self)
        if power != int(power):
            return apply("pow", self, power)
        base = promote(self, "float" if isinstance(power, float) else "int")
        return _integer_power(base, int(power)) if power >= 0 else 1 / base**-power

    def __pos__(self) -> "Value":
        return self

    def __bool__(self) -> NoReturn:
        raise mistake(
            "a traced value has no single truth value, so `if`, `and`, `or`, `not`, min and max "
            "cannot take it; use ql.where(condition, x, y), &, |, ~, ql.minimum or ql.maximum, "
            "or annotate the parameter ql.constexpr"
        )

    def __float__(self) -> NoReturn:
        raise mistake(
            "a traced value is not a Python number, so math functions, float() and int() cannot "
            "take it; use qgemm.language (ql.exp, ql.sqrt, ...) or x.to(dtype)"
        )

    __int__ = __index__ = __float__

    def __getitem__(self, index: object) -> NoReturn:
        raise mistake(
            "a traced value cannot be indexed or unpacked; use ql.split_pairs or ql.split_halves "
            "for its columns, or annotate the parameter ql.Table"
        )

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
        name = getattr(function, "__name__", function)
        raise mistake(
            f"torch's {name} cannot take a traced value; use qgemm.language (ql.exp, ql.gelu, "
            "...), and pass tensors as annotated parameters"
        )

    def __repr__(self) -> str:
        return f"<traced {self.kind} %{self.node}>"


class Table:
    """A small tensor, read at traced indices: `table[i, j]`. An index out of range reads zero."""

    def __init__(self, name: str, kind: Kind) -> None:
        self.name, self._kind = name, kind

    def __getitem__(self, index: "Operand | tuple[Operand, ...]") -> Value:
        indices = [lift(i) for i in (index if isinstance(index, tuple) else (index,))]
        if any(i.kind != "int" for i in indices):
            raise mistake(f"{self.name} needs integer indices; convert with .to(torch.int32)")
        return record("table", indices, self._kind, self.name)

    def __iter__(self) -> NoReturn:
        raise mistake(f"{self.name} is a ql.Table; read it at indices, as in {self.name}[i, j]")


@dataclass(frozen=True)
class Finished:
    """A reduced or a quantised value, which can only be returned."""

    value: Value
    function: str
    output: Output
    can_be_kept: bool = False

    def _refuse(self, *_: object) -> NoReturn:
        raise mistake(
            f"the result of ql.{self.function} can only be returned; return it, and finish the "
            "arithmetic outside the epilogue" + ", or use axis=1, keepdim=True" * self.can_be_kept
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __neg__ = __pow__ = __bool__ = to = _refuse


def lift(operand: object) -> Value:
    """A traced value as it is, or a Python number as a constant."""
    trace, operand = current_trace(), python_number(operand)
    if isinstance(operand, Value):
        if operand.trace is not trace:
            raise mistake("this value was kept from another trace; compute it in this epilogue")
        return operand
    if isinstance(operand, bool):
        return Value(trace, trace.add("constant", (), "bool", repr(operand)))
    if isinstance(operand, numbers.Integral) and -(2**63) <= int(operand) < 2**63:
        return Value(trace, trace.add("constant", (), "int", repr(int(operand))))
    if isinstance(operand, numbers.Real):
        return Value(trace, trace.add("constant", (), "float", repr(float(operand))))
    if isinstance(operand, Finished):
        operand._refuse()
    advice = {
        Table: "read a table at indices, as in table[i, j]",
        torch.Tensor: "pass a tensor as an annotated parameter, such as `bias: ql.PerColumn`",
        type(None): "test an optional parameter with `is None` before using it",
    }
    way_out = next((f"; {text}" for kind, text in advice.items() if isinstance(operand, kind)), "")
    raise mistake(f"expected a traced value or a number, got {type(operand).__name__}{way_out}")


def record(op: str, inputs: list[Value], kind: Kind, detail: str = "") -> Value:
    trace, nodes = current_trace(), [value.node for value in inputs]
    return Value(trace, trace.add(op, nodes, kind, detail, trace.common_width(nodes)))


def _cast(value: Value, dtype: str) -> Value:
    if dtype == _WORKING_DTYPE[value.kind]:
        return value
    return record("cast", [value], dtypes.kind_of(dtype), dtype)


def promote(value: Value, least: Kind) -> Value:
    if _KINDS.index(value.kind) >= _KINDS.index(least):
        return value
    node = value.trace.nodes[value.node]
    if node.op == "constant":
        return lift(float(node.constant) if least == "float" else int(node.constant))
    return _cast(value, _WORKING_DTYPE[least])


def promote_together(operands: tuple[object, ...], least: Kind = "bool") -> list[Value]:
    values = [lift(operand) for operand in operands]
    kind = _KINDS[max(_KINDS.index(k) for k in (least, *(value.kind for value in values)))]
    return [promote(value, kind) for value in values]


def apply(op: str, *operands: object) -> Value:
    """Records an element-wise operation."""
    conditions = [_cast(lift(operands[0]), "bool")] if op == "where" else []
    values = promote_together(operands[len(conditions) :], OPS[op].least)
    if op in BITWISE and values[0].kind == "float":
        raise mistake(
            "&, |, ^, ~, << and >> need booleans or integers, got a float; put each comparison "
            "in parentheses"
        )
    return record(op, conditions + values, OPS[op].result or values[0].kind)


def position(op: str) -> Value:
    trace = current_trace()
    return Value(trace, trace.add(op, (), "int", width=Width() if op == "column_index" else None))


def row_key(seed: Operand) -> Value:
    """What a row's random numbers are drawn from."""
    seed = python_number(seed)
    value = lift(signed(seed) if type(seed) is int and 0 <= seed < 2**64 else seed)
    if value.kind != "int":
        raise mistake(
            f"seed is a {value.kind}; it needs to be an integer of 64 bits, such as a ql.Scalar "
            "that is given an int or an int64 tensor"
        )
    return apply("row_key", value, position("group_index"), position("row_index"))


def random_bits(key: Value) -> Value:
    return apply("random_bits", key, position("column_index"))


def _round_randomly(x: Value, dtype: str, seed: Operand) -> Value:
    """One of the two values of `dtype` round `x`, with `x` for its mean."""
    # Under the key of `ql.rand`, the elements that a dropout keeps would round with a bias.
    bits = random_bits(row_key(seed) ^ KEY_STEP)
    if dtype == "bool":
        raise mistake("stochastic rounding has no meaning for bool; compare with ql.rand(seed)")
    if dtype not in _DROPPED_BITS:
        if dtype == "float32" or x.kind != "float":
            return x
        below = apply("floor", x)
        return below + (apply("uniform", bits) < x - below)
    x, mask = promote(x, "float"), lift(_DROPPED_BITS[dtype])
    if dtype == "bfloat16":
        return record("round_randomly", [x, bits, mask], "float")
    # Subnormal halves are as far apart as the least normal ones, so they are rounded among those.
    outward = apply("where", x < 0.0, -_LEAST_NORMAL_HALF, _LEAST_NORMAL_HALF)
    offset = apply("where", abs(x) < _LEAST_NORMAL_HALF, outward, 0.0)
    return record("round_randomly", [x + offset, bits, mask], "float") - offset


def _integer_power(base: Value, power: int) -> Value:
    if power <= 1:
        return base if power else promote(lift(1), base.kind)
    root = _integer_power(base, power // 2)
    return root * root * base if power % 2 else root * root
