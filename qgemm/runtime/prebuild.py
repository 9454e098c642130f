"""Fills the cache with many kernels at once."""

from collections.abc import Iterable, Iterator

from qgemm.planner.blueprint import Blueprint
from qgemm.runtime import cache
from qgemm.runtime.compiler import Binary
from qgemm.runtime.workers import Failure, run_jobs, usable_cores

_COMPILE_SECONDS = 600


def _compile(blueprint: Blueprint) -> Iterator[Binary]:
    yield cache.binary_for(blueprint)


def prebuild(
    blueprints: Iterable[Blueprint], processes: int | None = None
) -> dict[Blueprint, Failure]:
    """Compiles those that the cache lacks, with a progress bar. Returns those that failed."""
    from tqdm import tqdm

    missing = [blueprint for blueprint in dict.fromkeys(blueprints) if not cache.holds(blueprint)]
    failures = {}
    built = run_jobs(_compile, missing, processes or usable_cores(), _COMPILE_SECONDS)
    for blueprint, outcome in tqdm(
        built, "compiling", len(missing), leave=False, unit="kernel", disable=not missing
    ):
        if isinstance(outcome, Failure):
            failures[blueprint] = outcome
        elif not cache.holds(blueprint):  # the folder cannot be written
            cache.keep(blueprint, outcome)
    return failures
