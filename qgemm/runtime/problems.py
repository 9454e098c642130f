"""Decides what a product's kernel does itself, and what it leaves to a copy or a further pass."""

from contextlib import suppress

from qgemm.errors import PlanError
from qgemm.frontend.call import Call
from qgemm.lowering.blocks import WIDEST_TILE
from qgemm.lowering.placement import Placed
from qgemm.lowering.problem import Problem, build_problem
from qgemm.planner.config.kept import ROW_CLUSTERS
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan, adapt
from qgemm.planner.search import legal_candidates, needs
from qgemm.planner.target import Target
from qgemm.runtime.tuned import choose_plan, product_of, winners

_WIDEST_ROW = WIDEST_TILE * ROW_CLUSTERS[-1][1]


def choose_problem(call: Call, gpu: Target, pins: Pins) -> tuple[Problem, list[Placed]]:
    first, *others = ways_to_run(call, gpu, pins)
    if not others:
        return first
    return min(first, *others, key=lambda way: choose_plan(way[0], gpu, pins).predicted_us)


def ways_to_run(call: Call, gpu: Target, pins: Pins) -> list[tuple[Problem, list[Placed]]]:
    """Rows that the epilogue needs whole lie in a tile if they can, or in a pinned cluster.

    Otherwise a cluster competes with further passes, which are faster for few rows.
    """
    n, held = call.shapes.n, []
    is_settled = n <= WIDEST_TILE or pins.cluster is not None
    if (
        call.program.keeps_rows
        and n <= _WIDEST_ROW
        and (is_settled or not call.spec.batch_invariant)
    ):
        problem, placed = _choose_copies(call, gpu, pins, _WIDEST_ROW)
        with suppress(PlanError):
            legal_candidates(problem.desc, gpu, pins, needs(problem, gpu, pins))
            if is_settled or problem.passes:
                return [(problem, placed)]
            held = [(problem, placed)]
    return [*held, _choose_copies(call, gpu, pins, 0)]


def _choose_copies(
    call: Call, gpu: Target, pins: Pins, widest_row: int
) -> tuple[Problem, list[Placed]]:
    """The kernel transposes both operands or the larger, unless pins or tuning need the copy."""
    copied, placed = build_problem(call, gpu.arch, "", widest_row)
    arithmetic = copied.desc.arithmetic
    if any(map(arithmetic.can_transpose, "ab")) and copied.copies:
        tuned = winners() if pins == Pins() else {}
        larger_first = "ab" if copied.m > copied.n else "ba"
        for names in (*["ab"] * arithmetic.transposes_both, *larger_first):
            problem, in_place = build_problem(call, gpu.arch, names, widest_row)
            keeps_copy = product_of(copied, gpu) in tuned and product_of(problem, gpu) not in tuned
            if problem.desc.transposed_operands and not keeps_copy:
                with suppress(PlanError):
                    legal_candidates(problem.desc, gpu, pins, needs(problem, gpu, pins))
                    return problem, in_place
    return copied, placed


def fit_plan(plan: Plan, call: Call, gpu: Target | None = None) -> tuple[Plan, list[Placed]]:
    """A plan that copies an operand goes on copying it, as its tile may need."""
    desc = plan.problem.desc
    widest_row = plan.config.span[1] if desc.program.keeps_rows else 0
    problem, placed = build_problem(call, plan.arch, desc.transposed_operands, widest_row)
    return adapt(plan, problem, gpu), placed
