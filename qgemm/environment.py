"""The environment variables that qgemm reads. Each is read when it is needed."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qgemm.errors import Error

_MOST_JOBS = 12


def _enabled(name: str) -> bool:
    return os.environ.get(name, "0") not in ("", "0")


def checks_indices() -> bool:
    return _enabled("QGEMM_CHECK")


def logs() -> bool:
    return _enabled("QGEMM_LOG")


def log(message: str) -> None:
    if logs():
        print(f"qgemm: {message}", file=sys.stderr, flush=True)


def compile_jobs() -> int:
    """The most kernels that compile in the background at once, on the whole host."""
    chosen = os.environ.get("QGEMM_COMPILE_JOBS", "").strip()
    if chosen and not chosen.isdecimal():
        raise Error(f"QGEMM_COMPILE_JOBS is {chosen!r}; it needs to be a whole number, 0 or more")
    cores = len(os.sched_getaffinity(0))
    return int(chosen) if chosen else min(max(cores * 3 // 4, 1), _MOST_JOBS)


@contextmanager
def no_background_jobs() -> Iterator[None]:
    """For timing. It holds for the processes that start meanwhile too."""
    before = os.environ.get("QGEMM_COMPILE_JOBS", "")
    os.environ["QGEMM_COMPILE_JOBS"] = "0"
    try:
        yield
    finally:
        os.environ["QGEMM_COMPILE_JOBS"] = before


def cache_directory() -> Path:
    if chosen := os.environ.get("QGEMM_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "qgemm"


def tuning_file() -> Path:
    chosen = os.environ.get("QGEMM_TUNING_FILE")
    return Path(chosen).expanduser() if chosen else cache_directory() / "tuning.json"
