"""Whole layers, forward and backward, beside compiled torch: speed, saved bytes and peak memory.

    python benchmarks/layers.py [CASE ...] [--warm] [--profile] [--tiny]

Each result is checked against the peer's before it is timed. The contenders take turns in a
rotating order, and a figure is the median of the rounds. Times include the host's share.
"""

import argparse
import statistics
import sys
import time
import tomllib
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import qgemm
import qgemm.language as ql
import qgemm.torch as qt

WORKLOADS = tomllib.loads((Path(qgemm.__file__).parent / "bench/workloads.toml").read_text())
ROUNDS, ROUND_SECONDS = 9, 0.06
OURS, PEER, EAGER = "qgemm", "compiled torch", "eager torch"
TUNED, OURS_COMPILED = "compiled torch without scatters", "compiled qgemm"


@dataclass
class Case:
    forwards: dict[str, Callable[[], Tensor]]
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
    def forward(ctx, source: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return source[index]

    @staticmethod
    def backward(ctx, gradient: Tensor):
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
    gate, value = torch._grouped_mm(rows, up.mT, offs=offs).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * value, down.mT, offs=offs)
    rows = take(rows, positions, order[:, None]).unflatten(0, ids.shape)
    return (rows * weights[..., None]).sum(1)


def experts(name: str, tiny: bool) -> Case:
    sizes = WORKLOADS["moe"][name]
    names = ("tokens", "hidden", "inner", "experts", "top_k")
    tokens, hidden, inner, count, top_k = (64, 32, 16, 4, 2) if tiny else map(sizes.get, names)
    layer = qt.Experts(count, hidden, inner, dtype=torch.bfloat16)
    weights, ids = torch.randn(tokens, count).softmax(-1).topk(top_k)
    x, weights = normal(tokens, hidden).requires_grad_(), weights.bfloat16().requires_grad_()
    parameters = tuple(layer.parameters())
    forwards = {
        OURS: partial(layer, x, ids, weights),
        OURS_COMPILED: partial(compiled(layer, tiny), x, ids, weights),
        PEER: partial(compiled(torch_experts, tiny), x, ids, weights, *parameters),
        TUNED: partial(compiled(torch_experts, tiny), x, ids, weights, *parameters, by_hand=True),
    }
    target = "speed at least 1.4, saved activations at most 0.6"
    return Case(forwards, [x, weights, *parameters], target, parameters, 0.03, normal(*x.shape))


def gated_mlp(tiny: bool) -> Case:
    """Llama-8B's, with an activation that no library has a kernel for."""
    tokens, hidden, inner = (64, 32, 48) if tiny else (8192, 4096, 14336)

    def activation(x, sigmoid):
        return x * sigmoid(1.5 * x + 0.1 * x * x * x)

    def plain(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        gate, value = F.linear(x, up).chunk(2, -1)
        return F.linear(activation(gate, torch.sigmoid) * value, down)

    layer = qt.GatedMLP(
        hidden, inner, partial(activation, sigmoid=ql.sigmoid), dtype=torch.bfloat16
    )
    x, parameters = normal(tokens, hidden).requires_grad_(), tuple(layer.parameters())
    forwards = {OURS: partial(layer, x), PEER: partial(compiled(plain, tiny), x, *parameters)}
    return Case(
        forwards, [x, *parameters], "speed at least 1.05", parameters, 0.02, normal(*x.shape)
    )


def newton_schulz(tiny: bool) -> Case:
    def plain(x: Tensor) -> Tensor:
        x = x / x.norm().clamp(min=1e-7)
        for _ in range(5):
            gram = x @ x.mT
            update = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
            x = torch.addmm(x, update, x, beta=3.4445)
        return x

    x = normal(*[64 if tiny else 4096] * 2)
    forwards = {OURS: partial(qt.newton_schulz, x), PEER: partial(compiled(plain, tiny), x)}
    # The iteration magnifies rounding along the smallest singular values.
    return Case(forwards, [], "speed at least 1.3", tolerance=0.1)


def linear_cross_entropy(tiny: bool) -> Case:
    tokens, width, classes = (64, 32, 100) if tiny else (16384, 4096, 128256)

    def plain(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight).float(), target)

    x = normal(tokens, width).requires_grad_()
    weight = normal(classes, width).mul_(width**-0.5).requires_grad_()
    target = torch.randint(classes, (tokens,))
    forwards = {
        OURS: partial(qt.linear_cross_entropy, x, weight, target),
        PEER: partial(compiled(plain, tiny), x, weight, target),
        EAGER: lambda: F.cross_entropy(F.linear(x, weight), target),  # its leanest form, in bf16
    }
    return Case(
        forwards, [x, weight], "speed at least 0.9, peak at most 0.25 of eager's", (weight,)
    )


CASES = {
    "experts.fine_grained": partial(experts, "fine_grained"),
    "experts.qwen3_30b": partial(experts, "qwen3_30b"),
    "gated_mlp": gated_mlp,
    "newton_schulz": newton_schulz,
    "linear_cross_entropy": linear_cross_entropy,
}


def compiled(function: Callable[..., Tensor], tiny: bool) -> Callable[..., Tensor]:
    backend = "aot_eager" if tiny else "inductor"
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)


def check(case: Case) -> float:
    errors = [
        float((ours.float() - theirs.float()).norm() / theirs.float().norm())
        for peer in case.peers
        for ours, theirs in zip(case.step(OURS), case.step(peer), strict=True)
    ]
    assert all(error < case.tolerance for error in errors), f"relative errors {errors}"
    return max(errors)


def seconds(step: Callable[[], object], repeats: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats


def race(case: Case) -> dict[str, float]:
    order = [OURS, *case.peers]
    times = {name: [] for name in order}
    repeats = max(2, round(ROUND_SECONDS / seconds(partial(case.step, OURS), 2)))
    for _ in range(ROUNDS + 1):  # the first warms the card
        order.append(order.pop(0))
        for name in order:
            times[name].append(seconds(partial(case.step, name), repeats))
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def saved_bytes(case: Case, name: str) -> int:
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        case.forwards[name]()
    weights = {weight.untyped_storage().data_ptr() for weight in case.weights}
    return sum(size for address, size in sizes.items() if address not in weights)


def peak_bytes(case: Case, name: str) -> int:
    """Beyond the inputs, and with the gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    case.step(name)
    return torch.cuda.max_memory_allocated() - before


def show_kernels(case: Case, name: str) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        case.step(name)
        torch.cuda.synchronize()
    kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    print(f"  {name}: {len(kernels)} kernels, of which these take 20 us or more")
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.start):
        if kernel.device_time >= 20:
            print(f"    {kernel.device_time:9.0f} us  {kernel.name[:90]}")


def report(case: Case, options: argparse.Namespace) -> None:
    print(f"  largest relative error {check(case):.1e}; target: {case.target}")
    if options.warm:
        return
    times = race(case)
    for name, taken in times.items():
        print(f"  {name}: {taken * 1e3:.3f} ms, {taken / times[OURS]:.3f} of qgemm's time")
    measures = (
        {"saved": saved_bytes} if options.tiny else {"saved": saved_bytes, "peak": peak_bytes}
    )
    for label, measure in measures.items() if case.inputs else ():
        sizes = {name: measure(case, name) for name in case.forwards}
        ours = sizes.pop(OURS)
        ratios = ", ".join(f"{ours / size:.2f} of {name}'s" for name, size in sizes.items())
        print(f"  {label}: {ours / 2**20:,.1f} MiB, {ratios}")
    if options.profile:
        for name in (OURS, *case.peers):
            show_kernels(case, name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--warm", action="store_true", help="only compile and check")
    parser.add_argument("--profile", action="store_true", help="list each contender's kernels")
    parser.add_argument("--tiny", action="store_true", help="try the script on the CPU")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"{min(unknown)} is not one of {', '.join(CASES)}")
    if not options.tiny and not torch.cuda.is_available():
        parser.error("there is no GPU; --tiny runs on the CPU")
    print("CPU" if options.tiny else torch.cuda.get_device_name(), "with torch", torch.__version__)
    failures = 0
    for name in options.cases or CASES:
        print(name, flush=True)
        torch.manual_seed(0)
        try:
            with torch.device("cpu" if options.tiny else "cuda"):
                case = CASES[name](options.tiny)
            report(case, options)
        except Exception:
            traceback.print_exc()
            failures += 1
        case = None  # its memory is needed for the next
    return failures


if __name__ == "__main__":
    sys.exit(main())
