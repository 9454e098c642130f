"""Epilogues for the checks. All have small slopes, so they cannot magnify a rounding error."""

import random
from collections.abc import Callable
from typing import Any

import torch

import qgemm
import qgemm.language as ql
from qgemm.frontend.ir.reducing import reduce

_ONE_VALUE: tuple[Callable[[Any], Any], ...] = (
    ql.tanh,
    ql.erf,
    ql.silu,
    ql.gelu,
    lambda x: ql.relu(x) - 0.5,
    lambda x: 3 * ql.sigmoid(x) - 1,
    lambda x: ql.gelu(-x, approximate="tanh") + 1,
    lambda x: ql.exp(ql.clamp(x, -3, 0)),
    lambda x: ql.exp2(-abs(x)) * 2,
    lambda x: ql.log(1 + x * x),
    lambda x: ql.sqrt(x**2 + 1),
    lambda x: x * ql.rsqrt(1 + abs(x)),
    lambda x: ql.where((ql.row_index() ^ ql.column_index()) % 3 == 1, x, -x),
    lambda x: x + (ql.column_index() // 5 + ql.group_index() & 3) * 0.5,
)
_TWO_VALUES: tuple[Callable[[Any, Any], Any], ...] = (
    ql.maximum,
    ql.minimum,
    lambda x, y: 0.5 * x - y,
    lambda x, y: ql.tanh(x) * ql.tanh(y) + 1,
    lambda x, y: x / (2 + abs(y)) + y,
)
_SPLITS: tuple[tuple[Callable[..., Any], Callable[..., Any], dict[str, int]], ...] = (
    (ql.split_pairs, ql.join_pairs, {}),
    (ql.split_halves, ql.join_halves, {}),
    (ql.split_halves, ql.join_halves, {"block": 32}),
)


@qgemm.epilogue
def shuffled(
    acc: Any,
    seed: ql.constexpr,
    tile: ql.Tile,
    other_tile: ql.Tile,
    bias: ql.PerColumn,
    other_bias: ql.PerColumn,
    gain: ql.PerRow,
    label: ql.PerRow,
    shift: ql.Scalar,
    table: ql.Table,
) -> Any:
    """A different program for each seed, which reads some of the arguments."""
    rng = random.Random(seed)

    def stir(x: Any, y: Any, *matching: Any) -> Any:
        x = rng.choice(_TWO_VALUES)(rng.choice(_ONE_VALUE)(x), y)
        terms = [*matching, gain * shift, table[label, ql.column_index() % 7]]
        for term in rng.sample(terms, rng.randint(0, 2)):
            x = x + term
        return x

    values = [stir(acc, acc, tile, bias)]
    split, join, options = rng.choice(_SPLITS)
    change = rng.choice(["none", "none", "halve", "halve", "rejoin", "double"])
    if change == "double":
        first, second = split(other_tile, **options)
        values.append(join(values[0] + first, second - acc, **options) + other_bias)
    elif change != "none":
        first, second = split(values[0], **options)
        values.append(stir(first, second, other_tile, other_bias))
        if change == "rejoin":
            values.append(join(values[1], first, **options))

    def finish(value: Any) -> Any:
        if rng.random() < 0.3:
            return rng.choice([ql.sum, ql.max, ql.logsumexp])(abs(value), axis=rng.randint(0, 1))
        dtype = rng.choice([None, torch.bfloat16, torch.float16, torch.float32])
        return value.to(dtype) if dtype else value

    return tuple(map(finish, [values[-1], *rng.choices(values, k=rng.randint(0, 2))]))


@qgemm.epilogue
def requantized(
    acc: Any,
    kind: ql.constexpr,
    element: ql.constexpr,
    axis: ql.constexpr,
    gated: ql.constexpr,
    layout: ql.constexpr = "plain",
) -> Any:
    gate, up = ql.split_pairs(acc)
    value = ql.tanh(gate) * up if gated else acc
    return ql.quantize(value, kind, element, axis, scale_layout=layout)


@qgemm.epilogue
def noisy(acc: Any, seed: ql.Scalar) -> Any:
    """Steps are taken of random numbers only, which the kernel and the reference share exactly."""
    u = ql.rand(seed)
    steps = ql.floor(4 * u) - ql.ceil(2 * u) + ql.round(8 * u) * ql.sign(u - 0.5)
    waves = ql.sin(acc) + ql.cos(u * 2.0**40) + ql.softplus(acc) + ql.expm1(ql.logsigmoid(acc))
    noise = ql.log(-ql.log(u)) + ql.log2(u).detach() + u.to(torch.bfloat16, seed=seed)
    return ql.dropout(waves, 0.25, seed) + 0.125 * (steps + noise)


@qgemm.epilogue
def with_entropy(acc: Any, bias: ql.PerColumn) -> Any:
    return reduce("entropy", acc + bias, axis=1)


@qgemm.epilogue
def with_norms(acc: Any) -> Any:
    return acc, ql.sum(acc * acc, axis=0), ql.max(acc, axis=1)
