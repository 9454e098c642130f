"""The language of epilogues: `import qgemm.language as ql`. See docs/epilogues.md."""

import math
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import torch

from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.quantizer import check_quantizer
from qgemm.frontend.formats.scale_kinds import kinds_that
from qgemm.frontend.ir.blocks import Blocks
from qgemm.frontend.ir.program import WHOLE, Columns, Output, Quantized
from qgemm.frontend.ir.reducing import Top, check_axis, find, find_top, reduce
from qgemm.frontend.ir.suggestions import nearest
from qgemm.frontend.ir.trace import current_trace, mistake
from qgemm.frontend.ir.value import (
    Finished,
    Operand,
    Table,
    Value,
    apply,
    lift,
    position,
    promote,
    promote_together,
    random_bits,
    record,
    row_key,
)
from qgemm.frontend.ir.widths import Width
from qgemm.values import python_number

__all__ = [
    "Blocks", "PerColumn", "PerRow", "Scalar", "Table", "Tile", "Value", "abs", "argmax", "argmin",
    "ceil", "clamp", "column_index", "constexpr", "cos", "dropout", "erf", "exp", "exp2", "expm1",
    "floor", "gelu", "group_index", "isnan", "join_halves", "join_pairs", "log", "log1p", "log2",
    "logsigmoid", "logsumexp", "max", "maximum", "mean", "min", "minimum", "print", "quantize",
    "rand", "relu", "round", "row_index", "rsqrt", "sigmoid", "sign", "silu", "sin", "softplus",
    "split_halves", "split_pairs", "sqrt", "sum", "tanh", "topk", "where",
]  # fmt: skip


class Scalar(Value):
    """A Python number or a one-element tensor. A new value never recompiles."""


class PerRow(Value):
    """One value for each row, with the result's leading dimensions or without."""


class PerColumn(Value):
    """One value for each column, or one such row for each batch or group."""


class Tile(Value):
    """A matrix with the result's rows. Its width is that of the value it meets."""


constexpr: TypeAlias = Annotated[Any, "constexpr"]  # a Python value, fixed at compile time


def where(condition: Operand, x: Operand, y: Operand) -> Value:
    return apply("where", condition, x, y)


def minimum(x: Operand, y: Operand) -> Value:
    return apply("minimum", x, y)


def maximum(x: Operand, y: Operand) -> Value:
    return apply("maximum", x, y)


def clamp(x: Operand, min: "Operand | None" = None, max: "Operand | None" = None) -> Value:
    if min is None and max is None:
        raise mistake("ql.clamp needs min, max or both")
    floored = lift(x) if min is None else maximum(x, min)
    return floored if max is None else minimum(floored, max)


def abs(x: Operand) -> Value:
    return apply("abs", x)


def exp(x: Operand) -> Value:
    return apply("exp", x)


def exp2(x: Operand) -> Value:
    return apply("exp2", x)


def expm1(x: Operand) -> Value:
    return apply("expm1", x)


def log(x: Operand) -> Value:
    value = lift(x)
    if value.trace.nodes[value.node].op != "uniform":
        return apply("log", value)
    # Just below 1 the hardware's logarithm is zero, which would make Gumbel noise infinite.
    return where(value > 0.5, log1p(value - 1.0), apply("log", value))


def log2(x: Operand) -> Value:
    return apply("log2", x)


def log1p(x: Operand) -> Value:
    return apply("log1p", x)


def sin(x: Operand) -> Value:
    return apply("sin", x)


def cos(x: Operand) -> Value:
    return apply("cos", x)


def floor(x: Operand) -> Value:
    return apply("floor", x)


def ceil(x: Operand) -> Value:
    return apply("ceil", x)


def round(x: Operand) -> Value:
    """A half goes to the even neighbour."""
    return apply("round", x)


def sign(x: Operand) -> Value:
    return apply("sign", x)


def isnan(x: Operand) -> Value:
    return apply("ne", x, x)


def sqrt(x: Operand) -> Value:
    return apply("sqrt", x)


def rsqrt(x: Operand) -> Value:
    return apply("rsqrt", x)


def tanh(x: Operand) -> Value:
    return apply("tanh", x)


def erf(x: Operand) -> Value:
    return apply("erf", x)


def sigmoid(x: Operand) -> Value:
    return apply("sigmoid", x)


def logsigmoid(x: Operand) -> Value:
    return apply("logsigmoid", x)


def softplus(x: Operand, beta: Operand = 1, threshold: Operand = 20) -> Value:
    """log(1 + exp(beta * x)) / beta, or `x` where beta * x is above `threshold`."""
    x = promote(lift(x), "float")
    plain = not isinstance(beta, Value) and beta == 1
    scaled = x if plain else x * beta
    smooth = 0.0 - logsigmoid(-scaled)
    return where(scaled > threshold, x, smooth if plain else smooth / beta)


def relu(x: Operand) -> Value:
    return maximum(x, 0)


def silu(x: Operand) -> Value:
    return sigmoid(x) * x


def gelu(x: Operand, approximate: str = "none") -> Value:
    if approximate == "none":
        return (0.5 * erf(x * math.sqrt(0.5)) + 0.5) * x
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel
        slope = math.sqrt(8 / math.pi)
        return sigmoid((x * x * (0.044715 * slope) + slope) * x) * x
    raise mistake(f"approximate is {approximate!r}; ql.gelu needs 'none' or 'tanh'")


def rand(seed: Operand) -> Value:
    """Uniform in (0, 1): a function of the seed and of the element's group, row and column."""
    return apply("uniform", random_bits(row_key(seed)))


def dropout(x: Operand, p: Operand, seed: Operand) -> Value:
    """Zero with probability `p`, and otherwise x / (1 - p)."""
    p = python_number(p)
    if not isinstance(p, Value | int | float) or not (isinstance(p, Value) or 0 <= p <= 1):
        raise mistake(f"p is {p!r}; ql.dropout needs a probability, from 0 to 1")
    # Where nothing is kept, a divisor of zero would make the gradient NaN.
    kept = where(p == 1, 1.0, 1 - p) if isinstance(p, Value) else 1 - p or 1
    x, draws = lift(x), rand(seed)
    x.trace.common_width([x.node, draws.node])  # in this order, so that x keeps its width
    return where(draws >= p, x / kept, 0.0)


def print(label: str, x: Operand) -> None:
    """Prints `x` each time that the reference runs, as on CPU tensors. A kernel skips it."""
    if not isinstance(label, str):
        raise mistake(f"label is {label!r}; ql.print needs a string, and then a value")
    value = lift(x)
    value.trace.prints.append(record("print", [value], value.kind, label).node)


def row_index() -> Value:
    """The row within its matrix; over `total` for a ragged M."""
    return position("row_index")


def column_index() -> Value:
    """The column, counted in the width of the value that it meets."""
    return position("column_index")


def group_index() -> Value:
    """The group, or the flattened batch."""
    return position("group_index")


def _reshape(op: str, inputs: list[Value], side: str = "", block: int | None = None) -> Value:
    block = python_number(block)
    if block is not None and (type(block) is not int or block < 2 or block % 2):
        raise mistake(
            f"block is {block!r}; it needs a positive, even Python integer, such as a ql.constexpr"
        )
    trace, nodes = current_trace(), [value.node for value in inputs]
    source, splits = trace.common_width(nodes), op.startswith("split")
    if source is None and splits:
        return inputs[0]
    width = Width(source, -1 if splits else 1) if source else Width()
    node = trace.add(op, nodes, inputs[0].kind, side, width)
    trace.blocks[node] = block or WHOLE
    return Value(trace, node)


def split_pairs(x: Operand) -> tuple[Value, Value]:
    """The even columns and the odd columns."""
    return _reshape("split_pairs", [lift(x)], "0"), _reshape("split_pairs", [lift(x)], "1")


def split_halves(x: Operand, block: int | None = None) -> tuple[Value, Value]:
    """The first half of the columns and the second; with `block`, the halves of each block."""
    first, second = (_reshape("split_halves", [lift(x)], side, block) for side in "01")
    return first, second


def join_pairs(x: Operand, y: Operand) -> Value:
    """Undoes `split_pairs`."""
    return _reshape("join_pairs", promote_together((x, y)))


def join_halves(x: Operand, y: Operand, block: int | None = None) -> Value:
    """Undoes `split_halves`."""
    return _reshape("join_halves", promote_together((x, y)), block=block)


def quantize(
    x: Operand,
    scale: str,
    dtype: Any,
    axis: int = 1,
    global_scale: Operand = 1,
    *,
    scale_layout: str = "plain",
) -> tuple[Finished, Finished]:
    """Values and scales, ready to be the next product's operand. `axis` will be its K."""
    quantizer = check_quantizer(scale, dtype, "ceil", mistake, scale_layout)
    if not quantizer.kind.along_k:
        raise mistake(f"scale is {scale!r}; ql.quantize needs {kinds_that('along_k')}")
    axis = check_axis("quantize", axis, "axis=1 (blocks along a row) or axis=0 (down a column)")
    value, whole = promote(lift(x), "float"), lift(global_scale)
    if whole.trace.nodes[whole.node].op not in ("constant", "scalar"):
        raise mistake("global_scale needs to be a number or a ql.Scalar")
    if not quantizer.kind.global_scale and (isinstance(global_scale, Value) or global_scale != 1):
        kinds = kinds_that("global_scale")
        raise mistake(f"{scale!r} scales have no global_scale; only {kinds} does")
    how = Quantized(quantizer, axis, promote(whole, "float").node, "values")
    packed = name if (name := dtypes.name_of(dtype)) == quantizer.element.packed_dtype else None
    values = Output(value.node, Columns(), packed, quantized=how)
    scales = Output(value.node, Columns(), packed, quantized=how._replace(part="scales"))
    return Finished(value, "quantize", values), Finished(value, "quantize", scales)


def sum(
    x: Operand,
    axis: int | None = None,
    keepdim: bool = False,
    *,
    block: int | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """A result to return; with `keepdim=True` or `block`, a value to go on using.

    `block` reduces each run of that many columns, and spreads the result back over it.
    `dtype=torch.int64` makes a reduction of integers exact.
    """
    return reduce("sum", x, axis, keepdim, block, dtype)


def max(
    x: Operand,
    axis: int | None = None,
    keepdim: bool = False,
    *,
    block: int | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    return reduce("max", x, axis, keepdim, block, dtype)


def min(
    x: Operand,
    axis: int | None = None,
    keepdim: bool = False,
    *,
    block: int | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    return reduce("min", x, axis, keepdim, block, dtype)


def mean(
    x: Operand, axis: int | None = None, keepdim: bool = False, *, block: int | None = None
) -> Any:
    return reduce("mean", x, axis, keepdim, block)


def logsumexp(
    x: Operand, axis: int | None = None, keepdim: bool = False, *, block: int | None = None
) -> Any:
    return reduce("logsumexp", x, axis, keepdim, block)


def argmax(x: Operand, axis: int = 1) -> Finished:
    """int64 indices. A tie goes to the lowest, and NaN wins, as in torch."""
    return find("argmax", x, axis)


def argmin(x: Operand, axis: int = 1) -> Finished:
    return find("argmin", x, axis)


def topk(x: Operand, k: int) -> Top:
    """The values and int64 indices of each row's k largest, sorted. Ties go to the lowest index."""
    return find_top(x, k)


if not TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name: str) -> Any:
        raise AttributeError(
            f"qgemm.language has no {name!r}; the nearest that it has is {nearest(name, __all__)}"
        )
