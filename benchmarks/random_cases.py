"""Seeded products that are not in the benchmark. Their tensors are views, so they cost nothing."""

import itertools
import random
from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor

from qgemm import PackedWeight, Spec, epilogues
from qgemm.bench import cases
from qgemm.bench.cases import BenchCase, Contender, Tensors
from qgemm.frontend.packed.product import unpacked
from qgemm.values import round_up

COUNTS = {
    "random": {"bf16": 2400, "fp8": 300, "swiglu": 90, "residual": 160, "int4": 70, "mxfp4": 60}
    | {"dgrad": 12, "wgrad": 12, "symmetric": 60, "long_k": 60}
    | {"prefill_bf16": 4000, "prefill_fp8": 160, "prefill_swiglu": 100, "prefill_residual": 200}
    | {"prefill_straddling": 140}
    | {"brief_bf16": 2000, "brief_fp8": 300, "brief_residual": 200}
    | {"training_bf16": 160, "training_fp8": 45, "training_swiglu": 40, "training_residual": 30},
    "unseen": {"bf16": 40, "fp8": 40, "swiglu": 20, "residual": 20}
    | {"prefill_bf16": 40, "prefill_straddling": 20, "training_bf16": 20, "brief_bf16": 120},
}
# The least, the greatest and the commonest power of two, for each of m, n and k.
_ANY_LAYER = (0, 14, 9), (7, 15, 12), (7, 15, 12)
_POWERS = {
    "prefill": ((7, 12, 9.5), (9, 15, 12), (10, 15, 12.5)),
    "training": ((11, 15, 13), (10, 15, 12), (9, 15, 12)),
    "long": ((7, 11, 9), (7, 11, 10), (14, 17, 15)),
    "symmetric": ((0, 0, 0), (9, 14, 13), (9, 15, 13)),
}
_BRIEF_US, _SHORT_US, _LONGEST_US, _LONGEST_TRAINING_US = 8, 60, 700, 2500
_POOL_ELEMENTS, _ALIGNMENT = 2**30, 1024


@cache
def _pool(dtype: torch.dtype, holds_scales: bool) -> Tensor:
    count = _POOL_ELEMENTS >> 4 * holds_scales
    if holds_scales:  # near 1, as floats or as the exponents of MX
        ones = torch.ones(count, device=cases.DEVICE)
        return (127 * ones).to(torch.uint8).view(dtype) if dtype.itemsize == 1 else ones.to(dtype)
    if dtype == torch.uint8:
        return torch.randint(256, (count,), dtype=dtype, device=cases.DEVICE)
    return cases.random_narrow(dtype, count) if dtype.itemsize == 1 else cases.randn(count)


def _views(like: Tensors, turns: Iterator[int], is_symmetric: bool = False) -> Tensors:
    """Each turn takes the next stretch of the pools, and the operands start half a pool apart."""
    turn, found = next(turns), {}
    for name, x in like.items():
        pool, extent = _pool(x.dtype, name not in ("a", "b", "c")), x.untyped_storage().nbytes()
        step = round_up(extent // x.itemsize, _ALIGNMENT)
        places = len(pool) // step
        start = (turn + (name == "b") * places // 2) % places * step
        found[name] = pool.as_strided(x.shape, x.stride(), start)
    return found | {"b": found["a"].mT} if is_symmetric else found


def _meta(rows: int, columns: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(rows, columns, dtype=dtype, device="meta")


def _product(kind: str, m: int, n: int, k: int) -> tuple[Spec, Tensors]:
    if kind in ("int4", "mxfp4"):
        weight = PackedWeight.quantize(_meta(n, k), kind)
        spec, tensors = unpacked(Spec(), {"a": _meta(m, k), "b": weight})
        return spec, dict(tensors)
    if kind.endswith("fp8"):
        a, b = (_meta(rows, k, torch.float8_e4m3fn) for rows in (m, n))
        scales = {
            "a_scale": _meta(k // 128, m, torch.float32).mT,
            "b_scale": _meta(n // 128, k // 128, torch.float32).mT,
        }
        return Spec(a_scale="1x128", b_scale="128x128"), {"a": a, "b": b.mT} | scales
    if kind == "symmetric":
        return Spec(symmetric=True), {"a": _meta(m, k), "b": _meta(m, k).mT}
    if kind == "wgrad":
        return Spec(), {"a": _meta(m, k).mT, "b": _meta(m, n)}
    tensors = {"a": _meta(m, k), "b": _meta(k, n) if kind == "dgrad" else _meta(n, k).mT}
    if kind.endswith("swiglu"):
        return Spec(epilogue=epilogues.swiglu), tensors
    return Spec(), tensors | ({"c": _meta(m, n)} if kind.endswith("residual") else {})


def _sizes(rng: random.Random, kind: str, is_short: bool) -> tuple[int, int, int]:
    """Short products take an H100 less than about 60 us, and brief ones less than about 10."""
    is_any_size = kind in ("bf16", "brief_bf16")
    steps = (8, 64, 64, 128, 128, 256, 512, 512) if is_any_size else (128, 256, 512)
    of_m, *of_n_and_k = _POWERS.get(kind.split("_")[0], _ANY_LAYER)
    while True:
        m = round(2 ** rng.triangular(*of_m))
        n, k = (
            step * max(round(2 ** rng.triangular(*powers) / step), 1)
            for step, powers in zip(rng.choices(steps, k=2), of_n_and_k, strict=True)
        )
        k += 8 * rng.randrange(1, 8) if kind.endswith("straddling") else 0
        m = n if kind == "symmetric" else m
        us = max(2 * m * n * k / 6e8 / (1 + (kind == "symmetric")), 2 * k * (m + n) / 2.5e6)
        fits = (us < _SHORT_US) == is_short and us < _LONGEST_US
        if kind.startswith("brief"):
            fits = us < _BRIEF_US
        if kind.startswith("training"):
            fits = _SHORT_US < us < _LONGEST_TRAINING_US
        if fits and (m > 500 or "grad" not in kind):
            return m, n, k


def random_cases(family: str) -> Iterator[BenchCase]:
    """`random` is for the fit, and `unseen` to judge it. Half or two thirds of each are short."""
    for kind, count in COUNTS[family].items():
        rng = random.Random(f"{family} {kind}")
        fits_mostly_short = family == "random" and kind.split("_")[0] not in _POWERS
        for number in range(count):
            m, n, k = _sizes(rng, kind, is_short=number % (3 if fits_mostly_short else 2) > 0)
            spec, like = _product(kind, m, n, k)
            make = partial(_views, like, itertools.count(), spec.symmetric)
            is_plain = len(like) == 2 and spec == Spec()
            peers: dict[str, Contender] = {"torch": cases.by_matmul} if is_plain else {}
            name = f"{family}.{kind}.{m}x{n}x{k}"
            yield BenchCase(name, 2 * m * n * k, make, spec, peers, streams_weights=True)
