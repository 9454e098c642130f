"""What the planner offers for a product."""

from typing import Any

from qgemm.planner.plan import Plan, candidates

__all__ = ["candidates", "decisions"]


def decisions(plan: Plan) -> dict[str, Any]:
    return plan.decisions
