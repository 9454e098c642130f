"""Decides what to compile in the background. Plans never depend on it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from torch import Tensor

from qgemm.environment import compile_jobs, log
from qgemm.frontend.call import Call
from qgemm.lowering.problem import Problem
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan
from qgemm.planner.portfolio import portfolio_key
from qgemm.planner.search import workload
from qgemm.planner.target import Target
from qgemm.planner.token_counts import distances, token_sizes
from qgemm.runtime import device
from qgemm.runtime.background import (
    BACKWARD,
    GUESSED,
    NEEDED,
    compile_later,
    needs_server,
    plan_later,
)
from qgemm.runtime.compiler import PassRecipe
from qgemm.runtime.portfolios import recall, shared_plan, shared_problem
from qgemm.runtime.problems import fit_plan
from qgemm.runtime.rehearsal import Rehearsal, copying_kernels
from qgemm.runtime.tuned import is_tuned
from qgemm.values import BoundedCache

_counts: BoundedCache[set[int]] = BoundedCache()  # the token counts of a layer's first use
_varying: BoundedCache[bool] = BoundedCache()  # the layers that have had others since
_rehearsed: BoundedCache[bool] = BoundedCache()
_lateness = ContextVar("lateness", default=0.0)


def _layer_and_tokens(problem: Problem, target: Target) -> tuple[Hashable, int]:
    sizes = token_sizes(problem)
    fixed = [None if size in sizes else getattr(problem, size) for size in "mnk"]
    layer = problem.desc, problem.spec.batch_invariant, target, problem.batches, *fixed
    return layer, getattr(problem, sizes[0])


def note_token_count(problem: Problem, target: Target) -> None:
    """A layer that meets a second token count will meet more, most likely near this one."""
    if not compile_jobs():
        return
    layer, tokens = _layer_and_tokens(problem, target)
    if layer in _varying or tokens in (_counts.get(layer) or _counts.keep(layer, {tokens})):
        return
    _varying.keep(layer, True)
    for config, distance in distances(problem, target).items():
        compile_later(config, distance)


@contextmanager
def backward_pass() -> Iterator[None]:
    """Within a rehearsal. Its kernels can wait until every layer has those of its forward pass."""
    token = _lateness.set(BACKWARD)
    try:
        yield
    finally:
        _lateness.reset(token)


def _expect_pass(priority: float, recipe: PassRecipe) -> None:
    compile_later(recipe, priority + _lateness.get())


def _expect(target: Target, priority: float, call: Call, plan: Plan | None) -> None:
    problem, placed = shared_problem(call, target)
    if problem.m and problem.n and problem.batches:
        if priority == NEEDED:  # the sizes of one use, such as a last, short chunk, count as one
            layer, tokens = _layer_and_tokens(problem, target)
            _counts.keep(layer, {tokens, *_counts.get(layer, ())})
        priority += _lateness.get()
        if plan:
            plan, placed = fit_plan(plan, call, target)
            compile_later(plan.config, priority)
        else:
            _expect_planned(problem, target, priority)
        for recipe in copying_kernels(call, placed, target):
            compile_later(recipe, priority)


def _expect_planned(problem: Problem, target: Target, priority: float) -> None:
    """A search takes a quarter as long as compiling, so a server does both if it must run."""
    key = portfolio_key(problem, target, Pins())
    is_known = is_tuned(problem, target, Pins()) or recall(key)
    if not is_known and needs_server():
        plan_later(key, workload(problem), priority)
    else:
        compile_later(shared_plan(problem, target).config, priority)


def gpu_under(tensor: Tensor) -> Target | None:
    return device.target_of(tensor.device.index) if tensor.is_cuda else None


def compile_ahead(
    layer: Hashable, tensor: Tensor, rehearse: Callable[[], object], guess: bool = False
) -> None:
    """Once for a layer, starts on the kernels that `rehearse` launches on its meta tensors."""
    if layer in _rehearsed or not compile_jobs() or not (target := gpu_under(tensor)):
        return
    _rehearsed.keep(layer, True)
    priority = GUESSED if guess else NEEDED
    on_pass = partial(_expect_pass, priority)
    try:
        with Rehearsal(target, partial(_expect, target, priority), on_pass).running():
            rehearse()
    except Exception as error:  # if it matters, the real call will raise it
        log(f"could not look ahead for kernels: {error!r}")
