"""`qgemm report`: the selftest and the benchmark, into one file of text to send."""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from qgemm.cli.values import TARGET_NAMES, count
from qgemm.errors import Error
from qgemm.runtime.workers import python_environment
from qgemm.testing.families import families
from qgemm.testing.session import Session
from qgemm.values import suggestion

_TIMED = ("dense", "skinny", "swiglu", "fp8", "narrow", "block_scaled", "masked", "moe")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", type=Path, default=Path("qgemm-report.txt"), help="default: %(default)s")
    add("--check", nargs="+", default=[], metavar="NAME", help="as selftest takes; default: all")
    add("--time", nargs="*", default=_TIMED, metavar="NAME", help=f"default: {' '.join(_TIMED)}")
    add("--target", help=f"{TARGET_NAMES}; by default the local GPU. For another, nothing runs")
    add("--timeout", type=count, default=3600, metavar="SECONDS", help="for each step; 3600")
    parser.set_defaults(run=_report)


def _report(options: argparse.Namespace) -> bool:
    from qgemm.bench.families import FAMILIES, family_of

    session = Session.open(options.target)
    families(session.target, options.check)  # a wrong name fails now, not an hour from now
    for name in options.time:
        if family_of(name) not in FAMILIES:
            raise Error(f"{name!r} is not among {', '.join(FAMILIES)}{suggestion(name, FAMILIES)}")
    steps = [["selftest", "--target", session.target, *options.check]]
    steps += [["bench", name] for name in options.time if not session.why_nothing_runs]
    with options.file.open("w", encoding="utf-8", buffering=1) as file:

        def write(text: str) -> None:
            file.write(text)
            print(text, end="", flush=True)

        faults = {shlex.join(step): run_step(step, options.timeout, write) for step in steps}
        write("Summary\n")
        for step, fault in faults.items():
            success = "only compiled" if session.why_nothing_runs else "passed"
            write(f"  qgemm {step}: {f'FAILED, {fault}' if fault else success}\n")
        if session.why_nothing_runs:
            write(f"  Nothing ran or was timed: {session.why_nothing_runs}.\n")
    print(f"\nWrote {options.file}. Nothing was sent; read it, and attach it to an issue.")
    return not any(faults.values())


def run_step(arguments: Sequence[str], seconds: float, write: Callable[[str], None]) -> str | None:
    """Why a command failed, if it did. It has a process of its own, which a kernel may break."""
    write(f"$ qgemm {shlex.join(arguments)}\n")
    deadline = time.monotonic() + seconds
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "qgemm", *arguments],
        env=python_environment() | {"PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        process_group=0,
    )

    def end_with_its_workers() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(seconds, end_with_its_workers)
    timer.start()
    with process:
        try:
            for line in process.stdout or ():
                write(line)
            status = process.wait()
        except BaseException:
            end_with_its_workers()
            raise
        finally:
            timer.cancel()
    write("\n")
    if status and time.monotonic() >= deadline:
        return f"timed out after {seconds:g} s"
    return f"with exit status {status}" if status else None
