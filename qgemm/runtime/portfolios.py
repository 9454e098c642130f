"""Portfolios in the cache's folder, so that only one process searches for each.

A file holds the decisions, and a digest of the kernels that they gave. It is used only if they give
those again, so the cache never changes a plan.
"""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from qgemm.environment import cache_directory, log
from qgemm.frontend.call import Call
from qgemm.lowering.problem import Problem
from qgemm.planner.arch.registry import configure
from qgemm.planner.config.kernel import Candidate, TileConfig
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan
from qgemm.planner.portfolio import PortfolioKey, known_portfolios, portfolio_key, portfolio_of
from qgemm.planner.search import Candidates
from qgemm.planner.target import Target
from qgemm.runtime.cache import release
from qgemm.runtime.files import remove_with_lock, replacing, turn
from qgemm.runtime.problems import Way, fastest_way, ways_to_run
from qgemm.runtime.tuned import choose_plan, is_tuned

_FOLDER = "portfolios-v1"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def portfolio_path(key: PortfolioKey) -> Path:
    return cache_directory() / _FOLDER / f"{release()}-{_digest(key)}.json"


def _encode(entries: Sequence[Candidate]) -> str:
    decisions = [(*entry.config.tiling, entry.trim) for entry in entries]
    return json.dumps({"decisions": decisions, "digest": _digest(list(entries))})


def _decode(text: bytes, key: PortfolioKey) -> list[Candidate] | None:
    stored = json.loads(text)
    entries = [
        Candidate(configure(key.desc, TileConfig.from_lists(tiling), key.target), trim)
        for *tiling, trim in stored["decisions"]
    ]
    return entries if _digest(entries) == stored["digest"] else None


def recall(key: PortfolioKey) -> bool:
    """Whether the planner now has that portfolio, without a search."""
    if key not in known_portfolios:
        with contextlib.suppress(Exception):  # damage shows as many kinds of error
            if entries := _decode(portfolio_path(key).read_bytes(), key):
                known_portfolios.keep(key, Candidates.of(entries))
    return key in known_portfolios


def share(key: PortfolioKey) -> None:
    """Recalls it, or waits for a process that is searching, or else searches and saves it."""
    if recall(key):
        return
    path = portfolio_path(key)
    with turn(path):
        if not recall(key):
            text = _encode(portfolio_of(key).entries)
            try:
                with replacing(path) as draft:
                    draft.write_text(text)
            except OSError as error:
                log(f"could not save a portfolio in {path.parent}: {error}")


def shared_plan(problem: Problem, target: Target) -> Plan:
    """That of `choose_plan`, with no pins."""
    if not is_tuned(problem, target, Pins()):
        share(portfolio_key(problem, target, Pins()))
    return choose_plan(problem, target, Pins())


def shared_problem(call: Call, target: Target) -> Way:
    """That of `choose_problem`, with no pins."""
    return fastest_way(ways_to_run(call, target, Pins()), partial(shared_plan, target=target))


def remove_portfolios(only_stale: bool) -> None:
    for path in (cache_directory() / _FOLDER).glob("*.json"):
        if not (only_stale and path.name.startswith(release())):
            remove_with_lock(path)
