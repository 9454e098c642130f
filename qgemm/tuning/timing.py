"""Times contenders side by side, as CUDA graphs replayed in a rotating order."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Contender = Callable[[Any], object]
MAX_CALLS = 48
_GRAPH_US, _ROUNDS = 3000, 9


def rotation(sets: list[Any], call_us: float) -> list[Any]:
    """The inputs of each call in a graph of about 3 ms, which goes round the sets."""
    calls = max(len(sets), min(MAX_CALLS, int(_GRAPH_US / call_us)), 2)
    return [sets[i % len(sets)] for i in range(calls)]


def capture(
    contenders: Mapping[str, Contender], calls: list[Any]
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


def take_turns(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """What each timer returns: its median over nine rounds, after one to warm up."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    order = list(timers)
    for turn in range(_ROUNDS + 1):
        # A contender heats the GPU for the next, so the order changes in every round.
        order.append(order.pop(0))
        for name in order[:: -1 if turn % 2 and len(order) > 2 else 1]:
            times[name].append(timers[name]())
    return dict(zip(times, levelled_medians(np.array(list(times.values())).T[1:]), strict=True))


def levelled_medians(times: NDArray[np.float64]) -> list[float]:
    """Of each column, against the rest of its row: a GPU's clock drifts between rounds."""
    levels = np.median(times / np.median(times, 0), 1, keepdims=True)  # not moved by one's stall
    return list(map(float, np.median(times / levels, 0) * np.median(levels)))


def race(contenders: Mapping[str, Contender], calls: list[Any]) -> dict[str, float]:
    """Microseconds a call."""
    timers = {name: partial(replay_us, graph) for name, graph in capture(contenders, calls).items()}
    return {name: us / len(calls) for name, us in take_turns(timers).items()}
