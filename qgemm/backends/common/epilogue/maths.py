"""The device code of the IR's element-wise operations."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from qgemm.backends.common.dsl.flow import larger, select, smaller
from qgemm.backends.common.dsl.ptx import assemble
from qgemm.backends.common.epilogue import random_bits
from qgemm.backends.common.epilogue.angles import within_half_a_turn

_LOG2_E = math.log2(math.e)
_NEAR_ZERO = 0.25  # below this, a series replaces instructions whose error is absolute


def _instruction(name: str) -> Callable[..., Any]:
    def emit(*operands: Any) -> Any:
        text = f"{name} $0, " + ", ".join(f"${i + 1}" for i in range(len(operands))) + ";"
        return assemble(text, [Float32], *map(Float32, operands), pure=True)[0]

    return emit


_exp2, _log2 = _instruction("ex2.approx.ftz.f32"), _instruction("lg2.approx.f32")
_reciprocal, _floor = _instruction("rcp.approx.ftz.f32"), _instruction("cvt.rmi.f32.f32")
_sin, _cos = _instruction("sin.approx.ftz.f32"), _instruction("cos.approx.ftz.f32")
_abs, _minimum = _instruction("abs.f32"), _instruction("min.NaN.f32")


def _tanh(x: Any) -> Any:
    """The hardware's tanh has 11 bits. This has about 20, with a series where it would cancel."""
    square = x * x
    series = x + x * square * (square * (2 / 15) - 1 / 3)
    return select(square < 0.01, series, 1.0 - 2.0 * _reciprocal(_exp2(x * (2 * _LOG2_E)) + 1.0))


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The constant term comes first."""
    constant, *others = coefficients
    return _polynomial(x, others) * x + constant if others else constant


def _log1p(x: Any) -> Any:
    series = x * _polynomial(x, [(-1) ** i / (i + 1) for i in range(9)])
    return select(_abs(x) < _NEAR_ZERO, series, _log2(x + 1.0) * math.log(2))


def _expm1(x: Any) -> Any:
    series = x * _polynomial(x, [1 / math.factorial(i + 1) for i in range(6)])
    return select(_abs(x) < _NEAR_ZERO, series, _exp2(x * _LOG2_E) - 1.0)


def _sine(x: Any) -> Any:
    angle = within_half_a_turn(x)
    series = angle * _polynomial(angle * angle, [1.0, -1 / 6, 1 / 120])
    return select(_abs(angle) < _NEAR_ZERO, series, _sin(angle))


def _sign(x: Any) -> Any:
    kind = type(x)
    return select(x > 0, kind(1), select(x < 0, kind(-1), kind(0)))


def _same(x: Any) -> Any:
    return x


def _by_kind(floats: Callable[..., Any], integers: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: (floats if isinstance(operands[0], Float32) else integers)(*operands)


def _in_int64(operation: Callable[..., Any]) -> Callable[..., Any]:
    """For an operation whose integer result can outgrow 32 bits."""
    return _by_kind(operation, lambda *operands: operation(*map(Int64, operands)))


def _remainder(x: Any, y: Any) -> Any:
    """Python's: it takes the sign of the divisor."""
    truncated = x % y
    return select((truncated != 0) & ((truncated < 0) ^ (y < 0)), truncated + y, truncated)


def _or_zero(divide: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: select(y == 0, 0, divide(x, select(y == 0, 1, y)))


def _float_quotient(x: Any, y: Any) -> Any:
    return select(y == 0, x / y, _floor((x - _remainder(x, y)) / y + 0.5))


def _shifted(shift: Callable[..., Any], overflow: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: select((y < 0) | (y > 63), overflow(Int64(x)), shift(Int64(x), Int64(y)))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": _in_int64(operator.add),
    "sub": _in_int64(operator.sub),
    "mul": _in_int64(operator.mul),
    "div": _instruction("div.full.f32"),
    "floordiv": _by_kind(_float_quotient, _or_zero(operator.floordiv)),
    "mod": _by_kind(_remainder, _or_zero(_remainder)),
    "pow": lambda x, y: Float32(cute.math.pow(x, y)),
    "neg": _in_int64(operator.neg),
    "abs": _by_kind(_abs, lambda x: larger(x, -Int64(x))),
    "minimum": _by_kind(_minimum, smaller),
    "maximum": _by_kind(_instruction("max.NaN.f32"), larger),
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": lambda x, y: (x == y) ^ True,  # true of NaN
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": lambda x: x ^ (-1 if isinstance(x, Int32 | Int64) else True),
    "shift_left": _shifted(operator.lshift, lambda x: 0),
    "shift_right": _shifted(operator.rshift, lambda x: x >> 63),
    "where": select,
    "exp": lambda x: _exp2(x * _LOG2_E),
    "exp2": _exp2,
    "log": lambda x: _log2(x) * math.log(2),
    "sqrt": _instruction("sqrt.approx.f32"),
    "rsqrt": _instruction("rsqrt.approx.f32"),
    "tanh": _tanh,
    "erf": lambda x: Float32(cute.math.erf(x)),
    "sigmoid": lambda x: _reciprocal(1.0 + _exp2(x * -_LOG2_E)),
    "logsigmoid": lambda x: _minimum(x, 0.0) - _log1p(_exp2(_abs(x) * -_LOG2_E)),
    "log2": _log2,
    "log1p": _log1p,
    "expm1": _expm1,
    "sin": _sine,
    "cos": lambda x: _cos(within_half_a_turn(x)),
    "floor": _by_kind(_floor, _same),
    "ceil": _by_kind(_instruction("cvt.rpi.f32.f32"), _same),
    "round": _by_kind(_instruction("cvt.rni.f32.f32"), _same),
    "sign": _sign,
    "detach": _same,
    "print": _same,
    "row_key": random_bits.row_key,
    "random_bits": random_bits.random_bits,
    "uniform": random_bits.uniform,
    "round_randomly": random_bits.round_randomly,
}


PACKED = ("add", "sub", "mul")


def packed(op: str, x: Sequence[Any], y: Sequence[Any]) -> tuple[Any, Any]:
    """Two fp32 results from one of data-centre Blackwell's f32x2 instructions."""
    return getattr(cute.arch, f"{op}_packed_f32x2")(tuple(x), tuple(y), rnd="rn", ftz=False)
