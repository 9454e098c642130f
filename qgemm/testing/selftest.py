"""`qgemm selftest`: a kernel of each family on the local GPU, against the reference."""

from collections.abc import Iterator, Sequence
from functools import partial

import qgemm
from qgemm.planner.config.kernel import GRID_SCHEDULERS
from qgemm.runtime.workers import Failure, run_jobs
from qgemm.testing.cases import USUAL, Reach, Subject
from qgemm.testing.families import Family
from qgemm.testing.judge import Trial
from qgemm.testing.session import Report, Session, build_families

_CASES = 4
_SEVERAL_WAVES = Reach(4096, 4096, 256)  # for schedulers that cannot be held to a few SMs


def _faults(family: Family, device: str) -> Iterator[str | None]:
    if not isinstance(family, Subject):
        yield family.fault(device)
        return
    first = family.case(0, _SEVERAL_WAVES if family.plan.scheduler in GRID_SCHEDULERS else USUAL)
    for case in (first, *map(family.case, range(1, _CASES))):
        fault = Trial(case, device).fault()
        yield fault and f"{fault} ({case})"


def _check(device: str, family: Family) -> Iterator[Failure | None]:
    fault = next(filter(None, _faults(family, device)), None)
    yield Failure(fault) if fault else None


def _kernel(family: Family) -> str:
    return str(family.plan.tiling) if isinstance(family, Subject) else ""


def run_checks(built: Sequence[Family], device: str, seconds: float, report: Report) -> None:
    """One at a time, so that a kernel that hangs or faults is the only one blamed."""
    for family, failure in run_jobs(partial(_check, device), built, 1, seconds):
        if failure:
            pins = f"pins {dict(family.pins)}\n" if isinstance(family, Subject) else ""
            again = f"to run it alone: qgemm selftest {family.name}"
            report.fail(family.name, failure, pins + again)
        else:
            report.add("passed", family.name, _kernel(family))


def run_selftest(
    target: str | None, patterns: Sequence[str], seconds: float, processes: int | None
) -> bool:
    session, report = Session.begin(target)
    built = build_families(session.target, patterns, processes, report)
    if session.why_nothing_runs is None:
        run_checks(built, "cuda", seconds, report)
        return report.close()
    for family in built:
        if isinstance(family, Subject):
            spills = qgemm.compile(family.plan).resources.spill_bytes
            remark = f"; spills {spills} bytes" if spills else ""
            report.add("compiled", family.name, _kernel(family) + remark)
        else:
            report.add("skipped", family.name, "it is compiled when it first runs")
    return report.close(f"Nothing ran: {session.why_nothing_runs}.")
