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

import qgemm.torch as qt
from qgemm import SpecError

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's share")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", HEADS)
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
