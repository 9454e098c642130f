"""`qgemm stress fuzz`: random kernels, each on random cases, against the reference."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

import qgemm
from qgemm.runtime.cache import entry_path
from qgemm.runtime.workers import Failure, run_jobs, usable_cores
from qgemm.testing.cases import Subject
from qgemm.testing.draw import draw_subject
from qgemm.testing.judge import Trial
from qgemm.testing.session import Session
from qgemm.testing.template import Wanted


class Begun(NamedTuple):
    """Sent ahead, so that a hang or a crash can be traced to its case."""

    number: int
    description: str


class Judged(NamedTuple):
    kernel: str
    fault: str | None


def describe(subject: Subject) -> str:
    template, plain = subject.template, qgemm.Spec()
    fields = [f"{n}={v!r}" for n, v in vars(template.spec).items() if v != getattr(plain, n)]
    desc = subject.plan.problem.desc
    arguments = [
        f"{name}: {value.dtype} {value.layout}" if isinstance(value, Wanted) else f"{name}={value}"
        for name, value in template.arguments.items()
        if name in desc.storage or not isinstance(value, Wanted)
    ]
    styles = [f"{n} {s}" for n, s in subject.styles.items() if s != "padded" and n in desc.storage]
    rest = ", ".join([f"outputs {subject.outputs}", *arguments, *sorted(template.extras), *styles])
    product = f"{template.a} by {template.b}, Spec({', '.join(fields)})"
    return f"{product}\n{rest}\npins {dict(subject.pins)}"


def fuzz_kernel(
    target: str, device: str, compiles: bool, numbers: Sequence[int], seed: int
) -> Iterator[Begun | Judged]:
    subject = draw_subject(seed, target)
    description = describe(subject)
    if compiles:
        yield Begun(numbers[0], f"{description}\nwhile compiling")
        qgemm.compile(subject.plan)
    for number in numbers:
        case = subject.case(number)
        yield Begun(number, f"{description}\n{case}")
        trial = Trial(case, device)
        yield Judged(entry_path(trial.plan.config).stem, trial.fault())


def run_fuzzer(
    target: str | None,
    seeds: Sequence[int],
    numbers: Sequence[int],
    seconds: float,
    processes: int | None,
) -> bool:
    start, (session, report) = time.monotonic(), Session.begin(target)
    device = "cpu" if session.why_nothing_runs else "cuda"
    work = partial(fuzz_kernel, session.target, device, True, numbers)
    current = dict.fromkeys(seeds, Begun(numbers[0], "while drawing the kernel"))
    kernels: Counter[str] = Counter()
    failed: dict[int, list[int]] = {}

    def command(seed: int) -> str:
        return f"qgemm stress fuzz --target {session.target} --seed {seed} --kernels 1 --case"

    with tqdm(total=len(seeds) * len(numbers), unit="case", leave=False, disable=None) as bar:
        for seed, step in run_jobs(work, seeds, processes or usable_cores(), seconds):
            if isinstance(step, Begun):
                current[seed] = step
                continue
            if isinstance(step, Judged):
                kernels[step.kernel] += 1
                bar.update()
            if failure := step if isinstance(step, Failure) else step.fault and Failure(step.fault):
                number, description = current[seed]
                if seed not in failed:
                    context = f"{description}\n{command(seed)} {number}"
                    report.fail(f"kernel {seed}, case {number}", failure, context)
                failed.setdefault(seed, []).append(number)
    for seed, (_, *later) in sorted(failed.items()):
        if later:
            print(f"also failed: {command(seed)} N, for N in {', '.join(map(str, later))}")
    outcome = "kernels passed" if device == "cuda" else "kernels drawn"
    report.counts[outcome] = len(seeds) - len(failed)
    ending = (
        f"{kernels.total():,} cases over {len(kernels):,} distinct kernels in "
        f"{time.monotonic() - start:.0f} s; {sum(map(len, failed.values())):,} failed."
    )
    if session.why_nothing_runs:
        ending += f"\nNo kernel ran: {session.why_nothing_runs}. They were only compiled."
    return report.close(ending)
