"""The benchmark's cases: their inputs, qgemm's spec, and the peers' ways to the same result."""

import math
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib import import_module, resources, util
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import qgemm
import qgemm.language as ql
from qgemm import Spec, epilogues
from qgemm.compat import torch_grouped_mm, torch_scaled_mm
from qgemm.frontend.formats.scale_kinds import scale_kind

Tensors = dict[str, Any]
Contender = Callable[[Tensors], Tensor]

WORKLOADS = tomllib.loads(resources.files(__package__).joinpath("workloads.toml").read_text())


class BenchCase(NamedTuple):
    name: str
    flops: float
    make: Callable[[], Tensors]
    spec: Spec | None  # None for what is not a product
    peers: dict[str, Contender]
    ours: Contender | None = None  # if it is not a plain call of the spec
    baselines: tuple[tuple[str, Contender], ...] = ()  # timed too, though they compute less
    select: Callable[[Tensors], Tensors] = dict  # the inputs that the spec takes

    def run(self, tensors: Tensors, plan: qgemm.Plan | None = None) -> Tensor:
        if self.ours:
            return self.ours(tensors)
        assert self.spec is not None
        result = qgemm.matmul(self.spec, self.select(tensors), plan=plan)
        return result[-1] if isinstance(result, tuple) else result


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 4


def operands(batch: list[int], m: int, n: int, k: int, **more: Any) -> Tensors:
    return {"a": _random(*batch, m, k), "b": _random(*batch, n, k).mT, **more}


def by_matmul(t: Tensors) -> Tensor:
    return t["a"] @ t["b"]


def _quack(call: Callable[..., Tensor]) -> dict[str, Contender]:
    """`call(quack, tensors, tuned)`, with quack's default kernel and with its autotuned one."""
    if util.find_spec("quack") is None:
        return {}
    quack = import_module("quack.gemm_interface")
    return {"quack": lambda t: call(quack, t, False), "quack_tuned": lambda t: call(quack, t, True)}


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False)


def _gate_pairs(z: Tensor) -> Tensor:
    return F.silu(z[..., 0::2]) * z[..., 1::2]


def gate_halves(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, dim=-1)
    return F.silu(gate) * up


def _plain(family: str) -> Iterator[BenchCase]:
    def by_quack(quack: Any, t: Tensors, tuned: bool) -> Tensor:
        options = {"split_k": None} if tuned and family == "skinny" else {}
        return quack.gemm(t["a"], t["b"], tuned=tuned, **options)

    peers: dict[str, Contender] = {"torch": by_matmul, **_quack(by_quack)}
    for name, (*batch, m, n, k) in WORKLOADS[family].items():
        make = partial(operands, batch, m, n, k)
        yield BenchCase(f"{family}.{name}", 2 * math.prod(batch) * m * n * k, make, Spec(), peers)


def _swiglu() -> Iterator[BenchCase]:
    def by_torch(t: Tensors) -> Tensor:
        return _compiled(gate_halves if t["halves"] else _gate_pairs)(t["a"] @ t["b"])

    def by_quack(quack: Any, t: Tensors, tuned: bool) -> Tensor:
        options = {"tuned": tuned, "concat_layout": ("B",) if t["halves"] else None}
        return quack.gemm_act(t["a"], t["b"], activation="swiglu", store_preact=False, **options)[1]

    peers: dict[str, Contender] = {"torch": by_torch, **_quack(by_quack)}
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


def _fused() -> Iterator[BenchCase]:
    def make(m: int, n: int, k: int) -> Tensors:
        return operands([], m, n, k, bias=_random(n), residual=_random(m, n))

    def by_torch(t: Tensors) -> Tensor:
        return _compiled(_activate)(torch.addmm(t["bias"], t["a"], t["b"]), t["residual"])

    plain = (("qgemm_plain", lambda t: qgemm.matmul(Spec(), a=t["a"], b=t["b"])),)
    spec = Spec(epilogue=_gelu_residual)
    for name, (m, n, k) in WORKLOADS["fused"].items():
        flops, inputs = 2 * m * n * k, partial(make, m, n, k)
        yield BenchCase(f"fused.{name}", flops, inputs, spec, {"torch": by_torch}, baselines=plain)


def _symmetric() -> Iterator[BenchCase]:
    def make(*shape: int) -> Tensors:
        a = _random(*shape)
        return {"a": a, "b": a.mT}

    peers: dict[str, Contender] = {"torch": by_matmul}
    peers |= _quack(lambda quack, t, _: quack.gemm_symmetric(t["a"], t["b"]))
    peers.pop("quack_tuned", None)  # it has one symmetric kernel
    for name, (*batch, m, k) in WORKLOADS["symmetric"].items():
        flops, inputs = 2 * math.prod(batch) * m * m * k, partial(make, *batch, m, k)
        yield BenchCase(f"symmetric.{name}", flops, inputs, Spec(symmetric=True), peers)


def _route(tokens: int, experts: int, top_k: int, skewed: bool = False) -> qgemm.Routing:
    generator = torch.Generator("cuda").manual_seed(0)
    ids = torch.randn(tokens, experts, device="cuda", generator=generator).topk(top_k).indices
    if skewed:  # half of all rows in one expert
        ids[:, : top_k // 2] = 0
        ids[:, top_k // 2 :] = torch.randint(
            1, experts, ids[:, top_k // 2 :].shape, device="cuda", generator=generator
        )
    return qgemm.route(ids, experts)


def _expert_products(
    name: str, tokens: int, hidden: int, inner: int, experts: int, top_k: int, skewed: bool = False
) -> Iterator[BenchCase]:
    cu, rows, *_ = _route(tokens, experts, top_k, skewed)
    offs, total, ragged = cu[1:].clone(), tokens * top_k, {"cu_seqlens": cu}
    flops, gathered = 2 * total * hidden * inner, ragged | {"a_index": rows}

    def case(
        part: str, flops: int, spec: Spec, make: Any, by_torch: Any, by_quack: Any
    ) -> BenchCase:
        peers = {"torch": by_torch, **_quack(by_quack)}
        return BenchCase(f"{name}.{part}", flops, make, spec, peers)

    def up_inputs() -> Tensors:
        a, b = _random(tokens, hidden), _random(experts, 2 * inner, hidden).mT
        return {"a": a, "b": b, "keep_preactivation": True, **gathered}

    def up_by_torch(t: Tensors) -> Tensor:
        return _compiled(_gate_pairs)(torch_grouped_mm(t["a"].index_select(0, rows), t["b"], offs))

    def up_by_quack(quack: Any, t: Tensors, tuned: bool) -> Tensor:
        options = {"cu_seqlens_m": cu, "A_idx": rows, "tuned": tuned}
        return quack.gemm_act(t["a"], t["b"], activation="swiglu", **options)[1]

    up = Spec(varlen="m", gather=True, epilogue=epilogues.swiglu)
    yield case("up", 2 * flops, up, up_inputs, up_by_torch, up_by_quack)
    yield case(
        "down",
        flops,
        Spec(varlen="m"),
        lambda: {"a": _random(total, inner), "b": _random(experts, hidden, inner).mT, **ragged},
        lambda t: torch_grouped_mm(t["a"], t["b"], offs),
        lambda q, t, tuned: q.gemm(t["a"], t["b"], cu_seqlens_m=cu, tuned=tuned),
    )
    if "decode" not in name:
        yield case(
            "wgrad",
            2 * flops,
            Spec(varlen="k", gather=True),
            lambda: {"a": _random(tokens, hidden).mT, "b": _random(total, 2 * inner), **gathered},
            lambda t: torch_grouped_mm(t["a"].mT.index_select(0, rows).mT, t["b"], offs),
            lambda q, t, tuned: q.gemm(t["a"], t["b"], cu_seqlens_k=cu, A_idx=rows, tuned=tuned),
        )


def _moe() -> Iterator[BenchCase]:
    for name, layer in WORKLOADS["moe"].items():
        yield from _expert_products(f"moe.{name}", **layer)


def _training_layers() -> list[tuple[str, dict[str, Any]]]:
    return [(name, layer) for name, layer in WORKLOADS["moe"].items() if "decode" not in name]


def _skewed() -> Iterator[BenchCase]:
    """Half of all rows in one expert, beside qgemm's own time on the even routing."""

    def evenly(case: BenchCase, routing: qgemm.Routing, t: Tensors) -> Tensor:
        return case.run(t | {k: v for k, v in routing._asdict().items() if k in t})

    for name, layer in _training_layers():
        even = _route(layer["tokens"], layer["experts"], layer["top_k"])
        for case in _expert_products(f"skewed.{name}", **layer, skewed=True):
            baselines = (("qgemm_even", partial(evenly, case, even)),)
            yield case._replace(peers={"torch": case.peers["torch"]}, baselines=baselines)


def _masked_case(name: str, groups: int, capacity: int, rows: int, n: int, k: int) -> BenchCase:
    generator = torch.Generator("cuda").manual_seed(0)
    counts = torch.randint(
        rows // 2, rows * 3 // 2 + 1, (groups,), device="cuda", generator=generator
    )
    padding = torch.arange(capacity, device="cuda") >= counts[:, None]

    def make() -> Tensors:
        t = operands([groups], capacity, n, k, counts=counts, expected_rows=rows)
        t["a"][padding] = 0  # so that the peer, which computes every row, gets the same result
        return t | {"out": t["a"].new_zeros(groups, capacity, n)}

    flops = 2 * int(counts.sum()) * n * k
    return BenchCase(f"masked.{name}", flops, make, Spec(varlen="masked"), {"torch": by_matmul})


def _masked() -> Iterator[BenchCase]:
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
        lambda: {"y": _random(tokens * top_k, hidden), "weights": _random(tokens, top_k).float()},
        None,
        {"torch": lambda t: _compiled(_weighted_sum)(t["y"], routing.positions, t["weights"])},
        lambda t: qgemm.combine(t["y"], routing, t["weights"]),
    )


def _quantized(t: Tensors, dtype: Any, **kinds: str) -> Tensors:
    for name, kind in kinds.items():
        t[name], t[f"{name}_scale"] = qgemm.quantize(
            t[name], kind, dtype, -1 if name == "a" else -2
        )
    return t


def _dequantized(t: Tensors, name: str, kind: str, dtype: Any = None) -> Tensor:
    axis = -1 if name == "a" else -2
    return qgemm.dequantize(t[name], t[f"{name}_scale"], kind, dtype, axis).bfloat16()


def _fp8() -> Iterator[BenchCase]:
    def make(m: int, n: int, k: int, a: str, b: str) -> Tensors:
        t = _quantized(operands([], m, n, k), torch.float8_e4m3fn, a=a, b=b)
        if scale_kind(a).along_k:  # the strides that torch asks for
            t |= {key: t[key].mT.contiguous().mT for key in ("a_scale", "b_scale")}
        return t

    def by_torch(t: Tensors) -> Tensor:
        return torch_scaled_mm(t["a"], t["b"], t["a_scale"], t["b_scale"], out_dtype=torch.bfloat16)

    kinds = {"tensor": ("tensor",) * 2, "channel": ("channel",) * 2, "block": ("1x128", "128x128")}
    for label, (a, b) in kinds.items():
        for name, (m, n, k) in WORKLOADS["fp8"].items():
            spec, inputs = Spec(a_scale=a, b_scale=b), partial(make, m, n, k, a, b)
            yield BenchCase(f"fp8.{label}.{name}", 2 * m * n * k, inputs, spec, {"torch": by_torch})


def _narrow_case(wide: BenchCase, name: str, dtype: Any, spec: Spec, **kinds: str) -> BenchCase:
    """A case in a narrow format, beside the same product on bf16 copies of its values."""

    def make() -> Tensors:
        t = _quantized(wide.make(), dtype, **kinds)
        return t | {f"wide {x}": _dequantized(t, x, kind, dtype) for x, kind in kinds.items()}

    def narrow(t: Tensors) -> Tensors:
        return {key: value for key, value in t.items() if not key.startswith("wide")}

    def widened(contender: Contender, t: Tensors) -> Tensor:
        plain = {key: value for key, value in narrow(t).items() if not key.endswith("_scale")}
        return contender(plain | {x: t[f"wide {x}"] for x in kinds})

    peers: dict[str, Contender] = {"torch": partial(widened, wide.peers["torch"])}
    baselines = (("qgemm_bf16", partial(widened, wide.run)),)
    return BenchCase(f"narrow.{name}", wide.flops, make, spec, peers, None, baselines, narrow)


def _narrow() -> Iterator[BenchCase]:
    up = next(_expert_products("", **WORKLOADS["moe"]["qwen3_30b"]))
    assert up.spec is not None
    spec = replace(up.spec, a_scale="1x128", b_scale="128x128")
    yield _narrow_case(up, "qwen3_30b.up.fp8", torch.float8_e4m3fn, spec, a="1x128", b="128x128")
    mxfp4 = Spec(b_dtype="e2m1", b_scale="mx")
    for name in ("dense.llama8b_qkv", "skinny.decode_1", "skinny.decode_16"):
        yield _narrow_case(_named(name), f"{name.split('.')[1]}.mxfp4", "e2m1", mxfp4, b="mx")


def _named(name: str) -> BenchCase:
    return next(case for case in FAMILIES[name.split(".")[0]]() if case.name == name)


def _invariant() -> Iterator[BenchCase]:
    """`batch_invariant=True`, beside qgemm's own time without it."""
    for case in (_named("dense.square_4k"), _named("dense.partial_wave"), *_plain("skinny")):
        yield case._replace(
            name=f"invariant.{case.name.split('.')[1]}",
            spec=Spec(batch_invariant=True),
            peers={"torch": case.peers["torch"]},
            baselines=(("qgemm_free", case.run),),
        )


def _scaling() -> Iterator[BenchCase]:
    """Each product, and the same with ten times the rows or ten times as many groups."""
    (m, n, k), layer = WORKLOADS["dense"]["square_4k"], WORKLOADS["moe"]["fine_grained"]
    for times in (1, 10):
        rows = times * m
        yield _named("dense.square_4k")._replace(
            name=f"scaling.rows.x{times}",
            flops=2 * rows * n * k,
            make=partial(operands, [], rows, n, k),
        )
        more = {name: layer[name] * times // 4 for name in ("tokens", "experts")}
        for case in _expert_products(f"scaling.groups.x{times}", **layer | more):
            yield case._replace(peers={"torch": case.peers["torch"]})


FAMILIES: dict[str, Callable[[], Iterator[BenchCase]]] = {
    "dense": partial(_plain, "dense"),
    "skinny": partial(_plain, "skinny"),
    "swiglu": _swiglu,
    "fused": _fused,
    "symmetric": _symmetric,
    "moe": _moe,
    "fp8": _fp8,
    "narrow": _narrow,
    "skewed": _skewed,
    "masked": _masked,
    "invariant": _invariant,
    "scaling": _scaling,
    "combine": lambda: (_combine_case(name, **layer) for name, layer in _training_layers()),
}
