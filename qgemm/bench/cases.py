"""A case of the benchmark: its inputs, qgemm's spec, and the peers' ways to the same result."""

import tomllib
from collections.abc import Callable
from functools import cache
from importlib import import_module, resources, util
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import qgemm
from qgemm import Spec
from qgemm.compat import torch_scaled_mm

Tensors = dict[str, Any]
Contender = Callable[[Tensors], Tensor]

WORKLOADS = tomllib.loads(resources.files(__package__).joinpath("workloads.toml").read_text())
DEVICE = "cuda"
_PLAIN = Spec()
# A baseline that shows what an epilogue costs.
BARE = (("qgemm_plain", lambda t: qgemm.matmul(_PLAIN, a=t["a"], b=t["b"])),)


class BenchCase(NamedTuple):
    name: str
    flops: float
    make: Callable[[], Tensors]
    spec: Spec | None  # None for what is not a product
    peers: dict[str, Contender]
    ours: Contender | None = None  # if it is not a plain call of the spec
    baselines: tuple[tuple[str, Contender], ...] = ()  # timed too, though they compute less
    select: Callable[[Tensors], Tensors] = dict  # the inputs that the spec takes
    streams_weights: bool = False  # then even small inputs rotate past L2, and it has a floor
    only_shown: tuple[str, ...] = ()  # peers that are checked and timed, but not in the figure
    peer_tolerance: float = 0.0  # for peers that round the inputs anew

    def run(self, tensors: Tensors, plan: qgemm.Plan | None = None) -> Tensor:
        if self.ours:
            return self.ours(tensors)
        assert self.spec is not None
        result = qgemm.matmul(self.spec, self.select(tensors), plan=plan)
        return result[-1] if isinstance(result, tuple) else result


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) / 4


def random_narrow(dtype: torch.dtype, *shape: int) -> Tensor:
    """Codes of FP8 or int8 that fill its range, as quantized values do."""
    most = (torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)).max
    return (randn(*shape) * most).clamp(-most, most).to(dtype)


def by_scaled_mm(t: Tensors) -> Tensor:
    return torch_scaled_mm(t["a"], t["b"], t["a_scale"], t["b_scale"], out_dtype=torch.bfloat16)


def operands(batch: list[int], m: int, n: int, k: int, **more: Any) -> Tensors:
    return {"a": randn(*batch, m, k), "b": randn(*batch, n, k).mT, **more}


def by_matmul(t: Tensors) -> Tensor:
    return t["a"] @ t["b"]


def quack_peers(call: Callable[..., Tensor]) -> dict[str, Contender]:
    """`call(quack, tensors, tuned)`, with quack's default kernel and with its autotuned one."""
    if util.find_spec("quack") is None:
        return {}
    quack = import_module("quack.gemm_interface")
    return {"quack": lambda t: call(quack, t, False), "quack_tuned": lambda t: call(quack, t, True)}


@cache
def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False)


def gate_pairs(z: Tensor) -> Tensor:
    return F.silu(z[..., 0::2]) * z[..., 1::2]


def gate_halves(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, dim=-1)
    return F.silu(gate) * up
