"""The loss head's rounding, and its labels out of range."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE
from loss_heads import (
    HEADS,
    assert_a_wrong_label_poisons,
    assert_rounds_no_worse_than_torch,
    loss_gradients,
)

import qgemm
import qgemm.torch as qt
from qgemm import SpecError
from qgemm.frontend import slicing

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's share")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.sampled(4)
def test_no_gradient_is_further_from_float64_than_torchs(name, reduction):
    assert_rounds_no_worse_than_torch(name, reduction)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("label", [1003, -1, 2**32 + 5])
def test_a_label_out_of_range_makes_the_gradients_nan(label, reduction, dtype):
    assert_a_wrong_label_poisons(label, reduction, dtype)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_so_it_does_when_compiled(reduction):
    torch.compiler.reset()
    wrap = partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_a_wrong_label_poisons(1003, reduction, torch.bfloat16, wrap)


def _head(dtype=torch.float64):
    """It has enough tokens for two chunks."""
    shapes = {"x": (2, 600, 16), "weight": (300, 16), "bias": (300,)}
    target = torch.randint(300, (2, 600))
    target[:, ::7] = -100
    return {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}, target


def _logits(x, weight, bias, softcap=None):
    logits = F.linear(x, weight, bias)
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def _assert_same_with_gradients(ours, plain, tensors):
    torch.testing.assert_close(ours(**tensors), plain(**tensors))
    torch.testing.assert_close(loss_gradients(ours, tensors), loss_gradients(plain, tensors))


_KEYWORDS = {"label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01}


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("names", [*([name] for name in _KEYWORDS), list(_KEYWORDS)], ids="+".join)
def test_smoothing_softcap_and_z_loss(names, reduction):
    (tensors, target), options = _head(), {name: _KEYWORDS[name] for name in names}

    def plain(**head):
        logits, smoothing = _logits(**head, softcap=options.get("softcap")), "label_smoothing"
        losses = F.cross_entropy(
            logits.mT, target, reduction="none", label_smoothing=options.get(smoothing, 0)
        )
        losses = losses + options.get("z_loss", 0) * logits.logsumexp(-1) ** 2 * (target != -100)
        return losses if reduction == "none" else losses.sum() / (target != -100).sum()

    ours = partial(qt.linear_cross_entropy, target=target, reduction=reduction, **options)
    _assert_same_with_gradients(ours, plain, tensors)
    if len(names) > 1:
        torch.compiler.reset()
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)
        _assert_same_with_gradients(compiled, plain, tensors)


@pytest.mark.parametrize("size", [1, 30], ids=["mild", "overflowing"])
@pytest.mark.parametrize("options", [{}, {"softcap": 50.0, "z_loss": 0.01}], ids=len)
def test_odds_give_the_gradients_that_logits_do(size, options):
    """A bias that takes a gradient rules odds out. Large logits have them filled again."""
    x, weight = torch.randn(2500, 16) * size, torch.randn(300, 16)
    bias, target = torch.randn(300), torch.randint(1, 300, (2500,))
    bias[0], target[::7] = -torch.inf, -100 if size > 1 else 1
    loss = partial(qt.linear_cross_entropy, target=target, **options)
    by_odds = loss_gradients(partial(loss, bias=bias), {"x": x, "weight": weight})
    by_logits = loss_gradients(loss, {"x": x, "weight": weight, "bias": bias})
    for name, gradient in by_odds.items():
        torch.testing.assert_close(gradient, by_logits[name], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("target is torch.float32", {"target": torch.zeros(2, 600)}),
        ("target is torch.float32", {"target": torch.zeros(2, 600, 300)}),
        ("label_smoothing is 1.5", {"label_smoothing": 1.5}),
        ("softcap is 0", {"softcap": 0}),
        ("z_loss is nan", {"z_loss": torch.nan}),
    ],
)
def test_refusals(message, change):
    tensors, target = _head()
    with pytest.raises(SpecError, match=message):
        qt.linear_cross_entropy(**tensors | {"target": target} | change)


def _plain_logprobs(x, weight, bias, target, temperature=1.0, softcap=None):
    log_p = (_logits(x, weight, bias, softcap) / temperature).log_softmax(-1)
    entropy = -(log_p.exp() * log_p.clamp(min=-1e9)).sum(-1)
    return -F.nll_loss(log_p.mT, target, reduction="none"), entropy


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "softcap": 5.0}], ids=len)
def test_logprobs_and_entropy_in_slices(options, monkeypatch):
    monkeypatch.setattr(slicing, "_LEAST_BYTES", 0)
    (tensors, target), upstream = _head(), torch.randn(2, 2, 600)
    tensors["bias"][5], target[target == 5] = -torch.inf, 6

    def weighted(function):
        return lambda **head: torch.stack(function(**head, target=target, **options)) * upstream

    ours, plain = weighted(qt.linear_logprobs), weighted(_plain_logprobs)
    _assert_same_with_gradients(ours, plain, tensors)
    if options:
        torch.compiler.reset()
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
        _assert_same_with_gradients(compiled, plain, tensors)


def test_logprobs_are_fp32_and_a_wrong_target_poisons_only_its_own():
    tensors, target = _head(torch.bfloat16)
    target[1, 3] = 300
    logprobs, entropy = qt.linear_logprobs(**tensors, target=target)
    assert logprobs.dtype == entropy.dtype == torch.float32 and entropy.isfinite().all()
    assert logprobs.isnan().nonzero().tolist() == [[1, 3]]
    with pytest.raises(SpecError, match="temperature is 0"):
        qt.linear_logprobs(**tensors, target=target, temperature=0)


def test_samples_follow_the_softmax():
    logits = torch.tensor([0.0, 1.0, -torch.inf, 2.0, -1.0, 0.5, 0.5, -3.0])
    x, weight = torch.ones(2, 20000, 8), torch.diag(logits.clamp(min=-9))
    bias = logits - weight.diag()
    tokens = qt.linear_sample(x, weight, 0.8, seed=2**50, bias=bias)
    expected = (logits / 0.8).softmax(0) * tokens.numel()
    errors = torch.bincount(tokens.flatten(), minlength=8) - expected
    assert tokens.shape == (2, 20000) and (errors.abs() <= 4 * expected.sqrt()).all()
    assert not torch.equal(tokens, qt.linear_sample(x, weight, 0.8, bias=bias))


def test_each_row_may_have_its_temperature_and_zero_is_greedy():
    x, weight = torch.randn(64, 128).bfloat16(), torch.randn(300, 128).bfloat16() / 16
    greedy, drawn = qt.linear_sample(x, weight), qt.linear_sample(x, weight, 1.0, seed=4)
    assert torch.equal(greedy, F.linear(x.float(), weight.float()).argmax(1))
    hot = torch.arange(64) % 2 == 0
    mixed = qt.linear_sample(x, weight, hot.float(), torch.tensor(4))
    assert torch.equal(mixed, torch.where(hot, drawn, greedy))
    packed = qgemm.PackedWeight.quantize(weight, "int4")
    best = F.linear(x.float(), packed.dequantize().bfloat16().float()).argmax(1)
    assert torch.equal(qt.linear_sample(x, packed), best)


def test_a_compiled_sampler_takes_new_seeds_and_temperatures():
    torch.compiler.reset()
    compiled = torch.compile(qt.linear_sample, fullgraph=True, backend="aot_eager")
    x, weight = torch.randn(16, 8), torch.nn.Parameter(torch.randn(50, 8))
    for seed in range(10):
        arguments = x, weight, 1 + seed / 4, seed
        assert torch.equal(compiled(*arguments), qt.linear_sample(*arguments))
