"""The benchmark's dense bf16 products, plain and with epilogues."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import qgemm
import qgemm.language as ql
from qgemm import Spec, epilogues
from qgemm.bench.cases import (
    BARE,
    WORKLOADS,
    BenchCase,
    Contender,
    Tensors,
    by_matmul,
    compiled,
    gate_halves,
    gate_pairs,
    operands,
    quack_peers,
    randn,
)


def plain_cases(family: str) -> Iterator[BenchCase]:
    def by_quack(quack: Any, t: Tensors, tuned: bool) -> Tensor:
        options = {"split_k": None} if tuned and family == "skinny" else {}
        return quack.gemm(t["a"], t["b"], tuned=tuned, **options)

    peers: dict[str, Contender] = {"torch": by_matmul, **quack_peers(by_quack)}
    for name, (*batch, m, n, k) in WORKLOADS[family].items():
        make = partial(operands, batch, m, n, k)
        yield BenchCase(f"{family}.{name}", 2 * math.prod(batch) * m * n * k, make, Spec(), peers)


def swiglu_cases() -> Iterator[BenchCase]:
    def by_torch(t: Tensors) -> Tensor:
        return compiled(gate_halves if t["halves"] else gate_pairs)(t["a"] @ t["b"])

    def by_quack(quack: Any, t: Tensors, tuned: bool) -> Tensor:
        options = {"tuned": tuned, "concat_layout": ("B",) if t["halves"] else None}
        return quack.gemm_act(t["a"], t["b"], activation="swiglu", store_preact=False, **options)[1]

    peers: dict[str, Contender] = {"torch": by_torch, **quack_peers(by_quack)}
    spec = Spec(epilogue=epilogues.swiglu)
    for name, (m, n, k) in WORKLOADS["swiglu"].items():
        for layout in ("pairs", "halves"):
            make = partial(operands, [], m, n, k, halves=layout == "halves")
            yield BenchCase(f"swiglu.{name}.{layout}", 2 * m * n * k, make, spec, peers)


@qgemm.epilogue
def _gelu_residual(acc: ql.Value, bias: ql.PerColumn, residual: ql.Tile) -> ql.Value:
    return ql.gelu(acc + bias) + residual


def _activate(z: Tensor, residual: Tensor) -> Tensor:
    return F.gelu(z) + residual


def fused_cases() -> Iterator[BenchCase]:
    def make(m: int, n: int, k: int) -> Tensors:
        return operands([], m, n, k, bias=randn(n), residual=randn(m, n))

    def by_torch(t: Tensors) -> Tensor:
        return compiled(_activate)(torch.addmm(t["bias"], t["a"], t["b"]), t["residual"])

    spec = Spec(epilogue=_gelu_residual)
    for name, (m, n, k) in WORKLOADS["fused"].items():
        flops, inputs = 2 * m * n * k, partial(make, m, n, k)
        yield BenchCase(f"fused.{name}", flops, inputs, spec, {"torch": by_torch}, baselines=BARE)


def symmetric_cases() -> Iterator[BenchCase]:
    def make(*shape: int) -> Tensors:
        a = randn(*shape)
        return {"a": a, "b": a.mT}

    peers: dict[str, Contender] = {"torch": by_matmul}
    peers |= quack_peers(lambda quack, t, _: quack.gemm_symmetric(t["a"], t["b"]))
    peers.pop("quack_tuned", None)  # it has one symmetric kernel
    for name, (*batch, m, k) in WORKLOADS["symmetric"].items():
        flops, inputs = 2 * math.prod(batch) * m * m * k, partial(make, *batch, m, k)
        yield BenchCase(f"symmetric.{name}", flops, inputs, Spec(symmetric=True), peers)


def plain_case(name: str) -> BenchCase:
    return next(case for case in plain_cases(name.split(".")[0]) if case.name == name)


def invariant_cases() -> Iterator[BenchCase]:
    """`batch_invariant=True`, beside qgemm's own time without it."""
    dense = map(plain_case, ("dense.square_4k", "dense.partial_wave"))
    for case in (*dense, *plain_cases("skinny")):
        yield case._replace(
            name=f"invariant.{case.name.split('.')[1]}",
            spec=Spec(batch_invariant=True),
            peers={"torch": by_matmul},
            baselines=(("qgemm_free", case.run),),
        )
