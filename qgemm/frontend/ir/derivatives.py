"""The derivative of each element-wise operation, written in the language of epilogues."""

import math
from collections.abc import Callable

import qgemm.language as ql
from qgemm.frontend.ir.value import Value

# From the result's gradient, the result and the inputs, to each input's gradient or None. A rule
# reads the result where it can, since an output may already hold that.
Rule = Callable[..., tuple[Value | None, ...]]


def _constant(value: Value) -> float | None:
    node = value.trace.nodes[value.node]
    return node.constant if node.op == "constant" else None


def _extremum(beats: Callable[[Value, Value], Value]) -> Rule:
    """Ties go as in torch: `relu` passes nothing, `clamp` everything, and two values share."""

    def share(g: Value, result: Value, x: Value, other: Value) -> Value:
        if _constant(other) == 0:
            return ql.where(beats(result, other), g, 0.0)
        if _constant(other) is not None:
            return ql.where(beats(other, x), 0.0, g)
        return ql.where(beats(other, x), 0.0, ql.where(x == other, 0.5 * g, g))

    return lambda g, result, x, y: (share(g, result, x, y), share(g, result, y, x))


def _power(g: Value, result: Value, x: Value, y: Value) -> tuple[Value, Value]:
    return (
        ql.where(y == 0.0, 0.0, g * y * x ** (y - 1.0)),
        ql.where((x == 0.0) & (y >= 0.0), 0.0, g * result * ql.log(x)),
    )


def _flat(g: Value, result: Value, x: Value) -> tuple[Value]:
    """As in torch, a step function gives zeros, where `detach` gives no gradient at all."""
    return (ql.where(False, g, 0.0),)


RULES: dict[str, Rule] = {
    "add": lambda g, result, x, y: (g, g),
    "sub": lambda g, result, x, y: (g, -g),
    "mul": lambda g, result, x, y: (g * y, g * x),
    "div": lambda g, result, x, y: (g / y, -(g / y) * result),
    "floordiv": lambda g, result, x, y: (None, None),
    "mod": lambda g, result, x, y: (g, -g * (x // y)),
    "pow": _power,
    "neg": lambda g, result, x: (-g,),
    "abs": lambda g, result, x: (ql.where(x == 0.0, 0.0, ql.where(x < 0.0, -g, g)),),
    "minimum": _extremum(lambda x, y: x < y),
    "maximum": _extremum(lambda x, y: x > y),
    "where": lambda g, result, test, x, y: (None, ql.where(test, g, 0.0), ql.where(test, 0.0, g)),
    "exp": lambda g, result, x: (g * result,),
    "exp2": lambda g, result, x: (g * result * math.log(2),),
    "log": lambda g, result, x: (g / x,),
    "sqrt": lambda g, result, x: (0.5 * g / result,),
    "rsqrt": lambda g, result, x: (-0.5 * g * result * result * result,),
    "tanh": lambda g, result, x: (g * (1.0 - result * result),),
    "erf": lambda g, result, x: (g * ql.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "sigmoid": lambda g, result, x: (g * (result - result * result),),
    "logsigmoid": lambda g, result, x: (g * ql.sigmoid(-x),),
    "log2": lambda g, result, x: (g / (x * math.log(2)),),
    "log1p": lambda g, result, x: (g / (x + 1.0),),
    "expm1": lambda g, result, x: (g * ql.exp(x),),  # result + 1 would cancel
    "sin": lambda g, result, x: (g * ql.cos(x),),
    "cos": lambda g, result, x: (-g * ql.sin(x),),
    **dict.fromkeys(("floor", "ceil", "round", "sign"), _flat),
    **dict.fromkeys(("detach", "print", "uniform"), lambda g, result, x: (None,)),
    "round_randomly": lambda g, result, x, bits, mask: (g, None, None),
    "cast": lambda g, result, x: (g,),  # rounding passes its gradient straight through
}
