"""What the planner offers for a product."""

from dataclasses import replace
from typing import Any

from qgemm.planner.plan import Plan, rank
from qgemm.planner.search import legal_field, needs_fixed_tile


def decisions(plan: Plan) -> dict[str, Any]:
    return plan.blueprint.choice._asdict()


def candidates(plan: Plan, count: int) -> list[Plan]:
    problem = plan.problem
    field = legal_field(problem.form, plan.target, plan.pins, needs_fixed_tile(problem))
    ranked = rank(problem, field, plan.target, plan.pins, count)
    return [replace(plan, blueprint=blueprint, estimate=made) for blueprint, made in ranked]
