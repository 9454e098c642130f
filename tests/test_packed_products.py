"""Products whose `b` is a `PackedWeight`, beside the same on its values."""

from dataclasses import replace

import pytest
import torch
from harness import as_tuple, meta
from packed_weights import weight

import qgemm
import qgemm.language as ql
import qgemm.torch as qt
from qgemm import Spec, SpecError, epilogues

KINDS = ("int4", "uint4", "int8", "uint8", "nf4", "mxfp4", "nvfp4", "shared", "each", "unequal")
G, N, K = 3, 16, 256
OFFSETS, INDEX = torch.tensor([1, 4, 4, 8]), torch.tensor([2, 0, -1, 4, 4, 1, 9, 3, 0])
MODES = {
    "batched": ({}, (G, 5), {}),
    "broadcast": ({}, (5,), {}),
    "ragged": ({"varlen": "m"}, (9,), {"offs": OFFSETS[1:]}),
    "masked": ({"varlen": "masked"}, (G, 5), {"counts": torch.tensor([5, 0, 2])}),
    "gathered": ({"varlen": "m", "gather": True}, (5,), {"cu_seqlens": OFFSETS, "a_index": INDEX}),
}


def assert_near(actual, expected):
    for x, y in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert x.shape == y.shape and (x.float() - y).norm() < 8e-3 * y.norm()


def rows(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, K).to(dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", MODES)
def test_every_format_in_every_mode_with_the_gradient_of_a(kind, mode):
    (fields, shape, more), b = MODES[mode], weight(kind, G, N, K)
    spec, a = Spec(epilogue=epilogues.swiglu, **fields), rows(*shape).requires_grad_()
    tensors = {"bias": torch.randn(G, N), **more}
    ours = qgemm.matmul(spec, tensors, a=a, b=b)
    exact = qgemm.matmul(spec, tensors, a=a.float(), b=b.dequantize().mT)
    assert ours.dtype == a.dtype
    assert_near(ours, exact)
    assert torch.equal(ours, qgemm.reference(spec, tensors | {"a": a, "b": b}))
    seed = torch.randn_like(exact)
    assert_near(*(torch.autograd.grad(y, a, seed.to(y.dtype)) for y in (ours, exact)))


@pytest.mark.parametrize("kind", ["int4", "int8", "mxfp4", "nvfp4", "shared", "unequal"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_one_matrix_takes_any_rows(kind, shape):
    a, b = rows(*shape, dtype=torch.float16), weight(kind, N, K, size=-1 if "int" in kind else None)
    expected = (a.float() @ b.dequantize().mT).half()
    torch.testing.assert_close(qgemm.matmul(Spec(), a=a, b=b), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("kind", ["int4", "uint8", "nf4", "mxfp4", "nvfp4", "shared", "each"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8], ids=str)
@pytest.mark.parametrize("scale", ["channel", "1x128"])
def test_activations_of_eight_bits(kind, dtype, scale):
    (fields, shape, more), b = MODES["gathered"], weight(kind, G, N, K)
    a, a_scale = qgemm.quantize(rows(*shape), scale, dtype)
    spec, tensors = Spec(a_scale=scale, **fields), {"a": a, "a_scale": a_scale, "b": b, **more}
    if kind in ("shared", "each") and scale == "1x128":
        with pytest.raises(SpecError, match=r"a_scale='1x128' cannot .* activation order"):
            qgemm.matmul(spec, tensors)
        return
    wide = {"a": qgemm.dequantize(a, a_scale, scale), "b": b.dequantize().mT, **more}
    assert_near(qgemm.matmul(spec, tensors), qgemm.matmul(Spec(**fields), wide))


def test_an_epilogue_may_have_a_scale_and_a_zero_of_its_own():
    @qgemm.epilogue
    def affine(acc, scale: ql.PerRow, zero: ql.Scalar):
        return (acc - zero) * scale

    a, b, scale = rows(5), weight("uint4", N, K), torch.randn(5)
    y = qgemm.matmul(Spec(epilogue=affine), a=a, b=b, scale=scale, zero=2)
    assert_near(y, (a.float() @ b.dequantize().mT - 2) * scale[:, None])


@pytest.mark.parametrize("kind", ["uint4", "nvfp4", "shared"])
def test_a_plan_and_its_stored_spec_take_the_weight(kind):
    tensors = {"a": rows(5), "b": weight(kind, N, K)}
    plan = qgemm.plan(Spec(), {"a": meta(5, K), "b": tensors["b"].to("meta")})
    assert plan.problem.spec.constant_b and not plan.problem.copies
    stored, expected = qgemm.Plan.from_json(plan.to_json()), qgemm.matmul(Spec(), tensors)
    assert torch.equal(qgemm.matmul(stored.problem.spec, tensors, plan=stored), expected)
    with pytest.raises(qgemm.Error):
        qgemm.matmul(stored.problem.spec, tensors | {"b": weight("int4", N, K, size=64)})


def test_warm_finds_the_kernels_that_calls_plan(monkeypatch):
    monkeypatch.setattr(qgemm.api, "compile_now", (built := []).extend)
    b = weight("int4", 256, K).to("meta")
    qgemm.warm(Spec(), {"a": meta(5, K), "b": b}, [1, 300])
    assert set(built) == {qgemm.plan(Spec(), {"a": meta(m, K), "b": b}).config for m in (1, 300)}


@pytest.mark.parametrize("kinds", [("int4", "mxfp4"), ("each", "int4"), ("nf4", "shared")])
def test_a_chain_with_a_routing(kinds):
    up, down = weight(kinds[0], G, 128, K), weight(kinds[1], G, K, 64)
    first = Spec(varlen="m", gather=True, epilogue=epilogues.swiglu)
    x, routing = rows(6).requires_grad_(), qgemm.route(torch.randint(-1, G, (6, 2)), G)

    def layer(x, up, down):
        y = qt.chain(first, {"a": x, "b": up}, Spec(varlen="m"), {"b": down}, routing=routing)
        return y, *torch.autograd.grad(y.float().square().sum(), x)

    assert_near(layer(x, up, down), layer(x.float(), up.dequantize().mT, down.dequantize().mT))


def test_a_compiled_function_takes_any_weight():
    def layer(a, b):
        return qgemm.matmul(Spec(epilogue=epilogues.relu), a=a, b=b)

    graphs = []
    compiled = torch.compile(layer, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for kind, size in [("int4", 64), ("int4", 64), ("int4", 128), ("shared", 64), ("nvfp4", None)]:
        a, b = rows(5), weight(kind, N, K, size=size)
        assert torch.equal(compiled(a, b), layer(a, b))
    assert len(graphs) == 4


def test_what_does_not_combine_is_named():
    @qgemm.prologue
    def doubled(x):
        return 2 * x

    a, plain = rows(5), Spec()
    for spec, kind, more, message in [
        (Spec(b_dtype="e2m1"), "int4", {}, "b_dtype='e2m1' cannot be combined with a Packed"),
        (Spec(b_scale="channel"), "mxfp4", {}, "b_scale='channel' cannot be combined"),
        (Spec(b_prologue=doubled), "int4", {}, "b_prologue='doubled' cannot be combined"),
        (Spec(a_prologue=doubled), "shared", {}, "a_prologue cannot .* activation order"),
        (replace(plain, varlen="k"), "int4", {}, "varlen='k' cannot be combined"),
        (plain, "mxfp4", {"b_scale": a}, "b_scale was given"),
        (plain, "int4", {"a": a[:, :64]}, "the same K"),
        (plain, "shared", {"a": torch.cat([a, a], 1)}, "needs b's K"),
        (plain, "shared", {"a": a.to("meta")}, "b is on cpu"),
        (plain, "mxfp4", {"a": a.float()}, "a has dtype"),
    ]:
        with pytest.raises(SpecError, match=message):
            qgemm.matmul(spec, {"a": a, "b": weight(kind, N, K)} | more)
    with pytest.raises(SpecError, match="float32"):
        qgemm.plan(plain, {"a": a.float(), "b": weight("int4", N, K)})
    with pytest.raises(SpecError, match="a is a PackedWeight"):
        qgemm.matmul(plain, a=weight("int4", N, K), b=a.T)


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_the_planner_decodes_a_large_layer_in_registers_at_any_token_count(format):
    b = qgemm.PackedWeight.quantize(meta(8192, 28672), format)
    few, many = (qgemm.plan(Spec(), {"a": meta(m, 28672), "b": b}, "h200") for m in (1, 2048))
    assert few.tile[0] == 8 and few.config.uses_warp_mma
    assert many.config.decodes_across_stages and many.config.stores_transposed
