"""`quantize`, `dequantize` and quantised operands, under autograd and torch.compile."""

from functools import partial

import pytest
import torch
from harness import DEVICE, offsets, rand
from training import assert_near, gradients, leaves

import qgemm
import qgemm.language as ql
from qgemm import Spec, SpecError
from qgemm.frontend.formats.elements import PACKED

FORMATS = [
    ("tensor", torch.float8_e5m2), ("channel", torch.int8), ("128x128", "e4m3"), ("mx", "e2m3"),
    ("nvfp4", torch.float4_e2m1fn_x2),
]  # fmt: skip
on_the_cpu = pytest.mark.skipif(DEVICE == "cuda", reason="only the reference has these gradients")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


both_ways = pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])


def round_trip(x, scale, dtype, **ragged):
    values, scales, *whole = qgemm.quantize(x, scale, dtype, 0, **ragged)
    ragged.pop("index", None)
    whole = whole[0] if whole else None
    return qgemm.dequantize(values, scales, scale, dtype, 0, global_scale=whole, **ragged)


def narrow_product(a, weight, scale, dtype, **more):
    spec = Spec(b_scale=scale, b_dtype=dtype if dtype == "e2m3" else None)
    parts = qgemm.quantize(weight, scale, dtype, axis=0)
    named = dict(zip(("b", "b_scale", "b_global_scale"), parts, strict=False))
    return qgemm.matmul(spec, named, a=a, **more)


@both_ways
@pytest.mark.parametrize(("scale", "dtype"), FORMATS, ids=str)
def test_a_quantised_parameter_works_forwards_and_raises_backwards(scale, dtype, wrap):
    a, weight = rand(16, 128), rand(128, 32).requires_grad_()
    for function in (round_trip, partial(narrow_product, a)):
        result = wrap(function)(weight, scale, dtype)
        assert torch.equal(result, function(weight.detach(), scale, dtype))
        with pytest.raises(SpecError, match=r"no gradient|requires a gradient"):
            (result.sum() + weight.sum()).backward()


@both_ways
@pytest.mark.parametrize(("scale", "dtype"), FORMATS[2:4], ids=str)
def test_a_quantised_parameter_multiplies_into_out(scale, dtype, wrap):
    a, weight, out = rand(16, 128), rand(128, 32).requires_grad_(), rand(16, 32)
    wrap(narrow_product)(a, weight, scale, dtype, out=out)
    assert torch.equal(out, narrow_product(a, weight.detach(), scale, dtype))
    assert not out.requires_grad
    tracked = round_trip(weight, scale, dtype).bfloat16() + weight
    with pytest.raises(SpecError, match="b requires a gradient, but a product with out"):
        qgemm.matmul(Spec(), a=a, b=tracked, out=out)


@pytest.mark.parametrize(("scale", "dtype"), FORMATS[2:4], ids=str)
def test_a_pass_that_does_not_ask_for_the_parameter_runs(scale, dtype):
    a, weight = rand(16, 128).requires_grad_(), rand(128, 32).requires_grad_()
    found, expected = (
        torch.autograd.grad(narrow_product(a, w, scale, dtype).sum(), a)[0]
        for w in (weight, weight.detach())
    )
    assert_near({"a": found}, {"a": expected}, 1e-2)


def test_tracked_results_can_change_in_place_and_refuse_tangents():
    x = rand(4, 128, dtype=torch.float32)
    scales = qgemm.quantize(x.clone().requires_grad_(), "1x128", "e4m3")[1].mul_(2)
    assert torch.equal(scales, 2 * qgemm.quantize(x, "1x128", "e4m3")[1])
    with torch.autograd.forward_ad.dual_level(), pytest.raises(SpecError, match="no gradient"):
        qgemm.quantize(torch.autograd.forward_ad.make_dual(x, x), "1x128", "e4m3")


@pytest.mark.parametrize("scale", ["tensor", "1x128", "mx"])
def test_a_ragged_round_trip_compiles_for_any_size(scale):
    fast = compiled(round_trip, dynamic=True)
    for tokens in (150, 290):
        x, index = rand(tokens, 24), torch.randint(-1, tokens, (tokens + 9,), device=DEVICE)
        ragged = {"cu_seqlens": offsets([40, 0, tokens - 31]), "index": index}
        assert torch.equal(fast(x, scale, "e4m3", **ragged), round_trip(x, scale, "e4m3", **ragged))


@pytest.mark.parametrize(("scale", "dtype"), FORMATS, ids=str)
def test_inductor_runs_both_as_operators(scale, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, fast = rand(136, 40), torch.compile(round_trip, fullgraph=True)
    assert torch.equal(fast(x, scale, dtype), round_trip(x, scale, dtype))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(x, scale, dtype)
    assert {"qgemm::quantize", "qgemm::dequantize"} <= {event.name for event in profile.events()}


@on_the_cpu
def test_dequantize_has_the_gradient_of_fp32_scales_unless_they_are_ragged():
    x, groups = rand(4, 128), offsets([100, 28])
    values, scales = qgemm.quantize(x, "1x128", "e4m3")
    qgemm.dequantize(values, scales.requires_grad_(), "1x128").sum().backward()
    torch.testing.assert_close(scales.grad, values.float().sum(1, keepdim=True))
    values, scales = qgemm.quantize(x, "1x128", "e4m3", cu_seqlens=groups)
    result = qgemm.dequantize(values, scales.requires_grad_(), "1x128", cu_seqlens=groups)
    with pytest.raises(SpecError, match="dequantize has no gradient"):
        result.sum().backward()


@on_the_cpu
@both_ways
@pytest.mark.parametrize("scale", ["tensor", "channel", "1x128"])
def test_the_cpu_gives_the_references_gradients_of_scales(scale, wrap):
    spec, tensors = Spec(a_scale=scale, b_scale=scale), {"bias": rand(8)}
    tensors["a"], tensors["a_scale"] = qgemm.quantize(rand(4, 256), scale, "e4m3")
    tensors["b"], tensors["b_scale"] = qgemm.quantize(rand(256, 8), scale, "e4m3", axis=0)
    ours, plain = (
        gradients(function, leaves(tensors, ["a_scale", "b_scale", "bias"]))
        for function in (wrap(lambda t: qgemm.matmul(spec, t)), partial(qgemm.reference, spec))
    )
    assert all(gradient.any() for gradient in plain.values())
    assert_near(ours, plain, 1e-6)


@both_ways
@pytest.mark.parametrize("tracked", ["a", "b_scale"])
def test_an_epilogues_quantised_results_raise_only_backwards(tracked, wrap):
    @qgemm.epilogue
    def narrowed(acc):
        return ql.quantize(acc, "1x128", torch.float8_e4m3fn)

    spec, tensors = Spec(b_scale="channel", epilogue=narrowed), {"a": rand(16, 128)}
    tensors["b"], tensors["b_scale"] = qgemm.quantize(rand(128, 128), "channel", "e4m3", axis=0)
    scales = wrap(lambda t: qgemm.matmul(spec, t)[1])(leaves(tensors, [tracked]))
    with pytest.raises(SpecError, match=r"ql\.quantize in narrowed|b_scale requires"):
        scales.sum().backward()


@pytest.mark.parametrize("element", PACKED, ids=str)
def test_packed_elements_decode_exactly_and_without_a_table(element, monkeypatch):
    positive = torch.tensor(element.magnitudes)
    expected = torch.cat([positive, -positive])
    stored = element.pack(torch.arange(len(expected), dtype=torch.uint8))
    monkeypatch.delattr(torch, "tensor")  # a copy from the host can wait for the GPU
    decoded = element.decode(stored)
    assert torch.equal(decoded.view(torch.int32), expected.view(torch.int32))
