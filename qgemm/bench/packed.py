"""The benchmark's 4-bit weights: beside Humming, quack and cuBLAS's bf16, and in expert layers."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module, util
from typing import Any

import torch
from torch import Tensor

import qgemm
import qgemm.language as ql
import qgemm.torch as qt
from qgemm import PackedWeight, Spec
from qgemm.bench.cases import WORKLOADS, BenchCase, Contender, Tensors, randn
from qgemm.bench.layers import torch_experts
from qgemm.bench.tokens import layer_weights
from qgemm.frontend.packed.layout import plain_form
from qgemm.frontend.packed.weight import finish_writing
from qgemm.frontend.routing import route_in_torch

_FEW_ROWS, _GROUP = 64, 128
_ROUNDED_AGAIN = 0.2  # a peer quantises the weight by its own rule
_HUMMING = {
    "int4": {"dtype": "int4", "group_size": _GROUP},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}
_ACTIVATIONS = {"fp8": ("1x128", torch.float8_e4m3fn), "int8": ("channel", torch.int8)}


def _humming(weight: Tensor, format: str) -> Callable[[Tensor], Tensor]:
    (n, k), kind = weight.shape, import_module("humming.layer").HummingLayer
    layer = kind(shape_n=n, shape_k=k, weight_config=_HUMMING[format], torch_dtype=weight.dtype)
    layer.to(weight.device).load_from_unquantized(weight)
    layer.transform()
    return layer


def _quack(weight: Tensor, format: str) -> Callable[[Tensor], Tensor]:
    codec = import_module("quack.operand_transform.formats").decode_format(format)
    prepared = codec.prepare(*codec.quantize_reference(weight.float()))
    multiply = import_module("quack.gemm_w4").gemm_w4a16
    return lambda x: multiply(x, *prepared, wformat=format)


_SPECIALISTS = {"humming": _humming, "quack": _quack}


def _installed() -> list[str]:
    return [name for name in _SPECIALISTS if util.find_spec(name)]


def _raise(failure: Exception, x: Tensor) -> Tensor:
    raise failure


def _weight(format: str, n: int, k: int) -> Tensors:
    packed = PackedWeight.quantize(randn(n, k), format)
    return {"b": packed, "wide b": packed.dequantize().bfloat16().mT}


def _weight_for_all(format: str, n: int, k: int) -> Tensors:
    t = _weight(format, n, k)
    for name in _installed():
        try:
            t[f"{name} b"] = _SPECIALISTS[name](t["wide b"].mT, format)
            t[f"{name} b"](randn(1, k))  # a first call may do what a CUDA graph cannot capture
        except Exception as failure:  # it is reported, and the peer left out, when a case runs
            t[f"{name} b"] = partial(_raise, failure)
    return t


@qgemm.prologue
def users_format(codes: ql.Value, scale: ql.Blocks(128, 1), levels: ql.Table) -> ql.Value:  # type: ignore[valid-type]
    return levels[codes] * scale


def _users_weight(n: int, k: int) -> Tensors:
    """The built-in int4's values, as plain codes and a table that the kernel knows nothing of."""
    t = _weight("int4", n, k)
    plain = plain_form(t["b"].layout, t["b"].parts)
    levels = torch.arange(-8.0, 8.0, device=plain.codes.device)
    own = {"b": plain.codes.mT, "scale": plain.scales.mT, "levels": levels}
    finish_writing(levels)
    return t | own | {"built-in b": t["b"]}


def _rows(m: int, k: int, narrow: str | None) -> Tensors:
    if narrow is None:
        return dict.fromkeys(("a", "wide a"), randn(m, k))
    kind, dtype = _ACTIVATIONS[narrow]
    a, a_scale = qgemm.quantize(randn(m, k), kind, dtype)
    return {"a": a, "a_scale": a_scale, "wide a": qgemm.dequantize(a, a_scale, kind).bfloat16()}


def _ours(t: Tensors) -> Tensors:
    """What belongs to a peer has a space in its name."""
    return {name: x for name, x in t.items() if " " not in name}


def _by_cublas(t: Tensors) -> Tensor:
    return t["wide a"] @ t["wide b"]


def _by_specialist(name: str, t: Tensors) -> Tensor:
    return t[f"{name} b"](t["a"])


def _by_built_in(t: Tensors) -> Tensor:
    return qgemm.matmul(Spec(), a=t["a"], b=t["built-in b"])


def _products(
    label: str, spec: Spec, weight: Any, counts: list[int], narrow: str | None = None
) -> Iterator[tuple[int, BenchCase]]:
    def make(turns: Iterator[int], m: int, n: int, k: int) -> Tensors:
        weights = layer_weights(weight, n, k)
        return _rows(m, k, narrow) | weights[next(turns) % len(weights)]

    for (n, k), m in itertools.product(WORKLOADS["w4"]["layers"], counts):
        name, inputs = f"w4.{label}.{n}x{k}.{m}", partial(make, itertools.count(), m, n, k)
        case = BenchCase(name, 2 * m * n * k, inputs, spec, {"torch": _by_cublas}, select=_ours)
        yield m, case._replace(streams_weights=True)


def w4_cases() -> Iterator[BenchCase]:
    counts = WORKLOADS["w4"]["counts"]
    specialists: dict[str, Contender] = {x: partial(_by_specialist, x) for x in _installed()}
    for format in _HUMMING:
        for m, case in _products(format, Spec(), partial(_weight_for_all, format), counts):
            # With many rows the figure is beside cuBLAS, and the others are only shown.
            shown = () if m <= _FEW_ROWS else tuple(specialists)
            peers = case.peers | specialists
            yield case._replace(peers=peers, peer_tolerance=_ROUNDED_AGAIN, only_shown=shown)
    int4 = partial(_weight, "int4")
    for narrow, (kind, _) in _ACTIVATIONS.items():
        products = _products(f"by_{narrow}", Spec(a_scale=kind), int4, counts[-1:], narrow)
        yield from (case for _, case in products)
    spec = Spec(b_dtype="u4", b_prologue=users_format, constant_b=True)
    for _, case in _products("prologue", spec, _users_weight, counts):
        yield case._replace(peers=case.peers | {"qgemm_int4": _by_built_in}, only_shown=("torch",))
    for name, layer in WORKLOADS["w4"]["experts"].items():
        yield _experts_case(name, **layer)


def choices(tokens: int, experts: int, top_k: int) -> Tensors:
    weights, ids = randn(tokens, experts).float().softmax(-1).topk(top_k)
    return {"ids": ids, "weights": weights.bfloat16()}


def _experts_case(
    name: str, tokens: int, hidden: int, inner: int, experts: int, top_k: int
) -> BenchCase:
    """The whole layer in MXFP4, from `route` to `combine`, beside `Experts` in bf16."""

    def make() -> Tensors:
        up = PackedWeight.quantize(randn(experts, 2 * inner, hidden) / 8, "mxfp4")
        down = PackedWeight.quantize(randn(experts, hidden, inner) / 8, "mxfp4")
        values = {"gate_up_proj": up.dequantize().bfloat16()}
        values["down_proj"] = down.dequantize().bfloat16()
        wide = qt.Experts(experts, hidden, inner, device="meta").requires_grad_(False)
        wide.load_state_dict(values, assign=True)
        layers = {"packed layer": qt.PackedExperts(up, down), "wide layer": wide}
        t: Tensors = {"x": randn(tokens, hidden)} | layers | choices(tokens, experts, top_k)
        # The rate counts the inputs' bytes, and only the chosen experts are read.
        read = (up.nbytes + down.nbytes) // experts * len(t["ids"].unique())
        return t | {"read": torch.empty(read, dtype=torch.uint8, device="meta")}

    def through(layer: str, t: Any) -> Tensor:
        return t[layer](t["x"], t["ids"], t["weights"])

    def by_torch(t: Tensors) -> Tensor:
        return torch_experts(t["x"], t["ids"], t["weights"], *t["wide layer"].parameters())

    peers: dict[str, Contender] = {"torch": by_torch, "qgemm_bf16": partial(through, "wide layer")}
    flops, ours = 6 * tokens * top_k * hidden * inner, partial(through, "packed layer")
    case = BenchCase(f"w4.experts.{name}", flops, make, None, peers, ours, select=_ours)
    return case._replace(only_shown=("torch",))


def route_cases() -> Iterator[BenchCase]:
    layers = WORKLOADS["w4"]["experts"] | WORKLOADS["moe"]
    for name, layer in layers.items():
        tokens, experts, top_k = (layer[size] for size in ("tokens", "experts", "top_k"))

        def positions(route: Any, t: Tensors, experts: int = experts) -> Tensor:
            return route(t["ids"], experts).positions

        make = partial(choices, tokens, experts, top_k)
        peers: dict[str, Contender] = {"torch": partial(positions, route_in_torch)}
        yield BenchCase(f"route.{name}", 0, make, None, peers, partial(positions, qgemm.route))
