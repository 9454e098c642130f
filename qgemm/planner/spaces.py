"""Each architecture's legal plans, behind one interface."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from qgemm.backends.sm90 import space as sm90
from qgemm.backends.sm100 import space as sm100
from qgemm.backends.sm120 import space as sm120
from qgemm.frontend.problem import Form
from qgemm.planner.blueprint import Blueprint, Choice
from qgemm.planner.memory import ENOUGH_STAGES
from qgemm.planner.outline import TILE_WIDTHS, complete
from qgemm.planner.target import Target

_SPACES: dict[str, Any] = {"sm90": sm90, "sm100": sm100, "sm120": sm120}

Shape = tuple[tuple[int, int], str]  # a tile and a schedule


def shapes(target: Target) -> list[Shape]:
    heights = _SPACES[target.arch].HEIGHTS
    return [((m, n), name) for name in heights for m in heights[name] for n in TILE_WIDTHS]


def clusters(target: Target) -> tuple[tuple[int, int], ...]:
    """Those that the planner tries unless it is pinned."""
    return _SPACES[target.arch].CLUSTERS


@lru_cache(maxsize=8192)
def design(form: Form, choice: Choice, target: Target) -> Blueprint:
    """Derives a whole blueprint, or says why the choice cannot work."""
    return complete(form, choice, target, _SPACES[target.arch].outline(form, choice, target))


def variants(blueprint: Blueprint, target: Target) -> Iterator[Blueprint]:
    """A blueprint, and the one that trades a stage for wider stores, if that buys any."""
    yield blueprint
    if blueprint.stages > ENOUGH_STAGES:
        fewer = blueprint.choice._replace(stages=blueprint.stages - 1)
        other = design(blueprint.form, fewer, target)
        if other.staging != blueprint.staging:
            yield other
