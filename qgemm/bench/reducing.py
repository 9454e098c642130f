"""The benchmark's reductions: norms that an epilogue holds, a nearest centroid, and a top k."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import qgemm
import qgemm.language as ql
from qgemm import Spec, epilogues
from qgemm.bench.cases import BARE, WORKLOADS, BenchCase, Tensors, compiled, operands, randn


def _norm_and_rotate(z: Tensor, gain: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Of the first `len(gain)` columns."""
    width, head_dim = len(gain), 2 * cos.shape[1]
    heads = F.rms_norm(z[:, :width].float().unflatten(1, (-1, head_dim)), [head_dim], eps=1e-6)
    x, y = (heads * gain.view(-1, head_dim)).chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    rotated = torch.cat([x * cos - y * sin, y * cos + x * sin], -1)
    return torch.cat([rotated.flatten(1).to(z.dtype), z[:, width:]], 1)


def _qk_norm(m: int, n: int, k: int, head_dim: int, columns: int) -> BenchCase:
    def make() -> Tensors:
        angles = 8 * randn(m, head_dim // 2).float()
        tables = {"cos": angles.cos(), "sin": angles.sin(), "norm_weight": 1 + randn(n)}
        return operands([], m, n, k, **tables, head_dim=head_dim, columns=columns, halves=True)

    def by_torch(t: Tensors) -> Tensor:
        gain = t["norm_weight"][:columns]
        return compiled(_norm_and_rotate)(t["a"] @ t["b"], gain, t["cos"], t["sin"])

    spec = Spec(epilogue=epilogues.rms_norm_rotary)
    return BenchCase("qk_norm", 2 * m * n * k, make, spec, {"torch": by_torch})


def _add_and_norm(z: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(z + residual, weight.shape, weight, bias)


def _layer_norm(m: int, n: int, k: int) -> BenchCase:
    def make() -> Tensors:
        norm = {"norm_weight": 1 + randn(n), "norm_bias": randn(n)}
        return operands([], m, n, k, residual=randn(m, n), **norm)

    def by_torch(t: Tensors) -> Tensor:
        z = t["a"] @ t["b"]
        return compiled(_add_and_norm)(z, t["residual"], t["norm_weight"], t["norm_bias"])

    spec = Spec(epilogue=epilogues.layer_norm)
    return BenchCase("layer_norm", 2 * m * n * k, make, spec, {"torch": by_torch})


@qgemm.epilogue
def _nearest_centroid(acc: ql.Value, squares: ql.PerColumn) -> Any:
    return ql.argmin(squares - 2 * acc, axis=1)


def _least_distance(z: Tensor, squares: Tensor) -> Tensor:
    return (squares - 2 * z).argmin(1)


def _nearest(m: int, n: int, k: int) -> BenchCase:
    def make() -> Tensors:
        """Each point lies near one centroid, so that torch's rounding changes no choice."""
        centroids = randn(n, k)
        points = centroids[torch.randint(n, (m,))] + randn(m, k) / 8
        return {"a": points, "b": centroids.mT, "squares": centroids.float().square().sum(1)}

    peers = {"torch": lambda t: compiled(_least_distance)(t["a"] @ t["b"], t["squares"])}
    return BenchCase("nearest", 2 * m * n * k, make, Spec(epilogue=_nearest_centroid), peers)


@qgemm.epilogue
def _largest(acc: ql.Value, k: ql.constexpr) -> Any:
    return ql.topk(acc, k)


def _topk(m: int, n: int, k: int, top: int) -> BenchCase:
    """Only the values are compared, since torch chooses among rounded ones."""
    spec, peers = Spec(epilogue=_largest), {"torch": lambda t: (t["a"] @ t["b"]).topk(top).values}

    def make() -> Tensors:
        return operands([], m, n, k) | {"k": top}

    def ours(t: Tensors) -> Tensor:
        return qgemm.matmul(spec, t)[0]

    return BenchCase("topk", 2 * m * n * k, make, spec, peers, ours)


def reduce_cases() -> Iterator[BenchCase]:
    makers: dict[str, Any] = {
        "qk_norm": _qk_norm,
        "layer_norm": _layer_norm,
        "nearest": _nearest,
        "topk": _topk,
    }
    for name, sizes in WORKLOADS["reduce"].items():
        case = makers[name](**sizes)
        yield case._replace(name=f"reduce.{name}", baselines=BARE)
