"""`qgemm stress sanitize`: each family under compute-sanitizer.

Starting under the sanitizer is slow, so one process takes many families, and prints each one's name
ahead of whatever the sanitizer says of it.
"""

import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

import qgemm
from qgemm.frontend.call import INDEX_KEYS
from qgemm.runtime.workers import Failure, python_command
from qgemm.testing.cases import Reach, Subject
from qgemm.testing.families import Family, families, settled
from qgemm.testing.judge import Trial
from qgemm.testing.session import Report, Session, build_families

_SMALL = Reach(400, 400, 400, guard_bytes=0)  # so that a stray access leaves its allocation
_WILD_INDICES = (-(2**31), -5, 0, 3, 90, 333, 2**31 - 1)
_BEGINS, _ENDS = "@ begins ", "@ ends"
_OUT_OF_TIME = "========= timed out"
_CLEAN_SUMMARY = re.compile(r"ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards")
_ROUTINE = re.compile(r"=+ *($|COMPUTE-SANITIZER|\w+ SUMMARY)")
_SHOWN_LINES = 30


def exercise(family: Family, device: str, wrong_offsets: bool) -> str | None:
    if not isinstance(family, Subject):
        return family.fault(device)
    subject = settled(family)
    case = subject.case(0, _SMALL)
    fault = Trial(case, device).fault()
    if wrong_offsets:  # they give unspecified values, but must stay inside the tensors
        tensors, rng = case.tensors(), random.Random(case.seed)
        for name in sorted(tensors.keys() & INDEX_KEYS):
            tensors[name].copy_(torch.tensor(rng.choices(_WILD_INDICES, k=len(tensors[name]))))
        Trial(case, device, tensors).launch()
    return fault


def main() -> None:
    """The process that the sanitizer watches."""
    tool, target, *names = sys.argv[1:]
    for family in families(target, names):
        print(f"{_BEGINS}{family.name}", flush=True)
        fault = exercise(family, "cuda", wrong_offsets=tool == "memcheck")
        torch.cuda.synchronize()
        print(f"========= {fault}\n" * bool(fault) + _ENDS, flush=True)


def read_log(log: str, names: Sequence[str]) -> dict[str, Failure | None]:
    """The verdict on each family that was begun; on the first, if none was."""
    head, *parts = log.split(_BEGINS)
    sections = dict(part.partition("\n")[::2] for part in parts) or {names[0]: ""}
    first, last = next(iter(sections)), next(reversed(sections))
    sections[first] = head + sections[first]
    verdicts: dict[str, Failure | None] = {}
    for name, text in sections.items():
        lines = text.splitlines()
        said = [line for line in lines if line.startswith("====") and not _ROUTINE.match(line)]
        if said:
            verdicts[name] = Failure(said[0].strip("= "), "\n".join(said[:_SHOWN_LINES]))
        elif _ENDS not in text:
            verdicts[name] = Failure("it did not finish", "\n".join(lines[-_SHOWN_LINES:]))
        else:
            verdicts[name] = None
    if not any(verdicts.values()) and not _CLEAN_SUMMARY.search(log):
        verdicts[last] = Failure("the sanitizer gave no clean summary", log[-2000:])
    return verdicts


class Sanitizer:
    def __init__(self, target: str, seconds: float, barriers: int) -> None:
        self._target, self._seconds, self._barriers = target, seconds, barriers
        self.interrupted = threading.Event()

    def check(self, tool: str, names: Sequence[str]) -> dict[str, Failure | None]:
        """A fault ends the process, so the families after it get another, unless time ran out."""
        verdicts: dict[str, Failure | None] = {}
        while left := [name for name in names if name not in verdicts]:
            log = self.watch(tool, left)
            verdicts |= read_log(log, left)
            if _BEGINS not in log or _OUT_OF_TIME in log:
                verdicts |= {n: Failure("it was not reached") for n in left if n not in verdicts}
        return verdicts

    def _options(self, tool: str) -> list[str]:
        options = ["--tool", tool, "--report-api-errors", "no", "--kernel-name", "kns=qgemm"]
        if tool != "memcheck":  # its own count of a kernel's barriers can fall short
            options += ["--num-cuda-barriers", str(self._barriers)]
        # A race does not end the process, so a limit would hide those of later families.
        return options + ["--print-limit", "0"] * (tool == "racecheck")

    def watch(self, tool: str, names: Sequence[str]) -> str:
        command, environment = python_command(__name__, tool, self._target, *names)
        deadline = time.monotonic() + self._seconds
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            process = subprocess.Popen(
                ["compute-sanitizer", *self._options(tool), *command],
                env=environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            while process.poll() is None and time.monotonic() < deadline:
                if self.interrupted.wait(0.1):
                    break
            if unfinished := process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # the sanitizer, and what it watches
                process.wait()
            log.seek(0)
            return log.read() + f"\n{_OUT_OF_TIME} after {self._seconds:g} s\n" * unfinished


def run_sanitizer(
    patterns: Sequence[str],
    tools: Sequence[str],
    seconds: float,
    barriers: int,
    processes: int | None,
) -> bool:
    session, report = Session.begin(None, needs_gpu=True)
    if not shutil.which("compute-sanitizer"):
        raise qgemm.Error("compute-sanitizer, of the CUDA toolkit, needs to be on PATH")
    names = [family.name for family in build_families(session.target, patterns, None, report)]
    sanitizer = Sanitizer(session.target, seconds, barriers)
    shares = max((processes or 0) // len(tools), 1)
    with ThreadPoolExecutor(len(tools) * shares) as threads, contextlib.ExitStack() as on_exit:
        on_exit.callback(sanitizer.interrupted.set)
        started = {
            threads.submit(sanitizer.check, tool, names[i::shares]): tool
            for tool in tools
            for i in range(shares)
        }
        for share in as_completed(started):
            _report(started[share], share.result(), report)
    return report.close()


def _report(tool: str, verdicts: dict[str, Failure | None], report: Report) -> None:
    for name, failure in verdicts.items():
        if failure:
            again = f"to run it alone: qgemm stress sanitize --tool {tool} {name}"
            report.fail(f"{tool} {name}", failure, again)
        else:
            report.add("clean", f"{tool} {name}")
