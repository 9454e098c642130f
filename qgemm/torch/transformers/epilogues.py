"""The epilogues of a decoder block.

An RMSNorm between two products takes no kernel of its own. The product before it returns its
rows times the gain, and their mean squares; the product after it divides by their roots. The idea
is CODA's (arXiv 2605.19269).
"""

from functools import partial
from typing import Any

import qgemm.language as ql
from qgemm import epilogues
from qgemm.frontend.epilogue import epilogue
from qgemm.language import Value


def squared_relu(x: Value) -> Value:
    return ql.relu(x) ** 2


ACTIVATIONS: dict[str, Any] = {
    "silu": ql.silu,
    "gelu": ql.gelu,
    "gelu_tanh": partial(ql.gelu, approximate="tanh"),
    "relu": ql.relu,
    "squared_relu": squared_relu,
}


def _rounded(x: Value, dtype: Any) -> Value:
    return x if dtype is None else x.to(dtype)


@epilogue
def projection(
    acc: Value, mean_square: ql.PerRow | None = None, bias: ql.PerColumn | None = None
) -> Value:
    """A linear layer, which finishes the norm before it."""
    z = acc if mean_square is None else acc * ql.rsqrt(mean_square)
    return z if bias is None else z + bias


@epilogue
def gated(
    acc: Value,
    activation: ql.constexpr,
    mean_square: ql.PerRow | None = None,
    bias: ql.PerColumn | None = None,
    gate: ql.Tile | None = None,
    weight: ql.PerRow | None = None,
    dtype: ql.constexpr = None,
) -> Value:
    """The gate is the first half of the columns, or an earlier product's result.

    It is rounded to `dtype` in both cases, so that they give the same values.
    """
    up = projection(acc, mean_square, bias)
    if gate is None:
        half, up = ql.split_halves(up)
        y = ACTIVATIONS[activation](_rounded(half, dtype)) * up
    else:
        y = ACTIVATIONS[activation](gate) * up
    return y if weight is None else y * weight


@epilogue
def clamped_gate(
    acc: Value,
    limit: ql.constexpr,
    alpha: ql.constexpr,
    weight: ql.PerRow,
    bias: ql.PerColumn | None = None,
) -> Value:
    return epilogues.clamped_swiglu(acc, bias, limit, alpha) * weight


@epilogue
def weighted_bias(acc: Value, bias: ql.PerColumn, weight: ql.PerRow) -> Value:
    """The second product of experts whose rows already hold the router's weight."""
    return acc + bias * weight


@epilogue
def top_logits(
    acc: Value,
    k: ql.constexpr,
    dtype: ql.constexpr,
    sums: ql.constexpr,
    bias: ql.PerColumn | None = None,
) -> Any:
    """A router's logits and their k best. It chooses among rounded ones, as in training."""
    logits = projection(acc, bias=bias).to(dtype)
    return logits, ql.topk(logits, k), [ql.logsumexp(logits, axis=1)] if sums else []


@epilogue
def residual_norm(
    acc: Value,
    bias: ql.PerColumn | None = None,
    branch: ql.Tile | None = None,
    mean_square: ql.PerRow | None = None,
    residual: ql.Tile | None = None,
    gain: ql.PerColumn | None = None,
    eps: ql.Scalar | None = None,
    inverse_width: ql.Scalar | None = None,
    offset: ql.constexpr = 0,
    returns_sum: ql.constexpr = True,
    dtype: ql.constexpr = None,
) -> Any:
    """Adds up the residual stream, and with `gain` starts the next norm.

    `branch` and `mean_square` are an earlier norm's, as Gemma has after each branch.
    """
    total = acc if bias is None else acc + bias
    if branch is not None:
        total = total + projection(branch, mean_square)
    if residual is not None:
        total = total + residual
    if gain is None:
        return _rounded(total, dtype)
    assert eps is not None and inverse_width is not None
    scaled = total * (gain + offset if offset else gain)
    started = scaled, ql.sum((total * total + eps) * inverse_width, axis=1)
    return (_rounded(total, dtype), *started) if returns_sum else started


@epilogue
def rotated_heads(
    acc: Value,
    cos: ql.Table,
    sin: ql.Table,
    period: ql.Scalar,
    head_dim: ql.constexpr,
    columns: ql.constexpr = None,
    mean_square: ql.PerRow | None = None,
    bias: ql.PerColumn | None = None,
    gain: ql.PerColumn | None = None,
    query_gain: ql.Table | None = None,
    key_gain: ql.Table | None = None,
    queries: ql.constexpr = None,
    eps: ql.Scalar | None = None,
    offset: ql.constexpr = 0,
) -> Value:
    """Queries and keys, and past `columns` values. The tables repeat every `period` rows.

    A norm of each head takes `gain`, or one head's gains for the first `queries` columns and for
    the rest. Those need no kernel to repeat them, but a table's gradient is slow.
    """
    z, positions = projection(acc, mean_square, bias), ql.row_index() % period
    factor: Any = gain
    if query_gain is not None and key_gain is not None:
        place = ql.column_index() % head_dim
        factor = ql.where(ql.column_index() < queries, query_gain[place], key_gain[place])
    if factor is None:
        return epilogues.rotary(z, cos, sin, head_dim, positions, halves=True, columns=columns)
    factor = factor + offset if offset else factor
    return epilogues.rms_norm_rotary(
        z, cos, sin, head_dim, factor, eps, positions, halves=True, columns=columns
    )
