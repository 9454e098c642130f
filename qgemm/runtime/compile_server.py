"""The process that compiles in the background. It imports torch and the DSL once, and forks.

It runs as a script, so that it is tied to its parent before those imports, which take seconds.
"""

import contextlib
import ctypes
import gc
import heapq
import os
import pickle
import signal
import socket
import sys
import tempfile
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

_PR_SET_PDEATHSIG = 1
_NICENESS = 10  # no lower, since a call may come to wait for the kernel
_POLL_SECONDS = 0.02
_JOB_SECONDS = 600


class Job(NamedTuple):
    priority: float  # the least goes first
    serial: int
    entry: str  # the file that it will fill
    cache_directory: str
    task: bytes  # a pickled function
    search: bytes | None  # the part of it that fills the entry, where that is a portfolio

    @property
    def is_done(self) -> bool:
        return self.search is None and os.path.exists(self.entry)


def take_slot(kind: str, count: int) -> socket.socket | None:
    """One of this user's on this host. It is a name for a socket, which any exit gives back."""
    for index in range(count):
        slot = socket.socket(socket.AF_UNIX)
        try:
            slot.bind(f"\0qgemm-{os.getuid()}-{kind}-{index}")
            return slot
        except OSError:
            slot.close()
    return None


def _end_with(parent: int, by: signal.Signals) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(by))
    if os.getppid() != parent:
        os._exit(0)


def _work(task: bytes, cache_directory: str, server: int) -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _end_with(server, signal.SIGKILL)
        signal.alarm(_JOB_SECONDS)
        gc.disable()
        os.environ["QGEMM_CACHE_DIR"] = cache_directory
        pickle.loads(task)()
    finally:  # a call that needs a kernel which failed compiles it again, and sees the error
        os._exit(0)


class _Server:
    def __init__(self, client: Connection, slots: int) -> None:
        self._client, self._slots, self._pid = client, slots, os.getpid()
        self._waiting: list[Job] = []
        self._workers: set[int] = set()
        self._received = 0

    def start_searches(self) -> None:
        """Those of the first jobs. They need no DSL, and take about as long as its import."""
        self._receive()
        for job in heapq.nsmallest(self._slots, self._waiting):
            is_saved = os.path.exists(job.entry)
            if job.search and not is_saved and (slot := take_slot("worker", self._slots)):
                with slot:
                    self._fork(job.search, job)

    def serve(self) -> None:
        """Whenever it runs out of work, it tells the client how many jobs it has had."""
        while True:
            is_busy = self._waiting or self._workers
            if not is_busy:
                self._client.send(self._received)
            self._client.poll(_POLL_SECONDS if is_busy else None)
            self._receive()
            self._workers = {pid for pid in self._workers if not os.waitpid(pid, os.WNOHANG)[0]}
            while self._waiting and (slot := take_slot("worker", self._slots)):
                with slot:
                    job = heapq.heappop(self._waiting)
                    if not job.is_done:
                        self._fork(job.task, job)

    def close(self) -> None:
        for pid in self._workers:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _receive(self) -> None:
        while self._client.poll():
            heapq.heappush(self._waiting, Job(*self._client.recv()))
            self._received += 1

    def _fork(self, task: bytes, job: Job) -> None:
        self._workers.add(os.fork() or _work(task, job.cache_directory, self._pid))


def main() -> None:
    parent, descriptor, slots = map(int, sys.argv[1:])
    for inherited in (signal.SIGTERM, signal.SIGALRM, signal.SIGCHLD):
        signal.signal(inherited, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _end_with(parent, signal.SIGTERM)
    os.nice(_NICENESS)
    gc.disable()
    from qgemm.runtime import cache

    server = _Server(Connection(descriptor), slots)
    with contextlib.suppress(EOFError, OSError):  # `serve` will find that the client has gone
        server.start_searches()
    cache.prepare_to_compile()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # A worker that is killed cannot remove its own files.
    files = tempfile.TemporaryDirectory(prefix="qgemm-")
    ended = contextlib.suppress(EOFError, OSError, SystemExit)
    with ended, files as tempfile.tempdir, contextlib.closing(server):
        server.serve()
    os._exit(0)


if __name__ == "__main__":
    main()
