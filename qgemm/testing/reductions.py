"""Epilogues for the checks of reductions. None picks an index by a value that was rounded."""

import random
from typing import Any

import torch

import qgemm
import qgemm.language as ql


def _tied(acc: Any, tile: Any) -> Any:
    """Small integers, in the accumulator's layout."""
    return ql.where(ql.isnan(acc), 0.0, ql.round(2 * tile))


@qgemm.epilogue
def indexed(acc: Any, tile: ql.Tile) -> Any:
    x = _tied(acc, tile)
    exact = ql.sum((x.to(torch.int32) << 40) + 1, 1, dtype=torch.int64)
    return ql.argmax(x), ql.argmin(x, 0), exact, ql.mean(acc, 0)


@qgemm.epilogue
def top(acc: Any, tile: ql.Tile, k: ql.constexpr) -> Any:
    return ql.topk(_tied(acc, tile), k)


@qgemm.epilogue
def ranked(acc: Any, seed: ql.constexpr, tile: ql.Tile, label: ql.PerRow) -> Any:
    """Returned reductions of values with many ties. A different program for each seed."""
    rng = random.Random(seed)
    x = _tied(acc, tile)
    if rng.random() < 0.5:
        x = ql.maximum(*rng.choice([ql.split_pairs, ql.split_halves])(x))
    integers = (x.to(torch.int32) << 40) + label
    axis = rng.randint(0, 1)
    choices = (
        lambda: ql.topk(x, rng.choice([1, 3, 8, 32])),
        lambda: ql.topk(-x, 2).indices,
        lambda: rng.choice([ql.argmax, ql.argmin])(rng.choice([x, x, integers]), axis),
        lambda: rng.choice([ql.sum, ql.min, ql.max])(integers, axis, dtype=torch.int64),
        lambda: rng.choice([ql.min, ql.mean])(acc, axis),
    )
    return [choice() for choice in rng.sample(choices, 2)]


@qgemm.epilogue
def normed(acc: Any, seed: ql.constexpr, tile: ql.Tile, bias: ql.PerColumn) -> Any:
    """A chain of reductions that it goes on using. A different program for each seed."""
    rng = random.Random(seed)
    x = first = acc + rng.choice([tile, bias, tile + bias])
    for _ in range(rng.randint(1, 3)):
        block = rng.choice([None, None, None, 16, 32, 4])
        options: Any = {"axis": 1, "keepdim": True, "block": block}
        step = rng.choice(["centre", "scale", "softmax", "gate"])
        if step == "centre":
            x = x - rng.choice([ql.mean, ql.min, ql.logsumexp])(x, **options)
        elif step == "softmax":
            weights = ql.exp(x - ql.max(x, **options))
            x = weights / ql.sum(weights, **options)
        else:
            x = x - ql.mean(x, **options) if rng.random() < 0.5 else x
            x = x * ql.rsqrt(ql.mean(x * x, **options) + 1)
        if step == "gate":
            gate, up = rng.choice([ql.split_pairs, lambda x: ql.split_halves(x, 32)])(x)
            x = ql.tanh(gate) + up
    return [x, *rng.sample([first, ql.mean(x, 0), ql.max(x, 1)], rng.randint(0, 2))]
