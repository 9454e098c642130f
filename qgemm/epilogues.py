"""The built-in epilogues, written in the public language. See docs/epilogues.md."""

import math
import numbers
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import qgemm.language as ql
from qgemm.errors import SpecError
from qgemm.frontend.epilogue import Epilogue, epilogue
from qgemm.frontend.ir.trace import current_trace
from qgemm.frontend.sizes import known
from qgemm.language import Value
from qgemm.values import python_number

__all__ = [
    "clamped_swiglu", "clamped_swiglu_backward", "cross_entropy", "geglu", "geglu_backward", "gelu",
    "gelu_backward", "gelu_tanh", "gelu_tanh_backward", "layer_norm", "linear", "log_softmax",
    "reglu", "reglu_backward", "relu", "relu_backward", "rms_norm", "rms_norm_rotary", "rotary",
    "silu", "silu_backward", "softmax", "squared_relu", "squared_relu_backward", "swiglu",
    "swiglu_backward",
]  # fmt: skip

_Function = Callable[[Value], Value]


@partial(Epilogue, gates={"beta": "c"})
def linear(
    acc: Value,
    alpha: ql.Scalar | None = None,
    beta: ql.Scalar | None = None,
    c: ql.Tile | None = None,
    bias: ql.PerColumn | None = None,
) -> Value:
    """alpha * acc + beta * c + bias. As in BLAS, a beta of zero hides whatever c holds."""
    result = acc if alpha is None else alpha * acc
    if c is not None:
        result = result + (c if beta is None else beta * ql.where(beta == 0.0, 0.0, c))
    return _biased(result, bias)


def _biased(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


def _flag(name: str, value: Any) -> bool:
    """A string such as "false" would count as true."""
    if value not in (False, True, None):
        raise SpecError(f"{name} is {value!r}; it needs to be True or False")
    return bool(value)


def _kept(z: Value, y: Value, keep_preactivation: Any) -> Any:
    return (z, y) if _flag("keep_preactivation", keep_preactivation) else y


def _named(name: str, function: Callable[..., Any]) -> Epilogue:
    function.__name__ = function.__qualname__ = name
    return epilogue(function)


def _relu_slope(x: Value) -> Value:
    return ql.where(x > 0, 1.0, 0.0)


def _silu_slope(x: Value) -> Value:
    return ql.sigmoid(x) + ql.silu(x) * (1 - ql.sigmoid(x))


def _gelu_slope(x: Value) -> Value:
    density = ql.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return 0.5 * ql.erf(x * math.sqrt(0.5)) + 0.5 + x * density


def _gelu_tanh_slope(x: Value) -> Value:
    slope = math.sqrt(8 / math.pi)
    gate = ql.sigmoid((x * x * (0.044715 * slope) + slope) * x)
    return gate + gate * x * (1 - gate) * (x * x * (3 * 0.044715 * slope) + slope)


def _activation(name: str, function: _Function, slope: _Function) -> tuple[Epilogue, Epilogue]:
    def forward(
        acc: Value, bias: ql.PerColumn | None = None, keep_preactivation: ql.constexpr = False
    ) -> Any:
        """activation(z), where z = acc + bias; with `keep_preactivation`, z and then that."""
        z = _biased(acc, bias)
        return _kept(z, function(z), keep_preactivation)

    def backward(acc: Value, preactivation: ql.Tile) -> Value:
        """The pre-activation's gradient, where acc is the activation's gradient."""
        return acc * slope(preactivation)

    return _named(name, forward), _named(f"{name}_backward", backward)


relu, relu_backward = _activation("relu", ql.relu, _relu_slope)
squared_relu, squared_relu_backward = _activation(
    "squared_relu", lambda x: ql.relu(x) ** 2, lambda x: 2 * ql.relu(x)
)
gelu, gelu_backward = _activation("gelu", ql.gelu, _gelu_slope)
gelu_tanh, gelu_tanh_backward = _activation(
    "gelu_tanh", partial(ql.gelu, approximate="tanh"), _gelu_tanh_slope
)
silu, silu_backward = _activation("silu", ql.silu, _silu_slope)


def _split(z: Value, halves: bool) -> tuple[Value, Value]:
    return ql.split_halves(z) if _flag("halves", halves) else ql.split_pairs(z)


def _join(gate: Value, up: Value, halves: bool) -> Value:
    return ql.join_halves(gate, up) if halves else ql.join_pairs(gate, up)


def _gated(name: str, function: _Function, slope: _Function) -> tuple[Epilogue, Epilogue]:
    def forward(
        acc: Value,
        bias: ql.PerColumn | None = None,
        halves: ql.constexpr = False,
        keep_preactivation: ql.constexpr = False,
    ) -> Any:
        """activation(gate) * up, where gate and up alternate in acc + bias, or are its halves."""
        z = _biased(acc, bias)
        gate, up = _split(z, halves)
        return _kept(z, function(gate) * up, keep_preactivation)

    def backward(acc: Value, preactivation: ql.Tile, halves: ql.constexpr = False) -> Value:
        """The pre-activation's gradient, twice as wide as acc, the activation's gradient."""
        gate, up = _split(preactivation, halves)
        return _join(acc * up * slope(gate), acc * function(gate), halves)

    return _named(name, forward), _named(f"{name}_backward", backward)


swiglu, swiglu_backward = _gated("swiglu", ql.silu, _silu_slope)
geglu, geglu_backward = _gated("geglu", ql.gelu, _gelu_slope)
reglu, reglu_backward = _gated("reglu", ql.relu, _relu_slope)


def _check_clamp(limit: Any, alpha: Any) -> None:
    for name, value, least in (("limit", limit, 0), ("alpha", alpha, -math.inf)):
        number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (isinstance(value, Value) or (number and value >= least)):
            raise SpecError(f"{name} is {value!r}; it needs a number{', 0 or more' * (least == 0)}")


@epilogue
def clamped_swiglu(
    acc: Value,
    bias: ql.PerColumn | None = None,
    limit: ql.constexpr = 7.0,
    alpha: ql.constexpr = 1.702,
    halves: ql.constexpr = False,
    keep_preactivation: ql.constexpr = False,
) -> Any:
    """The gate of gpt-oss: gate * sigmoid(alpha * gate) * (up + 1), after clamping both."""
    _check_clamp(limit, alpha)
    z = _biased(acc, bias)
    gate, up = _split(z, halves)
    gate, up = ql.minimum(gate, limit), ql.clamp(up, -limit, limit)
    y = gate * ql.sigmoid(alpha * gate) * (up + 1)
    return _kept(z, y, keep_preactivation)


@epilogue
def clamped_swiglu_backward(
    acc: Value,
    preactivation: ql.Tile,
    limit: ql.constexpr = 7.0,
    alpha: ql.constexpr = 1.702,
    halves: ql.constexpr = False,
) -> Value:
    """The pre-activation's gradient, twice as wide as acc, the activation's gradient."""
    _check_clamp(limit, alpha)
    gate, up = _split(preactivation, halves)
    d_gate = acc * (ql.clamp(up, -limit, limit) + 1) * _silu_slope(alpha * gate)
    clamped = ql.minimum(gate, limit)
    d_up = acc * clamped * ql.sigmoid(alpha * clamped)
    return _join(ql.where(gate <= limit, d_gate, 0), ql.where(abs(up) <= limit, d_up, 0), halves)


def _require_angles(
    z: Value, cos: ql.Table, sin: ql.Table, head_dim: int, by_row: bool, rotated: int | None
) -> None:
    """Past its edge a table reads zeros, which would zero a head instead of rotating it."""
    trace = current_trace()
    width = trace.widths[z.node]

    def check(arguments: Mapping[str, Any], rows: int, columns: int) -> None:
        shape, other = (tuple(arguments[table.name].shape) for table in (cos, sin))
        if any(map(known, (shape[0] != other[0], shape[1] != other[1]))):
            raise SpecError(
                f"{cos.name} has shape {shape} and {sin.name} has {other}; they need the same"
            )
        if known(shape[1] < head_dim // 2):
            raise SpecError(
                f"{cos.name} has shape {shape}; head_dim={head_dim} needs {head_dim // 2} columns"
            )
        if by_row and known(shape[0] < rows):
            raise SpecError(
                f"{cos.name} has shape {shape}; without positions it needs all {rows} rows"
            )
        if whole_width and rotated is not None and known(columns < rotated):
            raise SpecError(f"b has {columns} columns; columns={rotated} needs at least that many")
        if whole_width and rotated is None and known(columns % head_dim != 0):
            raise SpecError(f"b has {columns} columns; head_dim={head_dim} needs whole heads")

    whole_width = width is not None and width.relative_to(trace.accumulator) == 0
    if isinstance(cos, ql.Table) and isinstance(sin, ql.Table):
        trace.requirements.append(check)


@epilogue
def rotary(
    acc: Value,
    cos: ql.Table,
    sin: ql.Table,
    head_dim: ql.constexpr,
    positions: ql.PerRow | None = None,
    bias: ql.PerColumn | None = None,
    halves: ql.constexpr = False,
    columns: ql.constexpr = None,
) -> Value:
    """Rotates each head by its row's position. cos and sin are (positions, head_dim / 2).

    Partners are neighbours, or with `halves` the two halves of a head, as in Hugging Face.
    With `columns`, only that many are rotated, so that a fused QKV leaves V alone.
    """
    head_dim, halves = python_number(head_dim), _flag("halves", halves)
    if type(head_dim) is not int or head_dim < 2 or head_dim % 2:
        raise SpecError(f"head_dim is {head_dim!r}; it needs a positive, even integer")
    columns = python_number(columns)
    if columns is not None and (type(columns) is not int or columns < 0 or columns % head_dim):
        raise SpecError(f"columns is {columns!r}; it needs whole heads of head_dim={head_dim}")
    z = _biased(acc, bias)
    _require_angles(z, cos, sin, head_dim, by_row=positions is None, rotated=columns)
    x, y = ql.split_halves(z, block=head_dim) if halves else ql.split_pairs(z)
    at = ql.row_index() if positions is None else positions, ql.column_index() % (head_dim // 2)
    x, y = x * cos[at] - y * sin[at], y * cos[at] + x * sin[at]
    rotated = ql.join_halves(x, y, block=head_dim) if halves else ql.join_pairs(x, y)
    return rotated if columns is None else ql.where(ql.column_index() < columns, rotated, z)


def _norm(name: str, centres: bool, default_eps: float) -> Epilogue:
    def forward(
        acc: Value,
        norm_weight: ql.PerColumn | None = None,
        norm_bias: ql.PerColumn | None = None,
        eps: ql.Scalar = default_eps,  # type: ignore[assignment]
        bias: ql.PerColumn | None = None,
        residual: ql.Tile | None = None,
        head_dim: ql.constexpr = None,
        round_to: ql.constexpr = None,
        keep_preactivation: ql.constexpr = False,
    ) -> Any:
        """norm(z) * norm_weight + norm_bias, of each row or head of z = acc + bias + residual.

        `round_to` rounds z to that dtype first, as a model does that stores its residual stream.
        """
        z = _biased(_biased(acc, bias), residual)
        z = z if round_to is None else z.to(round_to)
        x = z - ql.mean(z, 1, keepdim=True, block=head_dim) if centres else z
        y = x * ql.rsqrt(ql.mean(x**2.0, 1, keepdim=True, block=head_dim) + eps)
        y = _biased(y if norm_weight is None else y * norm_weight, norm_bias)
        return _kept(z, y, keep_preactivation)

    return _named(name, forward)


rms_norm, layer_norm = _norm("rms_norm", False, 1e-6), _norm("layer_norm", True, 1e-5)


@epilogue
def rms_norm_rotary(
    acc: Value,
    cos: ql.Table,
    sin: ql.Table,
    head_dim: ql.constexpr,
    norm_weight: ql.PerColumn | None = None,
    eps: ql.Scalar = 1e-6,  # type: ignore[assignment]
    positions: ql.PerRow | None = None,
    bias: ql.PerColumn | None = None,
    halves: ql.constexpr = False,
    columns: ql.constexpr = None,
) -> Value:
    """`rms_norm` of each head and then `rotary`, as in Qwen3. Both leave all but `columns`."""
    z = _biased(acc, bias)
    normed = rms_norm(z, norm_weight, eps=eps, head_dim=head_dim)
    rotated = rotary(normed, cos, sin, head_dim, positions, halves=halves, columns=columns)
    return rotated if columns is None else ql.where(ql.column_index() < columns, rotated, z)


def _below_maximum(acc: Value, alpha: Value | None, bias: Value | None) -> Value:
    z = linear(acc, alpha, bias=bias)
    return z - ql.max(z, 1, keepdim=True).detach()  # a shift, which changes no softmax


@epilogue
def softmax(acc: Value, alpha: ql.Scalar | None = None, bias: ql.PerColumn | None = None) -> Value:
    """Of each row of alpha * acc + bias."""
    weights = ql.exp(_below_maximum(acc, alpha, bias))
    return weights * (1 / ql.sum(weights, 1, keepdim=True))


@epilogue
def log_softmax(
    acc: Value, alpha: ql.Scalar | None = None, bias: ql.PerColumn | None = None
) -> Value:
    z = _below_maximum(acc, alpha, bias)
    return z - ql.log(ql.sum(ql.exp(z), 1, keepdim=True))


@epilogue
def cross_entropy(acc: Value, target: ql.PerRow, bias: ql.PerColumn | None = None) -> Any:
    """Each row's logsumexp and its target's logit (0 for a target out of range).

    The loss is their difference. The logits are never stored.
    """
    logits = _biased(acc, bias)
    chosen = ql.where(ql.column_index() == target, logits, 0.0)
    return ql.logsumexp(logits, axis=1), ql.sum(chosen, axis=1)
