"""The tuning file: the pins that won for each product that has been timed."""

import os
import warnings
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from qgemm.environment import log, tuning_file
from qgemm.errors import PlanError
from qgemm.lowering.problem import Problem
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan, make_plan
from qgemm.planner.target import Target
from qgemm.runtime.files import replacing, turn
from qgemm.serialization.tuning import Product, Winner, Winners, decode, digest, encode

_unsaved: dict[Path, Winners] = {}  # those of this process that their file could not take
_plan = lru_cache(maxsize=4096)(make_plan)  # equal layers plan once


def product_of(problem: Problem, target: Target) -> Product:
    sizes = problem.m, problem.n, problem.k, problem.batches
    return Product(target.name, target.sms, *sizes, digest(problem))


def choose_plan(problem: Problem, target: Target, pins: Pins) -> Plan:
    """The tuned plan, where there is one and nothing is pinned; otherwise the planner's."""
    if winner := _winner(problem, target, pins):
        try:
            return _plan(problem, target, winner.pins)
        except PlanError as refusal:  # another release, or another alignment, may rule them out
            log(f"the tuned pins are passed over: {refusal}")
    return _plan(problem, target, pins)


def is_tuned(problem: Problem, target: Target, pins: Pins) -> bool:
    return _winner(problem, target, pins) is not None


def _winner(problem: Problem, target: Target, pins: Pins) -> Winner | None:
    known = winners() if pins == Pins() else None
    return known.get(product_of(problem, target)) if known else None


def winners() -> Winners:
    path = tuning_file()
    return _saved(path) | _unsaved[path] if path in _unsaved else _saved(path)


def remember(product: Product, winner: Winner) -> None:
    # The digest already says which scales are tiled, and an older release would refuse the pin.
    path, winner = tuning_file(), winner._replace(pins=replace(winner.pins, tiled_scales=None))
    try:
        with turn(path), replacing(path) as draft:
            draft.write_text(encode(winners() | {product: winner}))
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
        return decode(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        raise PlanError(
            f"{path} is not a usable qgemm tuning file: {error}; delete it, or name another in "
            "QGEMM_TUNING_FILE"
        ) from error
