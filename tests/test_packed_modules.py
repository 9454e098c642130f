"""`PackedLinear`, `PackedExperts`, their stored form, and FP8 weights that are quantised once."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from packed_weights import weight
from safetensors.torch import load, save
from torch import nn

import qgemm
import qgemm.torch as qt
from qgemm import PackedWeight, SpecError
from qgemm.torch import quantizing

KINDS = ("int4", "uint4", "int8", "uint8", "nf4", "mxfp4", "nvfp4", "shared", "unequal")
GOLDEN = Path(__file__).parent / "golden" / "packed_v1.pt"


def rows(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def linear(kind, n=8, k=64):
    return qt.PackedLinear(weight(kind, n, k), nn.Parameter(rows(n)))


def distance(x, y):
    return (x.float() - y).norm() / y.norm()


def test_linear_and_its_gradients():
    layer, x = linear("uint4"), rows(2, 3, 64).requires_grad_()
    ours, exact = layer(x), F.linear(x.float(), layer.weight.dequantize(), layer.bias.float())
    assert distance(ours, exact) < 5e-3
    gradients = (torch.autograd.grad(y.square().sum(), (x, layer.bias)) for y in (ours, exact))
    assert max(map(distance, *gradients)) < 1e-2
    with torch.autocast("cpu"):
        assert torch.equal(layer(x.float()), ours)


def test_experts_match_gpt_oss():
    from transformers import GptOssConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    config = GptOssConfig(hidden_size=64, intermediate_size=32, num_local_experts=4)
    config._experts_implementation = "eager"
    theirs = GptOssExperts(config)
    up, down = PackedWeight.quantize(torch.randn(4, 64, 64), "mxfp4"), weight("mxfp4", 4, 64, 32)
    biases = {"gate_up_bias": torch.randn(4, 64), "down_bias": torch.randn(4, 64)}
    values = up.dequantize().mT, biases["gate_up_bias"], down.dequantize().mT, biases["down_bias"]
    theirs.load_state_dict(dict(zip(theirs.state_dict(), values, strict=True)))
    ours = qt.PackedExperts(up, down, qgemm.epilogues.clamped_swiglu, interleaved=True, **biases)

    x, (weights, ids) = rows(7, 64).requires_grad_(), torch.rand(7, 4).topk(2)
    y, exact = ours(x, ids, weights.requires_grad_()), theirs(x.float(), ids, weights)
    assert distance(y, exact) < 1e-2
    gradients = (torch.autograd.grad(z.square().sum(), (x, weights)) for z in (y, exact))
    assert max(map(distance, *gradients)) < 6e-2  # rounding moves some values across the clamp
    with torch.no_grad():
        assert torch.equal(copy.deepcopy(ours)(x[None], ids[None], weights[None])[0], y)


@pytest.mark.parametrize("kind", ["int4", "each"])
def test_experts_match_the_unpacked_module(kind):
    packed = qt.PackedExperts(weight(kind, 3, 128, 64), weight(kind, 3, 64, 64))
    plain = qt.Experts(3, 64, 64)
    values = {"gate_up_proj": packed.gate_up.dequantize(), "down_proj": packed.down.dequantize()}
    plain.load_state_dict(values)
    x, ids, weights = rows(9, 64), torch.randint(-1, 4, (9, 2)), torch.rand(9, 2)
    assert distance(packed(x, ids, weights), plain(x.float(), ids, weights)) < 1e-2
    with torch.no_grad():
        decoded = plain(x.float(), ids, weights)
    assert torch.equal(decoded, plain(x.float(), ids, weights))
    for module in (packed, plain.bfloat16().requires_grad_(False)):
        assert module(x[:0], ids[:0], weights[:0]).shape == (0, 64)
        with pytest.raises((SpecError, RuntimeError), match="meta"):
            module(x, ids, weights.to("meta"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_loads_in_place_or_replaces_another_format(kind):
    source, x = linear(kind), rows(3, 64)
    stored = load(save(source.state_dict()))
    same, other, on_meta = linear(kind), linear("int8"), linear(kind).to("meta")
    address = same.weight.parts["codes"].data_ptr()
    for module in (same, other, on_meta):
        module.load_state_dict(stored, assign=module is on_meta)
        assert torch.equal(module(x), source(x))
        torch.testing.assert_close(dict(module.state_dict()), stored, rtol=0, atol=0)
    assert same.weight.parts["codes"].data_ptr() == address


def test_stored_codes_are_in_plain_order():
    values = (torch.arange(64.0) % 15 - 7)[None]
    codes = qt.PackedLinear(PackedWeight.quantize(values, "int4")).state_dict()["weight.codes"]
    assert torch.equal(codes, (values[:, ::2] + 8 + 16 * (values[:, 1::2] + 8)).byte())


def test_a_damaged_state_dict_is_refused_and_changes_nothing():
    layer, stored = linear("uint4"), linear("uint4").state_dict()
    before = layer.weight.dequantize()
    later = bytes(stored["weight.header"].tolist()).replace(b'"version": 1', b'"version": 2')
    for changes, message in [
        ({"weight.header": torch.tensor(list(later)).byte()}, "format version 2"),
        ({"weight.header": torch.zeros(3).byte()}, "header is damaged"),
        ({"weight.zeros": None}, "zeros is missing"),
        ({"weight.scales": stored["weight.scales"][:4]}, r"scales has shape \(4, 1\)"),
        (linear("uint4", k=128).state_dict(), r"the module needs \(8, 64\)"),
        (dict.fromkeys(stored), r"Missing key.*weight\.codes"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict({k: x for k, x in (stored | changes).items() if x is not None})
        assert torch.equal(layer.weight.dequantize(), before)


def test_version_1_still_opens():
    stored = torch.load(GOLDEN, weights_only=True)
    assert set(KINDS) <= stored.keys()
    for entry in stored.values():
        values = entry["values"]
        if values.dim() == 2:
            module = qt.PackedLinear(weight("int8", *values.shape))
        else:
            module = qt.PackedExperts(weight("int8", *values.shape), weight("int8", 2, 64, 8))
        module.load_state_dict(entry["state_dict"])
        loaded = module.weight if values.dim() == 2 else module.gate_up
        assert torch.equal(loaded.dequantize(), values)
        assert torch.equal(entry["pickle"].dequantize(), values)


def test_casts_reach_the_bias_alone_and_a_module_saves_whole():
    layer = linear("nf4")
    values = layer.weight.dequantize()
    torch.save(layer.half().to("cpu", torch.float64), file := io.BytesIO())
    for module in (layer, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(module.weight.dequantize(), values)
        assert module.bias.dtype == torch.float64
    assert layer.to("meta", torch.float16).weight.device.type == "meta"


def test_modules_compile_and_export():
    experts = qt.PackedExperts(weight("shared", 3, 64, 64), weight("mxfp4", 3, 64, 32))
    choices = torch.randint(3, (5, 2)), torch.rand(5, 2)
    for module, more in ((linear("uint4"), ()), (experts, choices)):
        x = rows(5, 64).requires_grad_()
        compiled = torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True)
        results = [f(x, *more) for f in (module, compiled)]
        assert torch.equal(*results)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))
        exported = torch.export.export(module, (x.detach(), *more)).module()
        assert torch.equal(exported(x.detach(), *more), results[0])


def test_bad_arguments():
    up, down = weight("int4", 2, 64, 32), weight("int4", 2, 32, 32)
    for make, message in [
        (lambda: qt.PackedLinear(torch.ones(4, 4)), "weight is a Tensor"),
        (lambda: qt.PackedLinear(up), r"needs \(n, k\)"),
        (lambda: qt.PackedLinear(weight("int4", 4, 32), torch.ones(5)), r"needs \(4,\)"),
        (lambda: qt.PackedExperts(down, up), "gate_up has shape"),
        (lambda: qt.PackedExperts(up, down, down_bias=torch.ones(32)), "down_bias has shape"),
        (lambda: linear("int4")(rows(3, 32)), r"x has shape \(3, 32\)"),
        (lambda: qt.quantize_once(qt.Linear(4, 4)), "no module of qgemm's with fp8=True"),
    ]:
        with pytest.raises(SpecError, match=message):
            make()


FP8 = {
    "Linear": lambda: (qt.Linear(128, 64, fp8=True), ()),
    "GatedMLP": lambda: (qt.GatedMLP(128, 64, bias=True, fp8=True), ()),
    "Experts": lambda: (
        qt.Experts(3, 128, 64, fp8=True),
        (torch.randint(3, (5, 2)), torch.rand(5, 2)),
    ),
}


@pytest.mark.parametrize("name", FP8)
def test_fp8_weights_that_are_quantised_once(name, monkeypatch):
    (module, more), x = FP8[name](), rows(5, 128)
    live = copy.deepcopy(module.bfloat16())
    assert qt.quantize_once(module).state_dict().keys() == live.state_dict().keys()
    kinds, launch = [], quantizing.launch_quantize

    def spy(x, how, *rest, **named):
        kinds.append(how.kind.name)
        return launch(x, how, *rest, **named)

    monkeypatch.setattr(quantizing, "launch_quantize", spy)

    def agree():
        with torch.no_grad():
            return torch.equal(live(x, *more), (kinds.clear(), module(x, *more))[1])

    assert agree() and set(kinds) == {"1x128"}
    for parameter in live.parameters():
        parameter.data.mul_(-2)
    module.load_state_dict(live.state_dict())
    assert agree() and set(kinds) == {"1x128"}

    for parameter in (*live.parameters(), *module.parameters()):
        parameter.data.mul_(3)
    assert not agree()
    assert torch.equal(module(x, *more), live(x, *more))  # with gradients, it reads the weights
    module.train()
    assert agree() and "128x128" in kinds


def test_a_parametrisation_is_not_hidden_by_an_fp8_copy():
    layer, x = qt.quantize_once(qt.Linear(128, 8, False, fp8=True).bfloat16()), rows(2, 128)
    with torch.no_grad():
        before = layer(x)
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.ReLU())
        assert not torch.equal(layer(x), before)
