"""Plans and traced epilogues are pickled as their JSON, so a pickle names only the loaders here.

0.1.0 pickled their internal classes instead. The second half of this file reads those.
"""

import copyreg
import importlib
import json
import sys
from types import ModuleType
from typing import Any

from qgemm.errors import PlanError, SpecError
from qgemm.frontend.epilogue import TracedEpilogue
from qgemm.frontend.spec import Spec
from qgemm.planner.plan import Plan
from qgemm.serialization import plan as plans
from qgemm.serialization.schema import parse, read_document, refusing
from qgemm.serialization.spec import EPILOGUE, Record, read_epilogue, write_epilogue, write_spec

FORMAT, VERSION = "qgemm.epilogue", 1


def load_plan(text: str) -> Plan:
    return plans.from_json(text)


def load_epilogue(text: str) -> TracedEpilogue:
    with refusing(SpecError, "the pickle holds no usable qgemm epilogue"):
        record = read_document(parse(text), FORMAT, VERSION, {"epilogue": EPILOGUE})
        return read_epilogue(record["epilogue"])


def _epilogue_text(record: Record) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, "epilogue": record})


copyreg.pickle(Plan, lambda plan: (load_plan, (plans.to_json(plan),)))
copyreg.pickle(TracedEpilogue, lambda x: (load_epilogue, (_epilogue_text(write_epilogue(x)),)))

# What 0.1.0's pickles name. Never update it for a rename.
RELEASED_NAMES = {
    "qgemm.frontend.arithmetic": "Arithmetic",
    "qgemm.frontend.epilogue": "TracedEpilogue",
    "qgemm.frontend.ir": "Columns Node Output Program Quantized",
    "qgemm.frontend.operands": "Operand",
    "qgemm.frontend.problem": "Form Problem",
    "qgemm.frontend.quantizer": "Quantizer",
    "qgemm.frontend.storage": "Copy Storage",
    "qgemm.planner.blueprint": "Arrivals Blueprint Box Choice Feed MicroscaleFeed Port Region Ring "
    "Role ScaleFeed Staging Step",
    "qgemm.planner.plan": "Estimate Plan",
    "qgemm.planner.search": "Pins",
    "qgemm.planner.split": "Split",
    "qgemm.planner.target": "Target",
}
_CACHED = "arguments", "widths"  # a program's cached properties, which went into its pickle


class _Retired:
    """Stands for a class that has moved: a named tuple becomes a tuple, a dataclass its fields."""

    def __new__(cls, *fields: Any) -> Any:
        return fields if fields else object.__new__(cls)


def keep_released_names() -> None:
    """Gives pickle something to find under each of those names that no longer exists."""
    successors = {"Plan": Plan, "TracedEpilogue": TracedEpilogue}
    for path, names in RELEASED_NAMES.items():
        try:
            module = importlib.import_module(path)
        except ModuleNotFoundError:
            module = sys.modules[path] = ModuleType(path)
        for name in names.split():
            vars(module).setdefault(name, successors.get(name, _Retired))


def _as_json(value: Any) -> Any:
    """0.1.0's fields are the schemas' keys, whichever class holds them now."""
    if isinstance(value, Spec):
        return write_spec(value)
    return {name: field for name, field in vars(value).items() if name not in _CACHED}


def _restore_epilogue(epilogue: TracedEpilogue, state: Record) -> None:
    record = json.loads(json.dumps(state, default=_as_json))
    vars(epilogue).update(vars(load_epilogue(_epilogue_text(record))))


def _restore_plan(plan: Plan, state: Record) -> None:
    with refusing(PlanError, "the pickle holds no usable qgemm plan"):
        tile, cluster, schedule, scheduler, stages, splits = vars(state["blueprint"])["choice"][:6]
        swizzle, parts = state["estimate"][3:5]
        document = {
            "format": plans.FORMAT,
            "version": 2,
            "tile": (*tile, vars(state["blueprint"])["tile"][2]),
            "cluster": cluster,
            "schedule": schedule,
            "scheduler": scheduler,
            "stages": stages,
            "splits": splits,
            "estimate": {"swizzle": swizzle, "parts": parts},
        } | {key: state[key] for key in ("pins", "target", "problem")}
        text = json.dumps(document, default=_as_json)
    vars(plan).update(vars(load_plan(text)))


# Only 0.1.0's pickles have a state to set.
Plan.__setstate__ = _restore_plan  # type: ignore[attr-defined]
TracedEpilogue.__setstate__ = _restore_epilogue  # type: ignore[attr-defined]
keep_released_names()
