"""Runs jobs in fresh processes, each step under a time limit.

`multiprocessing` would import the user's script again in each process, which few scripts survive,
and its pools cannot give up on one job that hangs.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_MAX_PROCESSES = 16  # each takes about 1 GiB
_START_SECONDS = 300  # importing torch from a cold network drive
_EXIT_SECONDS = 5
_FRAMES, _REASON_LENGTH = 4, 200
_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # in the DSL's errors


class Failure(NamedTuple):
    """Why a job ended early."""

    reason: str
    traceback: str = ""

    @staticmethod
    def of(error: Exception) -> "Failure":
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        details = "".join(traceback.format_exception(error, limit=-_FRAMES, chain=False))
        return Failure(_COLOUR.sub("", summary)[:_REASON_LENGTH], _COLOUR.sub("", details))


def usable_cores() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_PROCESSES)


def python_environment() -> dict[str, str]:
    """For a process with this one's imports."""
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    return os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}


def python_command(module: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run a module's `main`."""
    command = [sys.executable, "-P", "-c", f"from {module} import main; main()", *arguments]
    return command, python_environment()


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            command, environment = python_command(__name__, str(theirs.fileno()))
            environment["QGEMM_COMPILE_JOBS"] = "0"  # the workers take the cores already
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )

    def begin(self, function: Callable[..., Any], job: Any) -> None:
        self.job = job
        self.allow(_START_SECONDS)
        with contextlib.suppress(OSError):  # `listen` will find that it has died
            self.connection.send((function, job))

    def allow(self, seconds: float) -> None:
        self._seconds, self.deadline = seconds, time.monotonic() + seconds

    def listen(self) -> tuple[str, Any]:
        if not self.connection.poll():
            if time.monotonic() < self.deadline:
                return "silent", None
            return "failed", Failure(f"timed out after {self._seconds:g} s")
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._reap()
            return "failed", Failure(f"its process ended with status {self._process.returncode}")

    def kill(self) -> None:
        self._process.kill()
        self.connection.close()

    def _reap(self) -> None:
        # The driver may hold on to a process whose kernel hangs.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)

    @staticmethod
    def end(*workers: "_Worker") -> None:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker._reap()


def run_jobs(
    function: Callable[[Job], Iterable[Result]], jobs: Iterable[Job], processes: int, seconds: float
) -> Iterator[tuple[Job, Result | Failure]]:
    """Each step that `function` yields for each job, as it comes, with at most `seconds` for one.

    A job that raises, dies or hangs ends with a `Failure`, and takes its process with it, since a
    fault leaves CUDA unusable there.
    """
    waiting, busy, idle = deque(jobs), list[_Worker](), list[_Worker]()
    try:
        while waiting or busy:
            while waiting and len(busy) < processes:
                busy.append(idle.pop() if idle else _Worker())
                busy[-1].begin(function, waiting.popleft())
            patience = min(worker.deadline for worker in busy) - time.monotonic()
            wait([worker.connection for worker in busy], max(patience, 0))
            for worker in list(busy):
                event, value = worker.listen()
                if event in ("started", "step"):
                    worker.allow(seconds)
                elif event == "finished":
                    busy.remove(worker)
                    idle.append(worker)
                elif event == "failed":
                    busy.remove(worker)
                    _Worker.end(worker)
                if event in ("step", "failed"):
                    yield worker.job, value
    finally:
        _Worker.end(*busy, *idle)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends its workers
    with contextlib.suppress(EOFError, ConnectionError), Connection(int(sys.argv[1])) as parent:
        while True:
            function, job = parent.recv()
            parent.send(("started", None))
            try:
                for step in function(job):
                    parent.send(("step", step))
                parent.send(("finished", None))
            except Exception as error:
                parent.send(("failed", Failure.of(error)))
