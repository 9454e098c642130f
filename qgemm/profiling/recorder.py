"""`profile`: runs a build of the kernel that reads clocks, warm and back to back."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qgemm.environment import checks_indices
from qgemm.errors import DeviceError, SpecError
from qgemm.frontend.call import Call
from qgemm.frontend.index_checks import check_index_values
from qgemm.frontend.memory import materialize_all, needs_materializing
from qgemm.frontend.packed.product import with_plain_b
from qgemm.frontend.spec import Spec, variant
from qgemm.frontend.vectors import as_matrices
from qgemm.planner.config import timeline as layout
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan
from qgemm.profiling.result import Profile
from qgemm.profiling.timeline import Recording, Timeline, clock_ghz
from qgemm.runtime.device import target_of
from qgemm.runtime.dispatch import check
from qgemm.runtime.launch import Launch
from qgemm.runtime.planning import plan_call, prepare_launch
from qgemm.runtime.problems import fit_plan
from qgemm.tuning.replicas import input_sets
from qgemm.tuning.timing import capture

Tensors = Mapping[str, Any]

_FEWEST_CALLS, _REPLAYS = 3, 5
_INTERRUPTED = 1.5  # times the fastest launch: the GPU also ran something else
_LONGEST_US = 500_000  # the difference of two 32-bit clocks holds about two seconds


def profile(spec: Spec, tensors: Tensors, plan: Plan | None = None) -> Profile:
    """Records when each warp role of the product's kernel waits and works, and says what bounds it.

    It runs the plan that `matmul` would, unless one is given. No tensor is changed.
    """
    spec, tensors = with_plain_b(spec, tensors)
    tensors = as_matrices(spec, tensors)
    with torch.no_grad():
        call = check(spec, tensors, plan)
        if call.device.type != "cuda":
            raise DeviceError(
                f"a is on {call.device}; profiling runs the kernel, so it needs CUDA tensors"
            )
        with torch.cuda.device(call.device):
            if torch.cuda.is_current_stream_capturing():
                raise DeviceError("profiling waits for the GPU; call it before capturing the graph")
            if needs_materializing(tensors):  # `matmul` launches on these copies too
                tensors = materialize_all(tensors)
                call = check(variant(spec, a_layout=None, b_layout=None), tensors, plan)
            if checks_indices():
                check_index_values(call)
            plan = _plan_for(call, plan)
            launch = prepare_launch(call, profiled(plan))
            product = launch if isinstance(launch, Launch) else launch.product
            recordings = _record(product, plan, tensors)
    recordings.sort(key=lambda recording: recording.period_ns)
    steady = [x for x in recordings if x.period_ns <= _INTERRUPTED * recordings[0].period_ns]
    return Profile(plan, Timeline(plan, steady[len(steady) // 2], clock_ghz(steady, plan)))


def profiled(plan: Plan) -> Plan:
    """The same decisions, for a kernel that records."""
    problem = plan.problem
    if not problem.m * problem.n * problem.batches:
        raise SpecError("the product is empty, so it launches no kernel to profile")
    if plan.predicted_us > _LONGEST_US:
        raise SpecError(
            f"the product would run for {plan.predicted_us / 1e6:.1f} s, and the kernel's clocks "
            f"wrap; profile one of under {_LONGEST_US / 1e6} s"
        )
    return replace(plan, config=replace(plan.config, profiled=True))


def _plan_for(call: Call, plan: Plan | None) -> Plan:
    if plan is None:
        return plan_call(call, None, Pins())
    gpu = target_of(call.device.index)
    if plan.target.chip != gpu.chip:
        return plan  # which `prepare_launch` refuses
    return fit_plan(plan, call, gpu)[0]


def _record(launch: Launch, plan: Plan, tensors: Tensors) -> list[Recording]:
    """The last call of a graph, at each replay. In a graph, the host leaves no gaps."""
    ctas = min(plan.clusters * plan.config.cluster_size, layout.MAX_CTAS)
    shape = ctas, len(layout.tracked_warps(plan.config)), layout.TRACK_RECORDS, layout.RECORD_WORDS
    buffers = torch.zeros((3, *shape), dtype=torch.int32, device=tensors["a"].device)
    unread, previous, last = buffers
    headers = buffers[:, :, :, : layout.HEADER_RECORDS]

    def run(step: tuple[Tensors, Tensor]) -> None:
        launch.timeline = step[1]
        launch(step[0])

    sets = input_sets(tensors, plan.target.l2_bytes)
    calls = [sets[i % len(sets)] for i in range(max(len(sets), _FEWEST_CALLS))]
    steps = list(zip(calls, [*[unread] * (len(calls) - 2), previous, last], strict=True))
    run(steps[0])
    graph = capture({"profiled": run}, steps)["profiled"]
    graph.replay()
    recordings = []
    for _ in range(_REPLAYS):
        headers.zero_()
        graph.replay()
        used = layout.HEADER_RECORDS + int(last[:, :, 1, 2].max())
        recordings.append(Recording(last[:, :, :used].cpu().numpy(), headers[1].cpu().numpy()))
    return recordings
