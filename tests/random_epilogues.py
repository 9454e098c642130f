"""Seeded random epilogues, each of which also runs on plain torch tensors, without qgemm's IR."""

import random
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from harness import DEVICE, rand

import qgemm
import qgemm.language as ql

BLOCK = 32


def torch_language(m):
    """The language on (m, width) tensors. Positions take their width from a value beside them."""

    def halves(x, block=None):
        blocks = x.reshape(m, -1, block or x.shape[1])
        return tuple(half.reshape(m, -1) for half in blocks.chunk(2, dim=2))

    def join_halves(x, y, block=None):
        half = block // 2 if block else x.shape[1]
        return torch.cat([x.reshape(m, -1, half), y.reshape(m, -1, half)], dim=2).reshape(m, -1)

    def join_pairs(x, y):
        joined = x.new_empty(m, 2 * x.shape[1])
        joined[:, 0::2], joined[:, 1::2] = x, y
        return joined

    same = "where minimum maximum clamp abs exp exp2 log sqrt rsqrt tanh erf sigmoid relu"
    return SimpleNamespace(
        **{name: getattr(torch, name) for name in same.split()},
        silu=F.silu,
        gelu=F.gelu,
        split_pairs=lambda x: (x[:, 0::2], x[:, 1::2]),
        join_pairs=join_pairs,
        split_halves=halves,
        join_halves=join_halves,
        sum=lambda x, axis: x.sum(axis),
        max=lambda x, axis: x.amax(axis),
        logsumexp=lambda x, axis: x.logsumexp(axis),
        rows=lambda: torch.arange(m, device=DEVICE)[:, None],
        columns=lambda like: torch.arange(like.shape[1], device=DEVICE),
    )


TRACED = SimpleNamespace(**vars(ql), rows=ql.row_index, columns=lambda like: ql.column_index())

UNARY = [
    lambda L, x: L.tanh(x),
    lambda L, x: L.sigmoid(x) * 2,
    lambda L, x: L.silu(x) + 0.5,
    lambda L, x: L.gelu(x) - 1,
    lambda L, x: 1 + L.gelu(x, approximate="tanh"),
    lambda L, x: L.relu(x) ** 2 / 4 + 1,
    lambda L, x: L.erf(-x),
    lambda L, x: L.exp(L.clamp(x, -2, 1)),
    lambda L, x: L.exp2(-abs(x)),
    lambda L, x: L.log(2 + x * x),
    lambda L, x: L.sqrt(L.abs(x) + 1),
    lambda L, x: L.rsqrt(x**2 + 0.5),
    lambda L, x: (abs(x) + 1) ** 0.7,
    lambda L, x: L.where(x > 0, x, 0.3 * x),
    lambda L, x: L.where((L.rows() + L.columns(x)) % 3 == 0, x, 1 - x),
    lambda L, x: L.where((L.columns(x) <= L.rows()) & ~(L.columns(x) // 5 == 2), -x, x),
    lambda L, x: x + ((L.columns(x) - 7) % 4 + (L.rows() - 9) // 64).to(torch.float32) * 0.25,
]
BINARY = [
    lambda L, x, y: x + y * 0.5,
    lambda L, x, y: x * L.tanh(y),
    lambda L, x, y: x / (1 + y * y),
    lambda L, x, y: L.maximum(x, y),
    lambda L, x, y: L.minimum(x, y) + 2,
    lambda L, x, y: L.where(x >= y, x - y, y - x) + 1,
]
RESHAPES = {
    "pairs": (lambda L, x: L.split_pairs(x), lambda L, x, y: L.join_pairs(x, y)),
    "halves": (lambda L, x: L.split_halves(x), lambda L, x, y: L.join_halves(x, y)),
    "blocks": (lambda L, x: L.split_halves(x, BLOCK), lambda L, x, y: L.join_halves(x, y, BLOCK)),
}


def _program(seed, L, acc, argument):
    """`argument(name, factor)` gives a parameter whose width is `factor` times n."""
    rng = random.Random(seed)

    def mix(x, y, factor, tile, vector):
        for _ in range(rng.randint(1, 3)):
            x, y = rng.choice(BINARY)(L, rng.choice(UNARY)(L, x), y), x
        extras = [
            lambda: argument(tile, factor),
            lambda: argument(vector, factor),
            lambda: argument("per_row", factor) * argument("scalar", factor),
            lambda: argument("table", factor)[argument("labels", factor), L.columns(x) % 7],
        ]
        for extra in rng.sample(extras, rng.randint(0, 2)):
            x = x + extra()
        return x

    z = mix(acc, acc, 1, "tile", "vector")
    values = [z]
    shape = rng.choice(["same", "split", "split", "rejoin", "double", "quarter"])
    split, join = RESHAPES[rng.choice(list(RESHAPES))]
    if shape == "double":
        first, second = split(L, argument("wide_tile", 2))
        values.append(join(L, z * first, z - second) + argument("wide_vector", 2))
    elif shape != "same":
        first, second = split(L, z)
        values.append(mix(first, second, 0.5, "narrow_tile", "narrow_vector"))
        if shape == "rejoin":
            values.append(rng.choice(list(RESHAPES.values()))[1](L, values[1], second))
        if shape == "quarter":
            values.append(
                rng.choice(BINARY)(L, *RESHAPES[rng.choice(["pairs", "halves"])][0](L, values[1]))
            )

    outputs = []
    for value in [values[-1], *rng.sample(values, rng.randint(0, min(2, len(values))))]:
        if rng.random() < 0.3:
            reduction = getattr(L, rng.choice(["sum", "max", "logsumexp"]))
            outputs.append(reduction(abs(value), axis=rng.randint(0, 1)))
        else:
            outputs.append(value.to(rng.choice([torch.bfloat16, torch.float16, torch.float32])))
    return tuple(outputs)


def random_case(seed, acc):
    """An epilogue, its arguments, and what torch makes of it on `acc`, a float64 matrix."""
    (m, n), arguments, rng = acc.shape, {}, random.Random(-seed)

    def draw(name, factor):
        dtype, width = rng.choice([torch.bfloat16, torch.float16, torch.float32]), int(n * factor)
        if name.endswith("tile"):
            return rand(m, width, dtype=dtype, order=rng.choice(["row", "row", "col"]))
        if name == "labels":
            return torch.randint(5, (m,), device=DEVICE)
        if name == "scalar":
            return rng.choice([0.75, torch.tensor(-1.25, device=DEVICE)])
        return rand(*{"table": (5, 7), "per_row": (m,)}.get(name, (width,)), dtype=dtype)

    def as_torch(name, factor):
        if name not in arguments:
            arguments[name] = draw(name, factor)
        value = arguments[name]
        value = value.double() if torch.is_tensor(value) and name != "labels" else value
        return value[:, None] if name in ("per_row", "labels") else value

    expected = _program(seed, torch_language(m), acc, as_torch)

    @qgemm.epilogue
    def generated(
        acc,
        tile: ql.Tile = None,
        narrow_tile: ql.Tile = None,
        wide_tile: ql.Tile = None,
        vector: ql.PerColumn = None,
        narrow_vector: ql.PerColumn = None,
        wide_vector: ql.PerColumn = None,
        per_row: ql.PerRow = None,
        labels: ql.PerRow = None,
        scalar: ql.Scalar = None,
        table: ql.Table = None,
    ):
        given = dict(locals())
        return _program(seed, TRACED, acc, lambda name, factor: given[name])

    return generated, arguments, expected
