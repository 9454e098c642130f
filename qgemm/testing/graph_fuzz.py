"""`qgemm stress graphs`: random programs through the compile backend, against eager torch."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from qgemm.runtime.workers import Failure, run_jobs, usable_cores
from qgemm.testing.graphs import Program, draw_program
from qgemm.testing.session import Session

_EAGER_ERRORS = 4  # the backend may be this many times as far from float64 as eager torch is
_ROUNDINGS = 8  # more, each as large as the last place of the least precise dtype
_FEW_ELEMENTS, _OTHER_DRAWS = 8, 8


class Verdict(NamedTuple):
    fused: int  # products
    fault: str | None


def _results(program: Program, function: Any, tensors: list[Tensor]) -> dict[str, Tensor]:
    """Its outputs, its inputs afterwards, and their gradients."""
    tensors = [
        x.clone().requires_grad_(program.trains and wanted.trains and not wanted.dtype)
        for x, wanted in zip(tensors, program.inputs, strict=True)
    ]
    with torch.autocast(tensors[0].device.type, torch.bfloat16, program.autocast):
        outputs = function(*tensors)
    found = {f"output {i}": y.detach() for i, y in enumerate(outputs)}
    found |= {f"p{i}": x.detach() for i, x in enumerate(tensors)}
    if tracked := [y for y in outputs if y.requires_grad]:
        weights = [torch.arange(y.numel()).cos().to(y).reshape(y.shape) for y in tracked]
        torch.autograd.backward(tracked, weights)
    return found | {f"p{i}.grad": x.grad for i, x in enumerate(tensors) if x.grad is not None}


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    strides = [
        stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
    ]
    return tensor.dtype, tuple(tensor.shape), strides


def _exact(program: Program, tensors: list[Tensor]) -> dict[str, Tensor]:
    doubles = [x.double() if x.is_floating_point() else x for x in tensors]
    return _results(program, program.function(torch.float64), doubles)


def _eager_error(program: Program, tensors: list[Tensor], name: str) -> Tensor:
    eager = _results(program, program.function(), tensors)
    return (eager[name].double() - _exact(program, tensors)[name]).norm()


def _faults(program: Program, compiled: Any, draw: Callable[[int], list[Tensor]]) -> Iterator[str]:
    tensors = draw(0)
    ours, eager = (_results(program, f, tensors) for f in (compiled, program.function()))
    exact = _exact(program, tensors)
    least = torch.bfloat16 if program.autocast else program.dtype
    place = torch.finfo(
        torch.float16 if least == torch.float32 and tensors[0].is_cuda else least
    ).eps
    for name, right in exact.items():
        if name not in ours:
            yield f"{name} is missing"
        elif _layout(ours[name]) != _layout(eager[name]):
            yield f"{name} is {_layout(ours[name])}, and in eager mode {_layout(eager[name])}"
        elif eager[name].isfinite().all():
            right = right.double()
            error, usual = ((x[name].double() - right).norm() for x in (ours, eager))
            slack = _ROUNDINGS * place * (right.norm() + 1)
            if right.numel() <= _FEW_ELEMENTS and error > _EAGER_ERRORS * usual + slack:
                # The error of one long sum varies tenfold with the data, so eager may be lucky.
                others = (_eager_error(program, draw(1 + i), name) for i in range(_OTHER_DRAWS))
                usual = max(usual, *others)
            if not error <= _EAGER_ERRORS * usual + slack:
                yield f"{name} is {error:.3g} from float64, and in eager mode {usual:.3g}"


def judge_program(seed: int, device: str, generates_code: bool) -> Verdict:
    """Every product that can be fused is, whatever it costs."""
    from qgemm.torch.backend.inductor import Backend

    program, outcomes = draw_program(seed, exact=device == "cpu"), list[Any]()
    backend = Backend(always=True, generates_code=generates_code, on_outcomes=outcomes.extend)
    torch.compiler.reset()
    dynamic = program.dynamic and (seed % 2 == 1 or None)  # all sizes, or those that change
    compiled = torch.compile(program.function(), backend=backend, fullgraph=True, dynamic=dynamic)

    def draw(resized: bool, attempt: int) -> list[Tensor]:
        return [x.to(device) for x in program.tensors(seed + attempt, resized)]

    fault = None
    for resized in (False, True)[: 1 + program.dynamic]:
        fault = fault or next(_faults(program, compiled, partial(draw, resized)), None)
    return Verdict(sum(outcome.operations is not None for outcome in outcomes), fault)


def _job(device: str, code_every: int, seed: int) -> Iterator[Verdict]:
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    yield judge_program(seed, device, generates_code=seed % code_every == 0)


def run_graph_fuzzer(
    seeds: Sequence[int], code_every: int, seconds: float, processes: int | None
) -> bool:
    start, (session, report) = time.monotonic(), Session.begin(None)
    device, fused = "cpu" if session.why_nothing_runs else "cuda", 0
    jobs = run_jobs(partial(_job, device, code_every), seeds, processes or usable_cores(), seconds)
    for seed, step in tqdm(jobs, total=len(seeds), unit="program", leave=False, disable=None):
        if failure := step if isinstance(step, Failure) else step.fault and Failure(step.fault):
            command = f"qgemm stress graphs --seed {seed} --programs 1 --code-every {code_every}"
            report.fail(
                f"program {seed}", failure, f"{draw_program(seed, device == 'cpu')}\n{command}"
            )
        else:
            report.counts["programs passed"] += 1
            fused += step.fused
    ending = f"{fused:,} products were fused, in {time.monotonic() - start:.0f} s."
    if session.why_nothing_runs:
        ending += f"\nNo kernel ran: {session.why_nothing_runs}. The reference ran in their place."
    return report.close(ending)
