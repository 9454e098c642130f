"""Format `qgemm.operator`: the text that carries a product's spec and plan in a torch graph."""

import json
from functools import lru_cache

from qgemm.errors import SpecError
from qgemm.frontend.spec import Spec
from qgemm.planner.plan import Plan
from qgemm.serialization.schema import parse, read_document, refusing
from qgemm.serialization.spec import SPEC, read_spec, write_spec
from qgemm.version import VERSION as RELEASE

FORMAT, VERSION = "qgemm.operator", 1

OPERATOR = {"spec": SPEC, "plan": str | None}
_UNNUMBERED = {"format": FORMAT, "version": 1}  # 0.1.0 wrote version 1 without saying so


@lru_cache(maxsize=1024)
def to_text(spec: Spec, plan: str | None) -> str:
    # The release keeps torch's caches from serving a backward pass that an older qgemm derived.
    head = {"format": FORMAT, "version": VERSION, "qgemm": RELEASE}
    return json.dumps(head | {"spec": write_spec(spec), "plan": plan}, separators=(",", ":"))


@lru_cache(maxsize=1024)
def from_text(text: str) -> tuple[Spec, Plan | None]:
    with refusing(SpecError, "the operator's text is not a usable qgemm spec"):
        record = read_document(_UNNUMBERED | parse(text), FORMAT, VERSION, OPERATOR)
        spec = read_spec(record["spec"])
    return spec, Plan.from_json(record["plan"]) if record["plan"] else None
