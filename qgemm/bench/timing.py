"""Times contenders side by side: CUDA graphs, inputs rotated past L2, and a rotating order."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from qgemm.bench.cases import BenchCase, Contender, Tensors

_PAST_L2_BYTES = 150e6
_MAX_INPUT_SETS, _MAX_CALLS, _ROUNDS = 16, 48, 9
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


def capture(
    contenders: Mapping[str, Contender], calls: list[Tensors]
) -> dict[str, torch.cuda.CUDAGraph]:
    """A graph of all the calls for each contender, which must have run once before."""
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, contender in contenders.items():
            graphs[name] = torch.cuda.CUDAGraph()
            graphs[name].capture_begin(pool)
            for tensors in calls:
                contender(tensors)
            graphs[name].capture_end()
    return graphs


def replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def wall_seconds(call: Callable[[], object], repeats: int, device: str = "cuda") -> float:
    """For each call, with the host's share, and with the GPU's up to its last kernel."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def take_turns(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """What each timer returns: the median of nine rounds, after one to warm up."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    order = list(timers)
    for turn in range(_ROUNDS + 1):
        # One contender heats the card for the next, so none keeps its neighbours.
        order.append(order.pop(0))
        for name in order[:: -1 if turn % 2 and len(order) > 2 else 1]:
            times[name].append(timers[name]())
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def race(contenders: Mapping[str, Contender], calls: list[Tensors]) -> dict[str, float]:
    """Microseconds a call."""
    timers = {name: partial(replay_us, graph) for name, graph in capture(contenders, calls).items()}
    return {name: us / len(calls) for name, us in take_turns(timers).items()}
