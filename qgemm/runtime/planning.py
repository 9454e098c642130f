"""From a checked call to its plan, and to a launch on its GPU."""

from qgemm.environment import log, logs
from qgemm.errors import DeviceError, PlanError
from qgemm.frontend.call import Call
from qgemm.lowering.prints import without_prints
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan
from qgemm.planner.target import find_target
from qgemm.runtime import device
from qgemm.runtime.ahead import note_token_count
from qgemm.runtime.launch import Launch
from qgemm.runtime.portfolios import shared_plan, shared_problem
from qgemm.runtime.problems import choose_problem, fit_plan
from qgemm.runtime.row_passes import LaunchWithPasses
from qgemm.runtime.tuned import choose_plan


def _logged(plan: Plan) -> Plan:
    if logs():
        log(f"plan {plan!r}")
    return plan


def plan_call(call: Call, target: str | None, pins: Pins) -> Plan:
    gpu = device.target_for(call.device) if target is None else find_target(target)
    return _logged(choose_plan(choose_problem(call, gpu, pins)[0], gpu, pins))


def check_plan_serves(plan: Plan, call: Call) -> None:
    fit_plan(plan, call)


def prepare_launch(call: Call, plan: Plan | None) -> Launch | LaunchWithPasses:
    if call.device.type != "cuda":
        raise DeviceError(f"a is on {call.device}; qgemm needs CUDA, CPU or meta tensors")
    call, target = without_prints(call), device.target_of(call.device.index)
    if plan and plan.target.chip != target.chip:
        raise PlanError(
            f"plan is for {plan.target.name} ({plan.target.chip}), but a is on a GPU that needs "
            f"{target.chip}; make one with target={target.name!r}"
        )
    device.warn_if_unproven(target.arch)
    if plan:
        plan, placed = fit_plan(plan, call, target)
    else:
        problem, placed = shared_problem(call, target)
        plan = shared_plan(problem, target)
        note_token_count(problem, target)
    if plan.problem.passes:
        return LaunchWithPasses(_logged(plan), call, placed, prepare_launch)
    return Launch(_logged(plan), call, placed)
