"""Decides whether a product's kernel transposes an operand itself, in place of a copy."""

from contextlib import suppress

from qgemm.errors import PlanError
from qgemm.frontend.call import Call
from qgemm.lowering.placement import Placed
from qgemm.lowering.problem import Problem, build_problem
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan, adapt
from qgemm.planner.search import legal_candidates, needs
from qgemm.planner.target import Target
from qgemm.runtime.tuned import product_of, winners


def choose_problem(call: Call, gpu: Target, pins: Pins) -> tuple[Problem, list[Placed]]:
    """The kernel transposes the larger operand that it can, unless pins or tuning need the copy."""
    copied, placed = build_problem(call, gpu.arch)
    if copied.desc.arithmetic.can_transpose_in_registers and copied.copies:
        tuned = winners() if pins == Pins() else {}
        for name in "ab" if copied.m > copied.n else "ba":
            problem, in_place = build_problem(call, gpu.arch, name)
            keeps_copy = product_of(copied, gpu) in tuned and product_of(problem, gpu) not in tuned
            if problem.desc.transposed_operand and not keeps_copy:
                with suppress(PlanError):
                    legal_candidates(problem.desc, gpu, pins, needs(problem, gpu, pins))
                    return problem, in_place
    return copied, placed


def fit_plan(plan: Plan, call: Call, gpu: Target | None = None) -> tuple[Plan, list[Placed]]:
    """A plan that copies an operand goes on copying it, as its tile may need."""
    problem, placed = build_problem(call, plan.arch, plan.problem.desc.transposed_operand)
    return adapt(plan, problem, gpu), placed
