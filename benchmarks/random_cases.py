"""Seeded products that are not in the benchmark. Their tensors are views, so they cost nothing."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from qgemm import PackedWeight, Spec, epilogues, route
from qgemm.bench import cases
from qgemm.bench.cases import BenchCase, Contender, Tensors
from qgemm.frontend.packed.product import unpacked
from qgemm.values import ceil_div, round_up

COUNTS = {
    "random": {"bf16": 2400, "fp8": 300, "swiglu": 90, "residual": 160, "int4": 70, "mxfp4": 60}
    | {"dgrad": 12, "wgrad": 12, "symmetric": 60, "long_k": 60}
    | {"prefill_bf16": 4000, "prefill_fp8": 160, "prefill_swiglu": 100, "prefill_residual": 200}
    | {"prefill_straddling": 140}
    | {"brief_bf16": 2000, "brief_fp8": 300, "brief_residual": 200}
    | {"training_bf16": 300, "training_fp8": 45, "training_swiglu": 40, "training_residual": 30}
    | {"experts_down": 860, "experts_up": 360, "experts_kept": 350, "experts_dgrad": 190}
    | {"experts_fp8_down": 130, "experts_fp8_up": 90},
    "unseen": {"bf16": 40, "fp8": 40, "swiglu": 20, "residual": 20}
    | {"prefill_bf16": 40, "prefill_straddling": 20, "training_bf16": 20, "brief_bf16": 120}
    | {"experts_down": 40, "experts_up": 20, "experts_kept": 20, "experts_dgrad": 10}
    | {"experts_fp8_down": 15, "experts_fp8_up": 15},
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
_IN_BLOCKS: dict[str, Any] = {"a_scale": "1x128", "b_scale": "128x128"}
_SKEWS = 0, 0, 0.4  # the deviation of the logarithm of an expert's share of the rows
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
        return Spec(**_IN_BLOCKS), {"a": a, "b": b.mT} | scales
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


def _expert_sizes(rng: random.Random) -> tuple[int, int, int, int]:
    """The experts, the rows of them all, and the hidden and inner widths."""
    while True:
        experts = 1 << rng.randint(3, 8)
        rows = round(experts * 2 ** rng.triangular(0, 12, 10))
        hidden, inner = (
            step * round(2 ** rng.triangular(*powers) / step)
            for step, powers in ((256, (9.5, 13, 11)), (64, (7, 13.5, 9)))
        )
        largest = max(2 * experts * hidden * inner, rows * max(hidden, 2 * inner))
        if largest <= _POOL_ELEMENTS // 2 and 4 * rows * hidden * inner / 6e8 < 2 * _LONGEST_US:
            return experts, rows, hidden, inner


def _expert_operands(kind: str, experts: int, m: int, n: int, k: int) -> Tensors:
    if "fp8" not in kind:
        b = _meta(experts * n, k)
        b = b.view(experts, k, n) if kind.endswith("dgrad") else b.view(experts, n, k).mT
        return {"a": _meta(m, k), "b": b}
    n, k = round_up(n, 128), round_up(k, 128)
    a, b = (_meta(rows, k, torch.float8_e4m3fn) for rows in (m, experts * n))
    a_scale, b_scale = (_meta(rows, k // 128, torch.float32) for rows in (m, experts * n // 128))
    b, b_scale = (x.unflatten(0, (experts, -1)).mT for x in (b, b_scale))
    return {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale}


def _routed(experts: int, rows: int, seed: int, skew: float, gathers: bool) -> Tensors:
    """Drawn on the CPU, so that every machine gets the same."""
    generator = torch.Generator().manual_seed(seed)
    popularity = torch.randn(experts, generator=generator).mul(skew).exp()
    routing = route(popularity.multinomial(rows, True, generator=generator)[:, None], experts)
    indices = {"cu_seqlens": routing.cu_seqlens}
    if gathers:
        indices["a_index"] = routing.a_index // _top_k(experts)
    return {name: x.to(cases.DEVICE) for name, x in indices.items()}


def _top_k(experts: int) -> int:
    return min(experts // 4, 8)


def _expert_case(rng: random.Random, family: str, kind: str) -> BenchCase:
    """A projection of experts. `kept` is an up projection that also stores its preactivation."""
    experts, rows, hidden, inner = _expert_sizes(rng)
    spec = Spec(varlen="m", **(_IN_BLOCKS if "fp8" in kind else {}))
    sizes, options = (rows, hidden, inner * (1 + kind.endswith("dgrad"))), {}
    if kind.endswith(("up", "kept")):
        spec = replace(spec, gather=True, epilogue=epilogues.swiglu)
        sizes = ceil_div(rows, _top_k(experts)), 2 * inner, hidden
        options = {"keep_preactivation": kind.endswith("kept")}
    seed, skew = rng.getrandbits(32), rng.choice(_SKEWS)
    indices = cache(partial(_routed, experts, rows, seed, skew, spec.gather))
    like, turns = _expert_operands(kind, experts, *sizes), itertools.count()

    def make() -> Tensors:
        return _views(like, turns) | indices() | options

    _, k, n = like["b"].shape
    name = f"{family}.{kind}.{experts}x{rows}x{n}x{k}"
    return BenchCase(name, 2 * rows * n * k, make, spec, {}, streams_weights=True)


def random_cases(family: str) -> Iterator[BenchCase]:
    """`random` is for the fit, and `unseen` to judge it. Half or more of a dense kind are short."""
    for kind, count in COUNTS[family].items():
        rng = random.Random(f"{family} {kind}")
        if kind.startswith("experts"):
            yield from (_expert_case(rng, family, kind) for _ in range(count))
            continue
        fits_mostly_short = family == "random" and kind.split("_")[0] not in _POWERS
        for number in range(count):
            m, n, k = _sizes(rng, kind, is_short=number % (3 if fits_mostly_short else 2) > 0)
            spec, like = _product(kind, m, n, k)
            make = partial(_views, like, itertools.count(), spec.symmetric)
            is_plain = len(like) == 2 and spec == Spec()
            peers: dict[str, Contender] = {"torch": cases.by_matmul} if is_plain else {}
            name = f"{family}.{kind}.{m}x{n}x{k}"
            yield BenchCase(name, 2 * m * n * k, make, spec, peers, streams_weights=True)
