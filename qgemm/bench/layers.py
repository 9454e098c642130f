"""The cases of `qgemm bench layers`: whole layers, forward and backward, beside compiled torch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import qgemm.language as ql
import qgemm.torch as qt
from qgemm import Spec, matmul
from qgemm.bench.cases import WORKLOADS, gate_halves
from qgemm.compat import torch_grouped_mm

OURS, PEER, EAGER = "qgemm", "compiled torch", "eager torch"
TUNED, OURS_COMPILED = "compiled torch without scatters", "compiled qgemm"
Forwards = dict[str, Callable[[], Tensor]]


class Layer(NamedTuple):
    forwards: Forwards
    inputs: list[Tensor]  # those that take gradients
    target: str
    weights: tuple[Tensor, ...] = ()  # not counted among the saved activations
    tolerance: float = 0.02
    upstream: Tensor | None = None

    @property
    def peers(self) -> list[str]:
        """Those that are timed beside eager qgemm."""
        return [name for name in (OURS_COMPILED, PEER, TUNED) if name in self.forwards]

    def step(self, name: str) -> tuple[Tensor, ...]:
        result = self.forwards[name]()
        gradients = torch.autograd.grad(result, self.inputs, self.upstream) if self.inputs else ()
        return result.detach(), *gradients


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


class Gather(torch.autograd.Function):
    """`source[index]`, whose gradient is a gather too: `inverse` lists each source row's copies."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return source[index]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[ctx.saved_tensors[0]].sum(1), None, None


def torch_experts(
    x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor, by_hand: bool = False
) -> Tensor:
    """Sorts, gathers, multiplies twice, and sums each token's rows."""
    take = Gather.apply if by_hand else lambda source, index, inverse: source[index]
    experts, order = ids.flatten().sort(stable=True)
    every_expert = torch.arange(up.shape[0], device=x.device)
    offs = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
    positions = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    rows = take(x, order // ids.shape[1], positions.view(ids.shape))
    rows = torch_grouped_mm(gate_halves(torch_grouped_mm(rows, up.mT, offs)), down.mT, offs)
    rows = take(rows, positions, order[:, None]).unflatten(0, ids.shape)
    return (rows * weights[..., None]).sum(1)


def experts(name: str, tiny: bool) -> Layer:
    sizes = WORKLOADS["moe"][name].values()
    tokens, hidden, inner, count, top_k = (64, 32, 16, 4, 2) if tiny else sizes
    layer = qt.Experts(count, hidden, inner, dtype=torch.bfloat16)
    weights, ids = torch.randn(tokens, count).softmax(-1).topk(top_k)
    x, weights = normal(tokens, hidden).requires_grad_(), weights.bfloat16().requires_grad_()
    parameters = tuple(layer.parameters())
    forwards: Forwards = {
        OURS: partial(layer, x, ids, weights),
        OURS_COMPILED: partial(compiled(layer, tiny), x, ids, weights),
        PEER: partial(compiled(torch_experts, tiny), x, ids, weights, *parameters),
        TUNED: partial(compiled(torch_experts, tiny), x, ids, weights, *parameters, by_hand=True),
    }
    target = "speed at least 1.4, saved activations at most 0.6"
    return Layer(forwards, [x, weights, *parameters], target, parameters, 0.03, normal(*x.shape))


def gated_mlp(tiny: bool, fp8: bool = False) -> Layer:
    """Llama-8B's, with an activation that no library has a kernel for."""
    tokens, hidden, inner = (64, 32, 48) if tiny else (8192, 4096, 14336)

    def activation(x: Any, sigmoid: Callable[[Any], Any] = ql.sigmoid) -> Any:
        return x * sigmoid(1.5 * x + 0.1 * x * x * x)

    def plain(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        gate, value = F.linear(x, up).chunk(2, -1)
        return F.linear(activation(gate, torch.sigmoid) * value, down)

    layer = qt.GatedMLP(hidden, inner, activation, fp8=fp8, dtype=torch.bfloat16)
    x, parameters = normal(tokens, hidden).requires_grad_(), tuple(layer.parameters())
    forwards: Forwards = {
        OURS: partial(layer, x),
        PEER: partial(compiled(plain, tiny), x, *parameters),
    }
    target, tolerance = ("speed at least 1.3", 0.1) if fp8 else ("speed at least 1.05", 0.02)
    return Layer(forwards, [x, *parameters], target, parameters, tolerance, normal(*x.shape))


def lora(tiny: bool, fused: bool = True) -> Layer:
    """A frozen weight and an adapter of rank 16. Unfused, autograd adds x's two gradients."""
    (tokens, n, k), rank = (64, 48, 32) if tiny else (8192, 4096, 4096), 16

    def plain(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return F.linear(x, weight) + F.linear(F.linear(x, down), up)

    def ours() -> Tensor:
        if fused:
            return qt.lora(Spec(), {"a": x, "b": weight.mT}, down, up)
        return matmul(Spec(), a=x, b=weight.mT, a2=matmul(Spec(), a=x, b=down.mT), b2=up.mT)

    x, weight = normal(tokens, k).requires_grad_(), normal(n, k).mul_(k**-0.5)
    down, up = normal(rank, k).mul_(k**-0.5), normal(n, rank).mul_(rank**-0.5)
    inputs = [x, down.requires_grad_(), up.requires_grad_()]
    forwards: Forwards = {OURS: ours, PEER: partial(compiled(plain, tiny), x, weight, down, up)}
    weights = weight, down, up
    return Layer(forwards, inputs, "speed at least 1.10", weights, upstream=normal(tokens, n))


def newton_schulz(tiny: bool) -> Layer:
    def plain(x: Tensor) -> Tensor:
        x = x / x.norm().clamp(min=1e-7)
        for _ in range(5):
            gram = x @ x.mT
            update = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
            x = torch.addmm(x, update, x, beta=3.4445)
        return x

    x = normal(*[64 if tiny else 4096] * 2)
    forwards: Forwards = {
        OURS: partial(qt.newton_schulz, x),
        PEER: partial(compiled(plain, tiny), x),
    }
    # The iteration magnifies rounding along the smallest singular values.
    return Layer(forwards, [], "speed at least 1.3", tolerance=0.1)


def linear_cross_entropy(tiny: bool) -> Layer:
    tokens, width, classes = (64, 32, 100) if tiny else (16384, 4096, 128256)

    def plain(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight).float(), target)

    x = normal(tokens, width).requires_grad_()
    weight = normal(classes, width).mul_(width**-0.5).requires_grad_()
    target = torch.randint(classes, (tokens,))
    forwards: Forwards = {
        OURS: partial(qt.linear_cross_entropy, x, weight, target),
        PEER: partial(compiled(plain, tiny), x, weight, target),
        EAGER: lambda: F.cross_entropy(F.linear(x, weight), target),  # its leanest form, in bf16
    }
    goal = "speed at least 0.9, peak at most 0.25 of eager's"
    return Layer(forwards, [x, weight], goal, (weight,))


def linear_logprobs(tiny: bool) -> Layer:
    """The peer saves its logits, and so runs three products to qgemm's four."""
    tokens, width, classes = (64, 32, 100) if tiny else (16384, 2048, 151936)

    def plain(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        log_p = F.linear(x, weight).float().log_softmax(-1)
        return torch.stack([log_p.gather(1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)])

    x = normal(tokens, width).requires_grad_()
    weight = normal(classes, width).mul_(width**-0.5).requires_grad_()
    target = torch.randint(classes, (tokens,))
    forwards: Forwards = {
        OURS: lambda: torch.stack(qt.linear_logprobs(x, weight, target)),
        PEER: partial(compiled(plain, tiny), x, weight, target),
    }
    goal = "speed at least 0.85, peak at most 0.25"
    return Layer(forwards, [x, weight], goal, (weight,), upstream=torch.randn(2, tokens))


LAYERS: dict[str, Callable[[bool], Layer]] = {
    "experts.fine_grained": partial(experts, "fine_grained"),
    "experts.qwen3_30b": partial(experts, "qwen3_30b"),
    "gated_mlp": gated_mlp,
    "gated_mlp_fp8": partial(gated_mlp, fp8=True),
    "lora": lora,
    "lora_by_matmul": partial(lora, fused=False),
    "newton_schulz": newton_schulz,
    "linear_cross_entropy": linear_cross_entropy,
    "linear_logprobs": linear_logprobs,
}


def compiled(function: Callable[..., Tensor], tiny: bool) -> Callable[..., Tensor]:
    backend = "aot_eager" if tiny else "inductor"
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)
