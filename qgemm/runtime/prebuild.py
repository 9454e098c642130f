"""Fills the cache with many kernels at once."""

from collections.abc import Iterable, Iterator

from qgemm.planner.config.kernel import KernelConfig
from qgemm.runtime import cache
from qgemm.runtime.compiler import Binary
from qgemm.runtime.workers import Failure, run_jobs, usable_cores

_COMPILE_SECONDS = 600


def _compile(config: KernelConfig) -> Iterator[Binary]:
    yield cache.binary_for(config)


def prebuild(
    configs: Iterable[KernelConfig], processes: int | None = None
) -> dict[KernelConfig, Failure]:
    """Compiles those that the cache lacks, with a progress bar. Returns those that failed."""
    from tqdm import tqdm

    missing = [config for config in dict.fromkeys(configs) if not cache.holds(config)]
    failures = {}
    built = run_jobs(_compile, missing, processes or usable_cores(), _COMPILE_SECONDS)
    for config, outcome in tqdm(
        built, "compiling", len(missing), leave=False, unit="kernel", disable=not missing
    ):
        if isinstance(outcome, Failure):
            failures[config] = outcome
        elif not cache.holds(config):  # the folder cannot be written
            cache.keep(config, outcome)
    return failures
