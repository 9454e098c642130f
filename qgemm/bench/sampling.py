"""The benchmark's random numbers: sampling a token, and dropout, beside the bare product."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import qgemm
import qgemm.language as ql
from qgemm import Spec
from qgemm.bench.cases import BARE, WORKLOADS, BenchCase, Tensors, compiled, operands, randn
from qgemm.torch.sampling import SAMPLE, linear_sample


def _sure_head(m: int, n: int, k: int, temperature: float) -> Tensors:
    """One token far outweighs the rest in each row, so that all samplers must agree on it."""
    tensors = operands([], m, n, k)
    tensors["b"][:, torch.randperm(n)[:m]] = tensors["a"].mT * (4096 / k)
    return tensors | ({"temperature": temperature, "seed": 1} if temperature else {})


def _draw(logits: Tensor, temperature: float) -> Tensor:
    """As servers do it, since `torch.multinomial` waits for the GPU."""
    if not temperature:
        return logits.argmax(-1)
    probabilities = (logits.float() / temperature).softmax(-1)
    return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1)


def sample_cases() -> Iterator[BenchCase]:
    def ours(t: Tensors) -> Tensor:
        return linear_sample(t["a"], t["b"].mT, t.get("temperature", 0.0), t.get("seed", 0))

    peers = {"torch": lambda t: _draw(t["a"] @ t["b"], t.get("temperature", 0.0))}
    for name, (m, n, k) in WORKLOADS["sample"].items():
        for label, temperature in (("greedy", 0.0), ("temperature_1", 1.0)):
            make = partial(_sure_head, m, n, k, temperature)
            case = BenchCase(f"sample.{name}.{label}", 2 * m * n * k, make, SAMPLE, peers, ours)
            yield case._replace(baselines=BARE, streams_weights=True)


@qgemm.epilogue
def _dropout_residual(acc: ql.Value, residual: ql.Tile, p: ql.Scalar, seed: ql.Scalar) -> ql.Value:
    return ql.dropout(acc, p, seed) + residual


def _drop_and_add(z: Tensor, residual: Tensor, p: float) -> Tensor:
    return F.dropout(z, p) + residual


def dropout_cases() -> Iterator[BenchCase]:
    """The masks differ, so `p` is small enough for the results to agree. It changes no work."""

    def make(m: int, n: int, k: int) -> Tensors:
        return operands([], m, n, k, residual=randn(m, n), p=1e-6, seed=1)

    peers = {"torch": lambda t: compiled(_drop_and_add)(t["a"] @ t["b"], t["residual"], t["p"])}
    spec = Spec(epilogue=_dropout_residual)
    for name, (m, n, k) in WORKLOADS["dropout"].items():
        inputs = partial(make, m, n, k)
        yield BenchCase(f"dropout.{name}", 2 * m * n * k, inputs, spec, peers, baselines=BARE)
