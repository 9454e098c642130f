"""What the golden files hold, in public names only. Pickles name this module: keep its functions.

A case that a release has written must not change, since the tests call it again. Add new ones.
"""

import math
from functools import partial

import torch
from torch import nn

import qgemm
import qgemm.language as ql
import qgemm.torch as qt
from qgemm import Spec, epilogues

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
M, N, K, GROUPS = 48, 256, 256, 3
DECISIONS = ("arch", "tile", "cluster", "schedule", "scheduler", "stages", "split_k", "swizzle")


def wave(*shape, dtype=BF16, scale=1.0):
    """The same values under any torch, which no random generator promises."""
    places = torch.arange(math.prod(shape))
    values = (places * places * 31 + places * (17 + sum(shape))) % 251 - 125
    return (values * (scale / 128)).view(shape).to(dtype)


def ints(values):
    return torch.as_tensor(values).int()


def mish(x):
    return x * ql.tanh(ql.log(1 + ql.exp(x)))


@qgemm.epilogue
def squared_gate(acc):
    gate, up = ql.split_halves(acc)
    return ql.relu(gate) ** 2 * up


@qgemm.epilogue
def with_norms(acc, residual: ql.Tile, scale: ql.Scalar = 0.5, unused: ql.PerRow | None = None):
    y = scale * acc + residual
    return y.to(FP16), ql.sum(y * y, axis=1), ql.max(y, axis=0)


@qgemm.epilogue
def applied(acc, function: ql.constexpr, power: ql.constexpr, shift: ql.Scalar = 3):
    striped = (ql.row_index() + ql.group_index() + shift) % 2 == 0
    return ql.where(striped, function(acc), ql.maximum(acc, -math.inf) ** power)


@qgemm.epilogue
def requantized(acc, kind: ql.constexpr, element: ql.constexpr, axis: ql.constexpr):
    return ql.quantize(acc, kind, element, axis=axis)


@qgemm.epilogue
def ranks(acc):
    exact = ql.sum((acc > 0).to(torch.int32), axis=1, dtype=torch.int64)
    return *ql.topk(acc, 3), ql.argmin(acc), ql.mean(acc, axis=0), exact


@qgemm.epilogue
def noisy(acc, seed: ql.Scalar = 7):
    return ql.dropout(ql.softplus(acc) + ql.sin(acc), 0.25, seed).to(BF16, seed=seed)


@qgemm.prologue
def two_bit(codes, scale: ql.Blocks(64, 1), levels: ql.Table):
    return levels[codes] * scale


def since_0_2():
    """Products that 0.1.0 cannot describe."""
    codes = {"b": wave(N, K // 4, dtype=FP32, scale=128).abs().to(torch.uint8).T}
    codes |= {"scale": wave(K // 64, N, scale=0.125), "levels": wave(4, dtype=FP32)}
    weight = qgemm.PackedWeight.quantize(wave(N, K, scale=0.125), "uint4")
    return {
        "constant-b": (Spec(constant_b=True), dense()),
        "prologue": (Spec(b_dtype="u2", b_prologue=two_bit), dense() | codes),
        "second": (Spec(), dense() | {"a2": wave(M, 16), "b2": wave(N, 16).T}),
        "ranks": fused(ranks),
        "noisy": fused(noisy),
        "layer-norm": fused(epilogues.layer_norm, norm_weight=wave(N)),
        "head-norm": fused(epilogues.rms_norm, head_dim=32),
        "packed": (Spec(), dense() | {"b": weight}),
    }


def dense(a=(M, K), b=(N, K), dtype=BF16):
    return {"a": wave(*a, dtype=dtype), "b": wave(*b, dtype=dtype, scale=0.125).mT}


def ragged_m():
    return dense(b=(GROUPS, N, K)) | {"cu_seqlens": ints([0, 20, 20, M])}


def ragged_k():
    return {"a": wave(K, M).T, "b": wave(K, N, scale=0.125), "offs": ints([100, 100, K])}


def scaled(a, b, tensors=None, **fields):
    """`a` and `b` are a kind of scale and an element type, or None."""
    tensors = tensors or dense()
    for name, axis, how in (("a", -1, a), ("b", -2, b)):
        if how:
            keys = name, f"{name}_scale", f"{name}_global_scale"
            tensors |= zip(keys, qgemm.quantize(tensors[name], *how, axis), strict=False)
            fields[f"{name}_scale"] = how[0]
            if isinstance(how[1], str):
                fields[f"{name}_dtype"] = how[1]
    return Spec(**fields), tensors


def blocked():
    spec, tensors = scaled(("mx", E4M3), ("mx", E4M3), dense((128, K)), scale_layout="blocked")
    return spec, tensors | {name: tensors[name].contiguous() for name in ("a_scale", "b_scale")}


def fused(epilogue, **arguments):
    return Spec(epilogue=epilogue), dense() | arguments


def products():
    """A spec and CPU tensors, by name."""
    rows, bias, c = ints(torch.arange(M) * 5 % M), wave(N), wave(M, N)
    masked = dense((GROUPS, M, K), (GROUPS, N, K)) | {"counts": ints([M, 0, 7])}
    square = wave(128, K, scale=0.25)
    table = wave(M, 16, dtype=FP32)
    blocks = ("1x128", E4M3), ("128x128", E4M3)
    return {
        "dense": (Spec(), dense()),
        "linear": fused(epilogues.linear, alpha=0.5, beta=2.0, c=c, bias=bias),
        "zero-beta": fused(epilogues.linear, beta=0, c=c),
        "layouts": (
            Spec(a_layout="col", b_layout="row", out_layout="col", out_dtype=FP32),
            {"a": wave(K, M, dtype=FP16).T, "b": wave(K, N, dtype=FP16)},
        ),
        "copied": (Spec(), dense((M, 99), (77, 99))),
        "invariant": (Spec(batch_invariant=True), dense()),
        "batched": (Spec(), dense((GROUPS, M, K), (GROUPS, N, K))),
        "shared-b": (Spec(), dense((GROUPS, M, K))),
        "ragged-m": (Spec(varlen="m"), ragged_m()),
        "ragged-k": (Spec(varlen="k", out_dtype=FP32), ragged_k()),
        "masked": (Spec(varlen="masked"), masked | {"expected_rows": 16}),
        "gather": (Spec(varlen="m", gather=True), ragged_m() | {"a_index": rows}),
        "gather-k": (Spec(varlen="k", gather=True), ragged_k() | {"a_index": ints(range(K))}),
        "scatter": (Spec(varlen="m", scatter=True), ragged_m() | {"out_index": rows, "out": -c}),
        "symmetric": (Spec(symmetric=True), {"a": square, "b": square.T}),
        "tf32": (Spec(), dense(dtype=FP32)),
        "int8": (Spec(), {name: (x * 64).to(torch.int8) for name, x in dense().items()}),
        "tensor-scales": scaled(("tensor", E4M3), ("tensor", E5M2)),
        "channel-scales": scaled(("channel", torch.int8), ("channel", torch.int8)),
        "block-scales": scaled(*blocks),
        "block-scales-ragged": scaled(*blocks, ragged_m(), varlen="m"),
        "mxfp6": scaled(("mx", "e2m3"), ("mx", "e3m2")),
        "mx-blocked": blocked(),
        "nvfp4": scaled(("nvfp4", "e2m1"), ("nvfp4", "e2m1")),
        "mxfp4-weight": scaled(None, ("mx", "e2m1")),
        "gelu": fused(epilogues.gelu, bias=bias),
        "swiglu": fused(epilogues.swiglu, halves=True, keep_preactivation=True),
        "clamped": fused(epilogues.clamped_swiglu, limit=0.25),
        "backward": fused(epilogues.swiglu_backward, preactivation=wave(M, 2 * N)),
        "rotary": fused(epilogues.rotary, cos=table, sin=-table, head_dim=32, halves=True),
        "cross-entropy": fused(epilogues.cross_entropy, target=rows.long()),
        "reductions": fused(with_norms, residual=c, unused=wave(M)),
        "constexprs": fused(applied, function=mish, power=2),
        "quantize-rows": fused(requantized, kind="1x128", element=E4M3, axis=1),
        "quantize-columns": fused(requantized, kind="mx", element="e2m1", axis=0),
    }


def large(m, n, k):
    """Only meta tensors, at sizes where the planner splits K by itself."""
    a, b = (torch.empty(rows, k, dtype=BF16, device="meta") for rows in (m, n))
    return Spec(), {"a": a, "b": b.T}


def plans():
    """A spec, tensors, a target and pins, by name."""
    known = products() | since_0_2()
    known |= {"long-k": large(256, 256, 65536), "last-wave": large(2304, 2048, 8192)}
    every_pin = {"tile": (128, 64), "cluster": (2, 1), "stages": 3, "schedule": "cooperative"}
    every_pin |= {"scheduler": "dynamic", "split_k": 1, "swizzle": 3, "max_sms": 20}
    others = [
        ("dense", "h200", every_pin),
        ("dense", "h100", {"schedule": "pingpong", "scheduler": "one_tile"}),
        ("dense", "h100", {"schedule": "swapped"}),
        ("mxfp4-weight", "h100", {"schedule": "swapped", "split_k": 2}),
        ("linear", "h100", {"split_k": "stream"}),
        ("ragged-k", "h100", {"split_k": "auto"}),
        ("dense", "b200", {"tile": (256, 128), "scheduler": "clc"}),
        ("gather", "b200", {}),
        ("mx-blocked", "b200", {}),
        ("nvfp4", "b300", {}),
        ("long-k", "b200", {}),
        ("swiglu", "rtx5090", {}),
        ("nvfp4", "rtxpro6000", {}),
        ("block-scales", "spark", {"split_k": 2}),
    ]
    return {
        "/".join([name, target, *pins]): (*known[name], target, pins)
        for name, target, pins in [*((name, "h100", {}) for name in known), *others]
    }


def decisions(plan):
    return {name: getattr(plan, name) for name in DECISIONS}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def filled(module):
    for parameter in module.parameters():
        parameter.data = wave(*parameter.shape, dtype=parameter.dtype, scale=0.25)
    return module


def modules():
    """What makes a module, and its inputs, by name."""
    x = wave(5, 16, dtype=FP32)
    routed = x, ints([[0, 1], [1, -1], [1, 0], [0, 1], [1, 0]]), wave(5, 2, dtype=FP32)
    mlp, experts = partial(qt.GatedMLP, 16, 8), partial(qt.Experts, 2, 16, 8)
    return {
        "linear": (partial(qt.Linear, 16, 8), (x,)),
        "linear-fp8": (partial(qt.Linear, 16, 8, False, fp8=True, dtype=BF16), (x.to(BF16),)),
        "mlp": (mlp, (x,)),
        "mlp-gelu": (partial(mlp, partial(ql.gelu, approximate="tanh"), bias=True), (x,)),
        "mlp-function": (partial(mlp, mish), (x,)),
        "mlp-epilogue": (partial(mlp, squared_gate), (x,)),
        "mlp-fp8": (partial(mlp, fp8=True, dtype=BF16), (x.to(BF16),)),
        "experts": (experts, routed),
        "experts-epilogue": (partial(experts, epilogues.clamped_swiglu), routed),
        "experts-fp8": (partial(experts, ql.relu, fp8=True, dtype=BF16), (x.to(BF16), *routed[1:])),
    }


def programs():
    """A module to export, and its inputs, by name."""
    a, b, c = wave(8, 32), wave(32, 32, scale=0.25), wave(8, 32, scale=2)
    swiglu = Spec(epilogue=epilogues.swiglu)

    def products(a, b, c):
        return (
            qgemm.matmul(Spec(out_dtype=FP32), a=a, b=b, c=c, alpha=0.5, beta=2),
            *qgemm.matmul(Spec(epilogue=with_norms), a=a, b=b, residual=c),
            qgemm.matmul(Spec(epilogue=applied), a=a, b=b, function=mish, power=2),
            *qgemm.matmul(Spec(epilogue=requantized), a=a, b=b, kind="1x128", element=E4M3, axis=1),
        )

    def into(a, b, c):
        out = c.clone()
        return qgemm.matmul(Spec(), a=a, b=b, c=out, out=out)

    def planned(a, b):
        return qgemm.matmul(swiglu, a=a, b=b, halves=True, plan=plan)

    def quantized(kind, element, a, b):
        spec, tensors = scaled(None, (kind, element), {"a": a, "b": b})
        restored = qgemm.dequantize(tensors["b"], tensors["b_scale"], kind, element, 0)
        return qgemm.matmul(spec, tensors), restored

    def combined(y, ids, weights):
        return qgemm.combine(y, qgemm.route(ids, 2), weights)

    def since_0_2(a, b, codes, scale, levels):
        decoding = Spec(b_dtype="u2", b_prologue=two_bit, epilogue=noisy)
        return (
            qgemm.matmul(decoding, a=a, b=codes, scale=scale, levels=levels),
            qgemm.matmul(Spec(epilogue=epilogues.layer_norm), a=a, b=b, a2=a[:, :8], b2=b[:8]),
            *qgemm.matmul(Spec(epilogue=ranks, constant_b=True), a=a, b=b),
        )

    coded = wave(32, 8, scale=128).abs().to(torch.uint8).T, wave(1, 32), wave(4, dtype=FP32)
    packed = qt.PackedLinear(qgemm.PackedWeight.quantize(b, "int4", 32))
    plan = qgemm.plan(swiglu, {"a": a, "b": b, "halves": True}, "h100", tile=(128, 64))
    layers = modules()
    return {
        "products": (Calls(products), (a, b, c)),
        "since-0.2": (Calls(since_0_2), (a, b, *coded)),
        "packed": (packed, (a,)),
        "out": (Calls(into), (a, b, c)),
        "plan": (Calls(planned), (a, b)),
        "quantize": (Calls(partial(quantized, "channel", E4M3)), (a, b)),
        "mx": (Calls(partial(quantized, "mx", "e2m1")), (a, b)),
        "combine": (Calls(combined), (wave(10, 8), *layers["experts"][1][1:])),
        "loss": (Calls(qt.linear_cross_entropy), (a.float(), b.float(), torch.arange(8) * 3)),
    } | {
        name: (filled(layers[name][0]()), layers[name][1])
        for name in ("linear-fp8", "mlp-function", "experts")
    }


def pickled():
    """Values that users pickle, by name."""
    spec, tensors = products()["reductions"]
    plan = qgemm.plan(spec, tensors, "h100", split_k=2)
    narrow = qgemm.plan(*products()["quantize-columns"], "b200")
    narrow.explain()  # which fills the caches that a pickle then holds
    return {
        "spec": Spec(varlen="m", gather=True, out_dtype=FP16, epilogue=epilogues.swiglu),
        "own-epilogue": spec,
        "routing": qgemm.route(modules()["experts"][1][1], 2),
        "plan": plan,
        "used-plan": narrow,
        "plan-spec": plan.problem.spec,
    }
