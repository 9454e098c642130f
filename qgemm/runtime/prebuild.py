"""Fills the cache with many kernels at once."""

from collections.abc import Iterable, Iterator

from qgemm.runtime import cache
from qgemm.runtime.compiler import Binary, Recipe
from qgemm.runtime.workers import Failure, run_jobs, usable_cores

_COMPILE_SECONDS = 600


def _compile(recipe: Recipe) -> Iterator[Binary]:
    yield cache.binary_for(recipe)


def prebuild(recipes: Iterable[Recipe], processes: int | None = None) -> dict[Recipe, Failure]:
    """Compiles those that the cache lacks, with a progress bar. Returns those that failed."""
    from tqdm import tqdm

    missing = [recipe for recipe in dict.fromkeys(recipes) if not cache.holds(recipe)]
    failures = {}
    built = run_jobs(_compile, missing, processes or usable_cores(), _COMPILE_SECONDS)
    for recipe, outcome in tqdm(
        built, "compiling", len(missing), leave=False, unit="kernel", disable=not missing
    ):
        if isinstance(outcome, Failure):
            failures[recipe] = outcome
        elif not cache.holds(recipe):  # the folder cannot be written
            cache.keep(recipe, outcome)
    return failures
