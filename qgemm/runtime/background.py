"""Hands kernels to a compile server, which fills the cache while this process goes on.

Nothing comes back but the cache's entries. A worker holds an entry's lock only while it compiles,
so a call waits for a kernel that is under way, and compiles one that is still in the queue.
"""

import contextlib
import itertools
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from qgemm.environment import cache_directory, compile_jobs, log, logs
from qgemm.planner.cost.grid import Workload
from qgemm.planner.portfolio import PortfolioKey
from qgemm.planner.token_counts import fastest
from qgemm.runtime import cache
from qgemm.runtime.compile_server import Job, take_slot
from qgemm.runtime.compiler import Recipe
from qgemm.runtime.portfolios import portfolio_path, share
from qgemm.runtime.workers import python_environment

# Priorities, and what a backward pass adds to them. Those of a portfolio's kernels start at 1.
NEEDED, GUESSED, BACKWARD = 0.0, 0.25, 0.5
IDLE_SECONDS = 20.0
_SERVERS = 2  # on a host; ranks mostly need the same kernels, and share them through the cache
_POLL_SECONDS = 0.5
# Told of no architecture, the DSL would start CUDA to find one. Each recipe names its own.
_WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_ARCH": "sm_90a"}
_SCRIPT = Path(__file__).with_name("compile_server.py")


@dataclass(frozen=True)
class _Planning:
    """A task: the search for a portfolio, and then its kernel for one size."""

    key: PortfolioKey
    work: Workload

    def __call__(self) -> None:
        self.search()
        cache.compile_if_free(*fastest(self.key, self.work))

    def search(self) -> None:
        share(self.key)


class _Client:
    """Its thread starts the server and outlasts it, since the server dies with that thread."""

    def __init__(self) -> None:
        self._lock, self._serials = threading.Lock(), itertools.count()
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._asked: dict[tuple[Path, Workload | None], float] = {}
        self.running = self._broken = False

    def submit(self, task: Callable[[], None], entry: Path, priority: float) -> None:
        """`task` fills `entry`."""
        work, search = (task.work, task.search) if isinstance(task, _Planning) else (None, None)
        entry, folder = entry.absolute(), cache_directory().absolute()
        if self._broken or self._asked.get((entry, work), float("inf")) <= priority:
            return
        if work is None and os.path.exists(entry):
            return
        pickled = pickle.dumps(task), pickle.dumps(search) if search else None
        job = Job(priority, next(self._serials), str(entry), str(folder), *pickled)
        with self._lock:
            self._asked[entry, work] = priority
            self._jobs.put(job)
            if not self.running:
                with contextlib.suppress(RuntimeError):  # Python is exiting, or out of threads
                    threading.Thread(target=self._run, name="qgemm-compile", daemon=True).start()
                    self.running = True

    def _run(self) -> None:
        try:
            while True:
                self._serve_or_wait()
                with self._lock:
                    if self._jobs.empty():
                        self._asked.clear()
                        self.running = False
                        return
        except Exception as error:  # calls compile for themselves, as they can at any time
            self._broken = True
            log(f"compiling in the background has stopped: {error!r}")

    def _serve_or_wait(self) -> None:
        slots = compile_jobs()
        jobs = [self._jobs.get() for _ in range(self._jobs.qsize())]
        jobs = [job for job in jobs if slots and not job.is_done]
        for job in jobs:
            self._jobs.put(job)
        if not jobs:
            return
        slot = take_slot("server", min(slots, _SERVERS))
        if slot is None:
            return time.sleep(_POLL_SECONDS)
        ours, theirs = Pipe()
        with slot, theirs:
            arguments = map(str, (os.getpid(), theirs.fileno(), slots))
            server = subprocess.Popen(
                [sys.executable, "-P", _SCRIPT, *arguments],
                env=python_environment() | _WITHOUT_GPU,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if logs() else subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), slot.fileno()],
                process_group=0,  # a program may survive Ctrl-C
            )
        try:
            self._feed(ours)
        finally:
            server.terminate()
            server.wait()
            ours.close()

    def _feed(self, server: Connection) -> None:
        """Returns once the server has been idle for a while."""
        sent, finished, last_busy = 0, 0, time.monotonic()
        while time.monotonic() - last_busy < IDLE_SECONDS:
            with contextlib.suppress(queue.Empty):
                server.send(tuple(self._jobs.get(timeout=_POLL_SECONDS)))
                sent += 1
            while server.poll():
                finished = server.recv()
            if finished < sent:
                last_busy = time.monotonic()


_client = _Client()


def _start_afresh() -> None:
    global _client
    _client = _Client()


os.register_at_fork(after_in_child=_start_afresh)


def compile_later(recipe: Recipe, priority: float = NEEDED) -> None:
    if compile_jobs():
        _client.submit(partial(cache.compile_if_free, recipe), cache.entry_path(recipe), priority)


def plan_later(key: PortfolioKey, work: Workload, priority: float) -> None:
    """Like `compile_later`, for a kernel that is yet to be chosen."""
    if compile_jobs():
        _client.submit(_Planning(key, work), portfolio_path(key), priority)


def is_compiling() -> bool:
    """Whether this process has lately missed a kernel."""
    return _client.running


def needs_server() -> bool:
    """Whether one is running, or soon will be because the cache is empty."""
    return is_compiling() or cache.is_empty()


def compile_now(recipes: list[Recipe]) -> None:
    """This thread works beside the server, and from the other end."""
    for recipe in recipes[:-1]:
        compile_later(recipe)
    for recipe in reversed(recipes):
        cache.compile_if_free(recipe)
    for recipe in recipes:
        cache.binary_for(recipe)
