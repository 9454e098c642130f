"""The benchmark's layers at many token counts, as a server meets them."""

import itertools
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from importlib import import_module, util

import torch
from torch import Tensor

from qgemm import Spec
from qgemm.bench.cases import (
    WORKLOADS,
    BenchCase,
    Contender,
    Tensors,
    by_matmul,
    by_scaled_mm,
    randn,
    random_narrow,
)
from qgemm.bench.timing import copies_of_a_weight

_MOST_DECODED, _BLOCK = 40, 128  # tokens; elements that share a scale

Operand = Callable[[int, int], Tensors]  # from its rows and k, to itself and its scales


@lru_cache(maxsize=1)
def layer_weights(weight: Operand, n: int, k: int) -> list[Tensors]:
    """Enough copies to exceed L2. A layer's cases come one after another, and share them."""
    first = weight(n, k)
    return [first, *(weight(n, k) for _ in range(copies_of_a_weight(first["b"].nbytes) - 1))]


def _inputs(
    rows: Operand, weight: Operand, turns: Iterator[int], m: int, n: int, k: int
) -> Tensors:
    weights = layer_weights(weight, n, k)
    return rows(m, k) | weights[next(turns) % len(weights)]


def _cases(
    family: str, table: Tensors, spec: Spec, rows: Operand, weight: Operand, **peers: Contender
) -> Iterator[BenchCase]:
    for (n, k), m in itertools.product(table["layers"], table["counts"]):
        name = f"{family}.{n}x{k}.{m}"
        make = partial(_inputs, rows, weight, itertools.count(), m, n, k)
        yield BenchCase(name, 2 * m * n * k, make, spec, peers, streams_weights=True)


def _rows(m: int, k: int) -> Tensors:
    return {"a": randn(m, k)}


def _weight(n: int, k: int) -> Tensors:
    return {"b": randn(n, k).mT}


def tokens_cases() -> Iterator[BenchCase]:
    return _cases("tokens", WORKLOADS["tokens"], Spec(), _rows, _weight, torch=by_matmul)


def constant_b_cases() -> Iterator[BenchCase]:
    table = WORKLOADS["tokens"]
    table = table | {"counts": [m for m in table["counts"] if m <= _MOST_DECODED]}
    return _cases("constant_b", table, Spec(constant_b=True), _rows, _weight, torch=by_matmul)


def _scales(*shape: int) -> Tensor:
    return (1 + randn(*shape).float().abs()) / 512


def _fp8_rows(m: int, k: int) -> Tensors:
    """Both peers want a's scales contiguous along M, and b's along K."""
    return {"a": random_narrow(torch.float8_e4m3fn, m, k), "a_scale": _scales(k // _BLOCK, m).mT}


def _fp8_weight(n: int, k: int) -> Tensors:
    codes = random_narrow(torch.float8_e4m3fn, n, k)
    return {"b": codes.mT, "b_scale": _scales(n // _BLOCK, k // _BLOCK).mT}


def _by_deep_gemm(t: Tensors) -> Tensor:
    deep_gemm = import_module("deep_gemm")
    deep_gemm.set_pdl(True)
    out = t["a"].new_empty((len(t["a"]), t["b"].shape[1]), dtype=torch.bfloat16)
    deep_gemm.fp8_gemm_nt((t["a"], t["a_scale"]), (t["b"].mT, t["b_scale"].mT), out)
    return out


def fp8_block_cases() -> Iterator[BenchCase]:
    peers: dict[str, Contender] = {"torch": by_scaled_mm}
    if util.find_spec("deep_gemm"):
        peers["deep_gemm"] = _by_deep_gemm
    spec = Spec(a_scale="1x128", b_scale="128x128")
    return _cases("fp8_block", WORKLOADS["fp8_block"], spec, _fp8_rows, _fp8_weight, **peers)
