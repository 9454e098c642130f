"""The benchmark's grouped products, as in layers of experts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import qgemm
from qgemm import Spec, epilogues
from qgemm.bench.cases import (
    WORKLOADS,
    BenchCase,
    Tensors,
    by_matmul,
    compiled,
    gate_pairs,
    operands,
    quack_peers,
    randn,
)
from qgemm.bench.dense import plain_case
from qgemm.compat import torch_grouped_mm


def _route(tokens: int, experts: int, top_k: int, skewed: bool = False) -> qgemm.Routing:
    generator = torch.Generator("cuda").manual_seed(0)
    ids = torch.randn(tokens, experts, device="cuda", generator=generator).topk(top_k).indices
    if skewed:  # half of all rows in one expert
        ids[:, : top_k // 2] = 0
        rest = ids[:, top_k // 2 :]
        rest.copy_(torch.randint(1, experts, rest.shape, device="cuda", generator=generator))
    return qgemm.route(ids, experts)


def expert_products(
    name: str, tokens: int, hidden: int, inner: int, experts: int, top_k: int, skewed: bool = False
) -> Iterator[BenchCase]:
    cu, rows, *_ = _route(tokens, experts, top_k, skewed)
    offs, total, ragged = cu[1:].clone(), tokens * top_k, {"cu_seqlens": cu}
    flops, gathered = 2 * total * hidden * inner, ragged | {"a_index": rows}

    def case(
        part: str, flops: int, spec: Spec, make: Any, by_torch: Any, by_quack: Any
    ) -> BenchCase:
        peers = {"torch": by_torch, **quack_peers(by_quack)}
        return BenchCase(f"{name}.{part}", flops, make, spec, peers)

    def up_inputs() -> Tensors:
        a, b = randn(tokens, hidden), randn(experts, 2 * inner, hidden).mT
        return {"a": a, "b": b, "keep_preactivation": True, **gathered}

    def up_by_torch(t: Tensors) -> Tensor:
        return compiled(gate_pairs)(torch_grouped_mm(t["a"].index_select(0, rows), t["b"], offs))

    def up_by_quack(quack: Any, t: Tensors, tuned: bool) -> Tensor:
        options = {"cu_seqlens_m": cu, "A_idx": rows, "tuned": tuned}
        return quack.gemm_act(t["a"], t["b"], activation="swiglu", **options)[1]

    up = Spec(varlen="m", gather=True, epilogue=epilogues.swiglu)
    yield case("up", 2 * flops, up, up_inputs, up_by_torch, up_by_quack)
    yield case(
        "down",
        flops,
        Spec(varlen="m"),
        lambda: {"a": randn(total, inner), "b": randn(experts, hidden, inner).mT, **ragged},
        lambda t: torch_grouped_mm(t["a"], t["b"], offs),
        lambda q, t, tuned: q.gemm(t["a"], t["b"], cu_seqlens_m=cu, tuned=tuned),
    )
    if "decode" not in name:
        yield case(
            "wgrad",
            2 * flops,
            Spec(varlen="k", gather=True),
            lambda: {"a": randn(tokens, hidden).mT, "b": randn(total, 2 * inner), **gathered},
            lambda t: torch_grouped_mm(t["a"].mT.index_select(0, rows).mT, t["b"], offs),
            lambda q, t, tuned: q.gemm(t["a"], t["b"], cu_seqlens_k=cu, A_idx=rows, tuned=tuned),
        )


def moe_cases() -> Iterator[BenchCase]:
    for name, layer in WORKLOADS["moe"].items():
        yield from expert_products(f"moe.{name}", **layer)


def _training_layers() -> list[tuple[str, dict[str, Any]]]:
    return [(name, layer) for name, layer in WORKLOADS["moe"].items() if "decode" not in name]


def skewed_cases() -> Iterator[BenchCase]:
    """Half of all rows in one expert, beside qgemm's own time on the even routing."""

    def evenly(case: BenchCase, routing: qgemm.Routing, t: Tensors) -> Tensor:
        return case.run(t | {k: v for k, v in routing._asdict().items() if k in t})

    for name, layer in _training_layers():
        even = _route(layer["tokens"], layer["experts"], layer["top_k"])
        for case in expert_products(f"skewed.{name}", **layer, skewed=True):
            baselines = (("qgemm_even", partial(evenly, case, even)),)
            yield case._replace(peers={"torch": case.peers["torch"]}, baselines=baselines)


def _masked_case(name: str, groups: int, capacity: int, rows: int, n: int, k: int) -> BenchCase:
    generator = torch.Generator("cuda").manual_seed(0)
    least, most = rows // 2, rows * 3 // 2
    counts = torch.randint(least, most + 1, (groups,), device="cuda", generator=generator)
    padding = torch.arange(capacity, device="cuda") >= counts[:, None]

    def make() -> Tensors:
        t = operands([groups], capacity, n, k, counts=counts, expected_rows=rows)
        t["a"][padding] = 0  # so that the peer, which computes every row, gets the same result
        return t | {"out": t["a"].new_zeros(groups, capacity, n)}

    flops = 2 * int(counts.sum()) * n * k
    return BenchCase(f"masked.{name}", flops, make, Spec(varlen="masked"), {"torch": by_matmul})


def masked_cases() -> Iterator[BenchCase]:
    return (_masked_case(name, **sizes) for name, sizes in WORKLOADS["masked"].items())


def _weighted_sum(y: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    return (y[positions] * weights[..., None]).sum(1).to(y.dtype)


def _combine_case(
    name: str, tokens: int, hidden: int, inner: int, experts: int, top_k: int
) -> BenchCase:
    routing = _route(tokens, experts, top_k)
    return BenchCase(
        f"combine.{name}",
        2 * tokens * top_k * hidden,
        lambda: {"y": randn(tokens * top_k, hidden), "weights": randn(tokens, top_k).float()},
        None,
        {"torch": lambda t: compiled(_weighted_sum)(t["y"], routing.positions, t["weights"])},
        lambda t: qgemm.combine(t["y"], routing, t["weights"]),
    )


def combine_cases() -> Iterator[BenchCase]:
    return (_combine_case(name, **layer) for name, layer in _training_layers())


def scaling_cases() -> Iterator[BenchCase]:
    """Each product, and the same with ten times the rows or ten times as many groups."""
    (m, n, k), layer = WORKLOADS["dense"]["square_4k"], WORKLOADS["moe"]["fine_grained"]
    for times in (1, 10):
        rows = times * m
        yield plain_case("dense.square_4k")._replace(
            name=f"scaling.rows.x{times}",
            flops=2 * rows * n * k,
            make=partial(operands, [], rows, n, k),
        )
        more = {name: layer[name] * times // 4 for name in ("tokens", "experts")}
        for case in expert_products(f"scaling.groups.x{times}", **layer | more):
            yield case._replace(peers={"torch": case.peers["torch"]})
