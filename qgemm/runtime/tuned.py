"""The tuning file: the pins that won for each product that has been timed.

It holds only words and numbers, and each is checked as a user's pins are, so loading runs no code.
"""

import hashlib
import json
import os
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from qgemm.environment import log, tuning_file
from qgemm.errors import PlanError
from qgemm.frontend.call import INDEX_KEYS
from qgemm.frontend.problem import Problem
from qgemm.planner.plan import Plan, make_plan
from qgemm.planner.search import Pins
from qgemm.planner.target import Target
from qgemm.runtime.files import replacing, turn

FORMAT, VERSION = "qgemm.tuning", 1


class Product(NamedTuple):
    """What a winner is filed under."""

    target: str
    sms: int
    m: int
    n: int
    k: int
    batches: int
    form: str  # a digest of the modes, types, layouts and epilogue


class Winner(NamedTuple):
    pins: Pins
    us: float


Winners = dict[Product, Winner]
_unsaved: dict[Path, Winners] = {}  # those of this process that their file could not take


def product_of(problem: Problem, target: Target) -> Product:
    """Built from what the user states, not from the planner's types, which releases change."""
    spec, form = problem.spec, problem.form
    facts = (
        (spec.varlen, spec.gather, spec.scatter, spec.symmetric, spec.batch_invariant),
        (spec.a_scale, spec.b_scale, spec.scale_layout, problem.expected_rows),
        [(x.name, x.dtype, x.order) for x in form.storages if x.name not in INDEX_KEYS],
        str(form.program),
    )
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
    sizes = problem.m, problem.n, problem.k, problem.batches
    return Product(target.name, target.sms, *sizes, digest)


def choose_plan(problem: Problem, target: Target, pins: Pins) -> Plan:
    """The tuned plan, where there is one and nothing is pinned; otherwise the planner's."""
    known = winners() if pins == Pins() else None
    if known and (winner := known.get(product_of(problem, target))):
        try:
            return make_plan(problem, target, winner.pins)
        except PlanError as refusal:  # another release, or another alignment, may rule them out
            log(f"the tuned pins are passed over: {refusal}")
    return make_plan(problem, target, pins)


def winners() -> Winners:
    path = tuning_file()
    return _saved(path) | _unsaved[path] if path in _unsaved else _saved(path)


def remember(product: Product, winner: Winner) -> None:
    path = tuning_file()
    try:
        with turn(path), replacing(path) as draft:
            draft.write_text(_encode(winners() | {product: winner}))
        _unsaved.pop(path, None)
    except OSError as error:
        _unsaved.setdefault(path, {})[product] = winner
        warnings.warn(
            f"qgemm could not write {path} ({error.strerror}), so only this process will use the "
            "tuned plan; QGEMM_TUNING_FILE names another place",
            stacklevel=5,
        )


def _saved(path: Path) -> Winners:
    try:
        status = os.stat(path)
    except OSError:
        return {}
    return _load(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=1)
def _load(path: Path, revision: tuple[int, ...]) -> Winners:
    try:
        return _decode(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise PlanError(
            f"{path} is not a usable qgemm tuning file: {error}; delete it, or name another in "
            "QGEMM_TUNING_FILE"
        ) from error


def _encode(known: Winners) -> str:
    entries = [
        product._asdict()
        | {"pins": {name: v for name, v in vars(pins).items() if v is not None}, "us": us}
        for product, (pins, us) in sorted(known.items())
    ]
    lines = ",\n".join(map(json.dumps, entries))
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [\n{lines}\n]}}\n'


def _decode(document: Any) -> Winners:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"')
    if (version := _field(document, "version", int)) != VERSION:
        raise ValueError(f"its format version is {version}, and this qgemm reads {VERSION}")
    return {
        Product(*(_field(entry, *named) for named in Product.__annotations__.items())): Winner(
            Pins.parse(_field(entry, "pins", dict)), _field(entry, "us", float)
        )
        for entry in _field(document, "entries", list)
    }


def _field(holder: Any, name: str, kind: type) -> Any:
    value = holder.get(name) if isinstance(holder, dict) else None
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise ValueError(f'"{name}" is {value!r:.60}, where it needs {kind.__name__}')
    return value
