"""What the benchmarks time: inputs rotated past L2, and the host's share of a call."""

import math
import time
from collections.abc import Callable

import torch

from qgemm.bench.cases import BenchCase, Tensors

_PAST_L2_BYTES = 150e6
_MAX_INPUT_SETS, _MAX_CALLS = 16, 48
_GRAPH_SECONDS, _ROUGH_FLOPS, _ROUGH_BANDWIDTH = 3e-3, 7e14, 3e12


def input_bytes(tensors: Tensors) -> int:
    sizes = {t.data_ptr(): t.nbytes for t in tensors.values() if isinstance(t, torch.Tensor)}
    return sum(sizes.values())


def input_sets(case: BenchCase) -> list[Tensors]:
    """The inputs of each call in a graph of about 3 ms."""
    sets = [case.make()]
    size = input_bytes(case.select(sets[0]))
    sets += [case.make() for _ in range(min(_MAX_INPUT_SETS, math.ceil(_PAST_L2_BYTES / size)) - 1)]
    rough_seconds = max(case.flops / _ROUGH_FLOPS, size / _ROUGH_BANDWIDTH)
    calls = max(len(sets), min(_MAX_CALLS, int(_GRAPH_SECONDS / rough_seconds)), 2)
    return [sets[i % len(sets)] for i in range(calls)]


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected).norm() / expected.float().norm())


def wall_seconds(call: Callable[[], object], repeats: int, device: str = "cuda") -> float:
    """For each call, with the host's share, and with the GPU's up to its last kernel."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats
