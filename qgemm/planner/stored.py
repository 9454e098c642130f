"""Plans as JSON. Loading runs no code, and derives the blueprint anew from the stored decisions."""

import json
from dataclasses import asdict
from typing import Any

from qgemm.errors import PlanError
from qgemm.frontend import dtypes
from qgemm.frontend.problem import MAX_DIMENSION, Problem
from qgemm.frontend.rebuild import rebuild
from qgemm.planner.blueprint import Choice
from qgemm.planner.cost import BOUNDS
from qgemm.planner.plan import Estimate, Plan
from qgemm.planner.search import Pins
from qgemm.planner.spaces import design
from qgemm.planner.target import TARGETS, Target

FORMAT, VERSION = "qgemm.plan", 2
_DAMAGE = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError


def to_json(plan: Plan) -> str:
    blueprint = plan.blueprint
    document = {
        "format": FORMAT,
        "version": VERSION,
        "arch": plan.arch,
        "tile": plan.tile,
        "cluster": plan.cluster,
        "schedule": plan.schedule,
        "scheduler": plan.scheduler,
        "stages": plan.stages,
        "splits": blueprint.splits,
        "split_k": plan.split_k,
        "swizzle": plan.swizzle,
        "predicted_us": plan.predicted_us,
        "smem_bytes": plan.smem_bytes,
        "roles": [role._asdict() for role in plan.roles],
        "shared_memory": [region._asdict() for region in blueprint.regions],
        "tensor_memory": [region._asdict() for region in blueprint.tensor_memory],
        "estimate": plan.estimate._asdict(),
        "pins": asdict(plan.pins),
        "target": asdict(plan.target),
        "problem": asdict(plan.problem),
    }
    return json.dumps(document, default=dtypes.name_of)


def from_json(text: str) -> Plan:
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'it lacks "format": "{FORMAT}"')
        if document["version"] == 1:
            _upgrade_first_version(document)
        elif document["version"] != VERSION:
            raise ValueError(
                f"its format version is {document['version']!r}, and this qgemm reads up to "
                f"{VERSION}"
            )
        problem, target = rebuild(Problem, document["problem"]), rebuild(Target, document["target"])
        estimate, pins = rebuild(Estimate, document["estimate"]), Pins.parse(document["pins"])
        _check_ranges(problem, target, estimate)
        return Plan(
            problem, target, pins, design(problem.form, _choice(document), target), estimate
        )
    except _DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise PlanError(f"text is not a usable qgemm plan: {cause}") from error


def _choice(document: dict[str, Any]) -> Choice:
    names = Choice._fields[:-1]
    pins = Pins.parse({name: document[name] for name in names} | {"tile": document["tile"][:2]})
    return Choice._make([*(getattr(pins, name) for name in names), document["splits"] is True])


def _check_ranges(problem: Problem, target: Target, estimate: Estimate) -> None:
    """What has the right type, but would fail once the plan is used."""
    form, builds = problem.form, {(known.arch, known.chip) for known in TARGETS.values()}
    sizes = problem.m, problem.n, problem.k, problem.batches, problem.expected_rows or 0
    figures = [value for value in vars(target).values() if not isinstance(value, str)]
    counts = estimate.clusters, estimate.swizzle, estimate.tiles + 1, estimate.parts + 1
    sound = {
        "target": (target.arch, target.chip) in builds and all(0 < x < 2**31 for x in figures),
        "sizes": all(0 <= size < 2**63 for size in sizes) and max(sizes[:4]) <= MAX_DIMENSION,
        "operands": [x.name for x in form.arithmetic.operands] == ["a", "b"]
        and form.arithmetic.arch == target.arch,
        "estimate": all(0 < count < 2**63 for count in counts)
        and len(estimate.limits) == len(BOUNDS),
    }
    if unsound := [name for name, holds in sound.items() if not holds]:
        raise ValueError(f"its {unsound[0]} cannot be right")


def _upgrade_first_version(document: dict[str, Any]) -> None:
    """It knew only Hopper, and never split K."""
    document["splits"] = False
    document["estimate"]["parts"] = 1
    document["target"] |= {"chip": "sm_90a", "unthrottled_gain": 1}
    document["problem"]["form"]["arithmetic"]["arch"] = "sm90"
