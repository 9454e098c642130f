"""The functions on a model's last layer, and backward passes in slices, beside the CPU's."""

from functools import partial

import pytest
import torch
from harness import DEVICE, as_tuple, check, operands, rand
from training import assert_near, gradients, leaves

import qgemm
import qgemm.torch as qt
from qgemm import Spec, epilogues
from qgemm.frontend import slicing
from qgemm.testing.epilogues import with_entropy

pytestmark = [pytest.mark.gpu, pytest.mark.other_pins]


def test_entropy_far_from_zero_and_with_masked_classes():
    bias = rand(1003, dtype=torch.float32, scale=3) - 200
    bias[:300] = -torch.inf  # all of a tile, and part of the next
    check(Spec(epilogue=with_entropy), operands(70, 1003, 64) | {"bias": bias}, slack=4)


def _through_matmul(x, weight, target, bias):
    spec = Spec(epilogue=epilogues.cross_entropy)
    return qgemm.matmul(spec, a=x, b=weight.mT, target=target, bias=bias)


HEADS = {
    "logprobs": partial(qt.linear_logprobs, temperature=0.7, softcap=4.0),
    "loss": partial(qt.linear_cross_entropy, label_smoothing=0.1, softcap=4.0, z_loss=0.01),
    "matmul": _through_matmul,
}


@pytest.mark.runtime
@pytest.mark.parametrize(("name", "tokens"), [*((name, 200) for name in HEADS), ("matmul", 1100)])
def test_values_and_gradients(name, tokens, monkeypatch):
    monkeypatch.setattr(slicing, "_LEAST_BYTES", 0)
    tensors = {"x": rand(tokens, 64), "weight": rand(1003, 64, scale=0.2), "bias": rand(1003)}
    tensors["target"] = torch.randint(1003, (tokens,), device=DEVICE)

    def results(given):
        values = dict(enumerate(as_tuple(HEADS[name](**given))))
        found = values | gradients(lambda leaves: HEADS[name](**leaves), leaves(given))
        return {key: x.cpu() for key, x in found.items()}

    exact = leaves({key: x.cpu() for key, x in tensors.items()}, (), torch.float64)
    assert_near(results(tensors), results(exact), 5e-3)


@pytest.mark.runtime
@pytest.mark.parametrize("size", [0.2, 8], ids=["mild", "overflowing"])
def test_the_loss_by_odds(size):
    tensors = {"x": rand(2500, 64), "weight": rand(1003, 64, scale=size)}
    target = torch.randint(1003, (2500,))

    def results(given):
        loss = partial(qt.linear_cross_entropy, target=target.to(given["x"].device))
        found = gradients(lambda leaves: loss(**leaves), leaves(given)) | {"loss": loss(**given)}
        return {key: x.cpu() for key, x in found.items()}

    exact = leaves({key: x.cpu() for key, x in tensors.items()}, (), torch.float64)
    assert_near(results(tensors), results(exact), 5e-3)


@pytest.mark.runtime
def test_a_graph_draws_the_cpus_tokens_as_its_seed_advances():
    x, weight = rand(16, 64), rand(5001, 64, scale=0.2)
    assert torch.equal(qt.linear_sample(x, weight).cpu(), qt.linear_sample(x.cpu(), weight.cpu()))
    seed, graph = torch.tensor(2**40, device=DEVICE), torch.cuda.CUDAGraph()
    qt.linear_sample(x, weight, 1.0, seed)
    with torch.cuda.graph(graph):
        tokens = qt.linear_sample(x, weight, 1.0, seed.add_(1))
    for step in (1, 2):
        graph.replay()
        assert torch.equal(tokens.cpu(), qt.linear_sample(x.cpu(), weight.cpu(), 1.0, 2**40 + step))
