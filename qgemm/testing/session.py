"""What the selftest and the stress tools do alike: find the GPU, build kernels, and report."""

import contextlib
import platform
import textwrap
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from typing import NamedTuple

import torch

import qgemm
from qgemm.planner.target import find_target
from qgemm.runtime.device import driver_version, local_gpu, release_text
from qgemm.runtime.prebuild import prebuild
from qgemm.runtime.workers import Failure
from qgemm.testing.cases import Subject
from qgemm.testing.families import Family, families, settled

FAILED = "FAILED"
_PACKAGES = (
    "nvidia-cutlass-dsl", "nvidia-cutlass-dsl-libs-cu12", "nvidia-cutlass-dsl-libs-cu13",
    "apache-tvm-ffi", "cuda-bindings",
)  # fmt: skip


class Session(NamedTuple):
    target: str
    why_nothing_runs: str | None

    @staticmethod
    def open(target: str | None) -> "Session":
        wanted = None if target is None else find_target(target).name
        try:
            local = local_gpu().name
        except qgemm.DeviceError as error:
            return Session(wanted or "h100", str(error))
        other = wanted not in (None, local)
        return Session(wanted or local, f"this GPU is the target {local}" if other else None)

    @staticmethod
    def begin(target: str | None, needs_gpu: bool = False) -> "tuple[Session, Report]":
        """Prints the head of the report."""
        session = Session.open(target)
        if needs_gpu and session.why_nothing_runs:
            raise qgemm.DeviceError(f"this runs kernels, but {session.why_nothing_runs}")
        print(session.describe(), flush=True)
        return session, Report()

    def describe(self) -> str:
        versions = [f"qgemm {qgemm.__version__}", f"Python {platform.python_version()}"]
        versions.append(f"torch {torch.__version__}")  # PyPI's metadata omits the CUDA build
        for package in _PACKAGES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions.append(f"{package} {metadata.version(package)}")
        lines = textwrap.wrap(", ".join(versions), 100, break_on_hyphens=False)
        lines.append(platform.platform())
        if torch.cuda.is_available():
            gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
            lines.append(
                f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, "
                f"{gpu.multi_processor_count} SMs, {gpu.total_memory >> 30} GiB, "
                f"driver for CUDA {release_text(driver_version())}"
            )
        return "\n".join([*lines, f"target {self.target} ({find_target(self.target).arch})", ""])


class Report:
    """A line for each outcome as it comes, and the tracebacks at the end."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._details: list[str] = []

    def add(self, outcome: str, name: str, remark: str = "") -> None:
        self.counts[outcome] += 1
        print(f"{outcome:9}{name:42} {remark}".rstrip(), flush=True)

    def fail(self, name: str, failure: Failure, context: str = "") -> None:
        self.add(FAILED, name, failure.reason)
        if details := "\n".join(filter(None, [context, failure.traceback.rstrip()])):
            self._details.append(f"\n{name}\n{textwrap.indent(details, '  ')}")

    def close(self, ending: str = "") -> bool:
        """Whether nothing failed."""
        totals = ", ".join(f"{count} {outcome}" for outcome, count in sorted(self.counts.items()))
        print(*self._details, f"\n{totals or 'Nothing was checked'}. {ending}".rstrip(), sep="\n")
        return not self.counts[FAILED]


def build_families(
    target: str, patterns: Sequence[str], processes: int | None, report: Report
) -> list[Family]:
    """Those that can now run. The others are reported."""
    planned, chosen = [], families(target, patterns)
    passes = [family for family in chosen if not isinstance(family, Subject)]
    for subject in (family for family in chosen if isinstance(family, Subject)):
        try:
            planned.append(settled(subject))
        except (qgemm.PlanError, qgemm.SpecError) as refusal:
            report.add("refused", subject.name, str(refusal))
    failures = prebuild((subject.plan.config for subject in planned), processes)
    for subject in planned:
        if failure := failures.get(subject.plan.config):
            reason = f"did not compile: {failure.reason}"
            report.fail(subject.name, failure._replace(reason=reason), repr(subject.plan))
    return [*(subject for subject in planned if subject.plan.config not in failures), *passes]
