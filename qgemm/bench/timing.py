"""What the benchmarks time: inputs rotated past L2, and the host's share of a call."""

import math
import time
from collections.abc import Callable
from functools import cache

import torch

from qgemm import PackedWeight
from qgemm.bench.cases import BenchCase, Contender, Tensors
from qgemm.tuning.timing import race, rotation

_PAST_L2_BYTES, _COPY_BYTES = 150e6, 2**29
_MODEL_BYTES, _MAX_LAYERS, _MAX_INPUT_SETS = 1e9, 128, 16
_ROUGH_FLOPS_PER_US, _ROUGH_BYTES_PER_US = 7e8, 3e6


def input_bytes(tensors: Tensors) -> int:
    sizes = {t.data_ptr(): t.nbytes for t in tensors.values() if isinstance(t, torch.Tensor)}
    return sum(sizes.values()) + sum(t.nbytes for t in tensors.values() if type(t) is PackedWeight)


def copies_of_a_weight(size: int) -> int:
    """As many as a model has. A kernel that streams them leaves L2 to whatever was there before,
    and that would be a noticeable share of fewer."""
    return max(math.ceil(_PAST_L2_BYTES / size), min(math.ceil(_MODEL_BYTES / size), _MAX_LAYERS))


def input_sets(case: BenchCase) -> list[Tensors]:
    """The inputs of each call in a graph of about 3 ms."""
    sets = [case.make()]
    size = input_bytes(case.select(sets[0]))
    count = min(math.ceil(_PAST_L2_BYTES / size), _MAX_INPUT_SETS)
    if case.streams_weights:
        count = copies_of_a_weight(sets[0]["b"].nbytes)
    sets += [case.make() for _ in range(count - 1)]
    return rotation(sets, max(case.flops / _ROUGH_FLOPS_PER_US, size / _ROUGH_BYTES_PER_US))


@cache
def copy_bytes_per_us() -> float:
    """The bandwidth, reads and writes together, of the faster of two device copies."""
    source = torch.randn(_COPY_BYTES // 4, device="cuda")
    target = torch.neg(source)
    copies: dict[str, Contender] = {
        "memcpy": lambda _: target.copy_(source),
        "kernel": lambda _: torch.neg(source, out=target),
    }
    return 2 * _COPY_BYTES / min(race(copies, [{}] * 4).values())


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected).norm() / expected.float().norm())


def wall_seconds(call: Callable[[], object], repeats: int, device: str = "cuda") -> float:
    """Wall time for each call, from the first launch until the last kernel ends."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats
