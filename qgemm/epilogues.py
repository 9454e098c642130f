"""The built-in epilogues, written in the public language. See docs/epilogues.md."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import qgemm.language as ql
from qgemm.frontend.epilogue import Epilogue, epilogue
from qgemm.language import Value

__all__ = [
    "clamped_swiglu", "clamped_swiglu_backward", "cross_entropy", "geglu", "geglu_backward",
    "gelu", "gelu_backward", "gelu_tanh", "gelu_tanh_backward", "linear", "reglu",
    "reglu_backward", "relu", "relu_backward", "rotary", "silu", "silu_backward", "squared_relu",
    "squared_relu_backward", "swiglu", "swiglu_backward",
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
        """The activation of acc + bias, after that sum itself if it is kept."""
        z = _biased(acc, bias)
        return (z, function(z)) if keep_preactivation else function(z)

    def backward(acc: Value, preactivation: ql.Tile) -> Value:
        """The pre-activation's gradient, where acc is the activation's."""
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
    return ql.split_halves(z) if halves else ql.split_pairs(z)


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
        return (z, function(gate) * up) if keep_preactivation else function(gate) * up

    def backward(acc: Value, preactivation: ql.Tile, halves: ql.constexpr = False) -> Value:
        """The pre-activation's gradient, twice as wide as acc, the activation's."""
        gate, up = _split(preactivation, halves)
        return _join(acc * up * slope(gate), acc * function(gate), halves)

    return _named(name, forward), _named(f"{name}_backward", backward)


swiglu, swiglu_backward = _gated("swiglu", ql.silu, _silu_slope)
geglu, geglu_backward = _gated("geglu", ql.gelu, _gelu_slope)
reglu, reglu_backward = _gated("reglu", ql.relu, _relu_slope)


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
    z = _biased(acc, bias)
    gate, up = _split(z, halves)
    gate, up = ql.minimum(gate, limit), ql.clamp(up, -limit, limit)
    y = gate * ql.sigmoid(alpha * gate) * (up + 1)
    return (z, y) if keep_preactivation else y


@epilogue
def clamped_swiglu_backward(
    acc: Value,
    preactivation: ql.Tile,
    limit: ql.constexpr = 7.0,
    alpha: ql.constexpr = 1.702,
    halves: ql.constexpr = False,
) -> Value:
    """The pre-activation's gradient, twice as wide as acc, the activation's."""
    gate, up = _split(preactivation, halves)
    d_gate = acc * (ql.clamp(up, -limit, limit) + 1) * _silu_slope(alpha * gate)
    clamped = ql.minimum(gate, limit)
    d_up = acc * clamped * ql.sigmoid(alpha * clamped)
    return _join(ql.where(gate <= limit, d_gate, 0), ql.where(abs(up) <= limit, d_up, 0), halves)


@epilogue
def rotary(
    acc: Value,
    cos: ql.Table,
    sin: ql.Table,
    head_dim: ql.constexpr,
    positions: ql.PerRow | None = None,
    bias: ql.PerColumn | None = None,
    halves: ql.constexpr = False,
) -> Value:
    """Rotates each head by its row's position. cos and sin are (positions, head_dim / 2).

    Partners are neighbours, or with `halves` the two halves of a head, as in Hugging Face.
    """
    z = _biased(acc, bias)
    x, y = ql.split_halves(z, block=head_dim) if halves else ql.split_pairs(z)
    at = ql.row_index() if positions is None else positions, ql.column_index() % (head_dim // 2)
    x, y = x * cos[at] - y * sin[at], y * cos[at] + x * sin[at]
    return ql.join_halves(x, y, block=head_dim) if halves else ql.join_pairs(x, y)


@epilogue
def cross_entropy(acc: Value, target: ql.PerRow, bias: ql.PerColumn | None = None) -> Any:
    """Each row's logsumexp and its target's logit (0 for a target out of range).

    The loss is their difference. The logits are never stored.
    """
    logits = _biased(acc, bias)
    chosen = ql.where(ql.column_index() == target, logits, 0.0)
    return ql.logsumexp(logits, axis=1), ql.sum(chosen, axis=1)
