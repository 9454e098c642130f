"""`qgemm stress repeat`: one launch of each family many times, which must give the same bits."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import qgemm
from qgemm.runtime.device import local_gpu
from qgemm.runtime.workers import Failure, run_jobs
from qgemm.testing.cases import Reach, Subject
from qgemm.testing.families import Family
from qgemm.testing.judge import Trial
from qgemm.testing.samples import bits
from qgemm.testing.session import Session, build_families
from qgemm.tuning.replicas import tensors_in

_ONE_MATRIX, _SEVERAL_MATRICES = Reach(2304, 2304, 768), Reach(1152, 1152, 768)
_LOOK_EVERY = 8  # launches, between looks at the other stream


class Neighbour:
    """Keeps a quarter of the SMs busy from another stream, as communication would."""

    _IN_FLIGHT = 2  # products of a few milliseconds each

    def __init__(self) -> None:
        x = torch.zeros(4096, 8192, dtype=torch.bfloat16, device="cuda")
        tensors = {"a": x, "b": x.mT, "out": x.new_empty(4096, 4096)}
        plan = qgemm.plan(qgemm.Spec(), tensors, max_sms=max(local_gpu().sms // 4, 2))
        self._launch = partial(qgemm.matmul, qgemm.Spec(), tensors, plan=plan)
        self._launch()
        torch.cuda.synchronize()
        self._stream = torch.cuda.Stream()
        self._pending: deque[torch.cuda.Event] = deque()

    def stay_busy(self) -> None:
        while self._pending and self._pending[0].query():
            self._pending.popleft()
        for _ in range(self._IN_FLIGHT - len(self._pending)):
            with torch.cuda.stream(self._stream):
                self._launch()
            self._pending.append(self._stream.record_event())

    def outlast_current_stream(self) -> None:
        finished = torch.cuda.current_stream().record_event()
        while not finished.query():
            self.stay_busy()


_neighbour = cache(Neighbour)


class Repeater:
    """Counts on the device, so that launches follow one another closely."""

    def __init__(self, launch: Callable[[], Any], given: Sequence[Tensor]) -> None:
        """`given` are the outputs that the launch is given, as yet unwritten."""
        self._launch = launch
        self._resets = [(bits(out), bits(out).clone()) for out in given]
        self._first = [bits(result).clone() for result in tensors_in(launch())]

    def reset(self) -> None:
        for out, unwritten in self._resets:
            out.copy_(unwritten)

    def changes(self, repeats: int, meanwhile: Callable[[], None] = lambda: None) -> Tensor:
        """How many results differed from the first launch's."""
        count = torch.zeros((), dtype=torch.int64, device=self._first[0].device)
        for repeat in range(repeats):
            if repeat % _LOOK_EVERY == 0:
                meanwhile()
            self.reset()
            results = tensors_in(self._launch())
            for result, first in zip(map(bits, results), self._first, strict=True):
                count += result.ne(first).any()
                if not self._resets:  # the allocator will hand this memory out again
                    result.fill_(-1)
        return count


def prepare(family: Family, device: str) -> tuple[Repeater, str | None]:
    """A launch large enough to fill the GPU, and what is wrong with its result."""
    if not isinstance(family, Subject):
        return Repeater(family.on(device), ()), family.fault(device)
    one_matrix = family.sizes.groups is None or family.template.spec.varlen == "m"
    case = family.case(0, _ONE_MATRIX if one_matrix else _SEVERAL_MATRICES)
    trial = Trial(replace(case, pins=family.pins), device)
    repeater = Repeater(trial.launch, trial.tensors["out"] or ())
    repeater.reset()
    return repeater, trial.fault()


def _repeat(repeats: int, family: Family) -> Iterator[Failure | None]:
    repeater, fault = prepare(family, "cuda")
    alone, neighbour = int(repeater.changes(repeats)), _neighbour()
    crowded = repeater.changes(repeats, neighbour.stay_busy)
    neighbour.outlast_current_stream()
    torch.cuda.synchronize()
    if not fault and (alone or int(crowded)):
        fault = f"{alone} results differed alone, and {int(crowded)} beside another stream"
    yield Failure(fault) if fault else None


def run_repeats(
    patterns: Sequence[str], repeats: int, seconds: float, processes: int | None
) -> bool:
    session, report = Session.begin(None, needs_gpu=True)
    built = build_families(session.target, patterns, None, report)
    for family, failure in run_jobs(partial(_repeat, repeats), built, processes or 1, seconds):
        if failure:
            report.fail(family.name, failure, f"to run it alone: qgemm stress repeat {family.name}")
        else:
            report.add("passed", family.name)
    return report.close(f"Each ran {repeats:,} times alone, and as often beside another stream.")
