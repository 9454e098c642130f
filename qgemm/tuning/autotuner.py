"""`autotune`: times the planner's best candidates, and remembers the winner."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from qgemm.api import matmul, plan
from qgemm.errors import DeviceError, Error, PlanError
from qgemm.frontend.memory import materialize_all, needs_materializing
from qgemm.frontend.packed.product import with_plain_b
from qgemm.frontend.spec import Spec, variant
from qgemm.frontend.vectors import as_matrices
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan, make_plan
from qgemm.planner.plan import candidates as best_plans
from qgemm.runtime import tuned
from qgemm.runtime.dispatch import forget_launches
from qgemm.tuning.replicas import input_sets
from qgemm.tuning.timing import race, rotation
from qgemm.values import python_number

Tensors = Mapping[str, Any]
Race = Callable[[Mapping[str, Any], list[Any]], dict[str, float]]

CANDIDATES = 8


class Timing(NamedTuple):
    plan: Plan
    us: float


def autotune(spec: Spec, tensors: Tensors, *, candidates: int = CANDIDATES) -> Plan:
    """Times the best few plans on the tensors' GPU, and returns the fastest.

    `matmul` then uses it for these sizes, in this process and later ones. No tensor is changed.
    """
    return time_candidates(spec, tensors, candidates)[0].plan


def time_candidates(spec: Spec, tensors: Tensors, count: int) -> list[Timing]:
    spec, tensors = with_plain_b(spec, tensors)
    count, tensors = python_number(count), as_matrices(spec, tensors)
    if type(count) is not int or count < 1:
        raise PlanError(f"candidates is {count!r}; it needs a positive integer")
    current, device = plan(spec, tensors), tensors["a"].device
    if device.type != "cuda":
        raise DeviceError(f"a is on {device}; autotuning times kernels, so it needs CUDA tensors")
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise DeviceError("autotuning waits for the GPU; call it before capturing the graph")
        if needs_materializing(tensors):  # `matmul` launches on these copies too
            spec, tensors = variant(spec, a_layout=None, b_layout=None), materialize_all(tensors)
            current = plan(spec, tensors)
        return tune(spec, tensors, current, count, race)


def tune(spec: Spec, tensors: Tensors, current: Plan, count: int, race: Race) -> list[Timing]:
    """The candidates, fastest first. The first goes in the tuning file."""
    problem, target = current.problem, current.target
    if not problem.m * problem.n * problem.batches:  # nothing is launched
        return [Timing(current, 0.0)]
    plans = _compiled(_contenders(current, count))
    contenders = {str(i): partial(matmul, spec, plan=each) for i, each in enumerate(plans)}
    try:
        with torch.no_grad():
            calls = rotation(input_sets(tensors, target.l2_bytes), current.predicted_us)
            for contender in contenders.values():
                contender(calls[0])
            times = race(contenders, calls)
    finally:
        forget_launches()
    timings = sorted(map(Timing, plans, map(times.__getitem__, contenders)), key=lambda t: t.us)
    winner = tuned.Winner(timings[0].plan.pins, round(timings[0].us, 2))
    tuned.remember(tuned.product_of(problem, target), winner)
    forget_launches()
    return timings


def _contenders(current: Plan, count: int) -> list[Plan]:
    """The planner's choice, any earlier winner and the model's best, each as its pins give it."""
    problem, target = current.problem, current.target
    untuned = make_plan(problem, target, Pins())
    plans = [untuned, current, *best_plans(untuned, count)]
    distinct = list(dict.fromkeys(Pins.parse(each.decisions) for each in plans))
    return [make_plan(problem, target, pins) for pins in distinct[:count]]


def _compiled(plans: list[Plan]) -> list[Plan]:
    from qgemm.runtime.prebuild import prebuild

    failures = prebuild(each.config for each in plans)
    if built := [each for each in plans if each.config not in failures]:
        return built
    raise Error(f"no candidate could be compiled: {failures[plans[0].config].reason}")
