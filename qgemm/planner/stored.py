"""Plans as JSON. Loading runs no code, and derives the blueprint anew from the stored decisions."""

import json
from dataclasses import asdict
from typing import Any

from qgemm.errors import PlanError
from qgemm.frontend import dtypes
from qgemm.frontend.problem import Problem
from qgemm.frontend.rebuild import rebuild
from qgemm.planner.blueprint import Choice
from qgemm.planner.plan import Estimate, Plan
from qgemm.planner.search import Pins
from qgemm.planner.spaces import design
from qgemm.planner.target import TARGETS, Target

FORMAT, VERSION = "qgemm.plan", 2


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
        builds = {(known.arch, known.chip) for known in TARGETS.values()}
        if (target.arch, target.chip) not in builds or problem.form.arithmetic.arch != target.arch:
            raise ValueError(f"it is for an unknown GPU, {target.arch} as {target.chip}")
        pinned = Choice._fields[:-1]
        checked = Pins.parse(
            {name: document[name] for name in pinned} | {"tile": document["tile"][:2]}
        )
        choice = Choice._make(
            [*(getattr(checked, name) for name in pinned), document["splits"] is True]
        )
        blueprint = design(problem.form, choice, target)
        estimate = rebuild(Estimate, document["estimate"])
        if min(estimate.clusters, estimate.swizzle, estimate.parts + 1) < 1:
            raise ValueError("its estimate has no clusters, no swizzle or no parts")
        return Plan(problem, target, Pins.parse(document["pins"]), blueprint, estimate)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise PlanError(f"text is not a usable qgemm plan: {cause}") from error


def _upgrade_first_version(document: dict[str, Any]) -> None:
    """It knew only Hopper, and never split K."""
    document["splits"] = False
    document["estimate"]["parts"] = 1
    document["target"] |= {"chip": "sm_90a", "unthrottled_gain": 1}
    document["problem"]["form"]["arithmetic"]["arch"] = "sm90"
