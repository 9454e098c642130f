"""Compiles the kernels of a run in parallel, before anything is timed."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import qgemm
from qgemm.bench.cases import BenchCase
from qgemm.bench.families import select_cases
from qgemm.planner.config.kernel import KernelConfig
from qgemm.runtime.prebuild import prebuild
from qgemm.runtime.workers import run_jobs, usable_cores

_PEER_SECONDS = 120


def _configs(cases: Sequence[BenchCase]) -> Iterator[KernelConfig]:
    for case in cases:
        with contextlib.suppress(qgemm.Error):
            if case.spec is not None:
                yield qgemm.plan(case.spec, case.select(case.make())).config


def _compile_deep_gemm(name: str) -> Iterator[None]:
    """It compiles at a first call, into a cache on disk."""
    (case,) = select_cases([name])
    case.peers["deep_gemm"](case.make())
    yield None


def prepare(cases: Sequence[BenchCase]) -> None:
    """What fails here fails again when its case runs, and is reported then."""
    names = [case.name for case in cases if "deep_gemm" in case.peers]
    with ThreadPoolExecutor(1) as thread:
        if len(names) > 1:
            jobs = run_jobs(_compile_deep_gemm, names, usable_cores(), _PEER_SECONDS)
            thread.submit(lambda: list(jobs))
        prebuild(_configs(cases))
