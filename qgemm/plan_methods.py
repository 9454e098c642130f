"""Gives `Plan` the methods that come from the layers above it."""

from qgemm.planner.plan import Plan
from qgemm.planner.report.explain import explain
from qgemm.serialization.plan import from_json, to_json


def _repr_html_(plan: Plan) -> str:
    from qgemm.planner.report.page import render  # jinja2 is slow to import

    return render(plan)


Plan.explain, Plan._repr_html_ = explain, _repr_html_
Plan.to_json, Plan.from_json = to_json, staticmethod(from_json)
