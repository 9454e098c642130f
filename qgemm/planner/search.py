"""Enumerates the legal blueprints of a problem, and ranks them."""

from collections import Counter
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from qgemm.backends.sm90 import space
from qgemm.errors import PlanError
from qgemm.frontend.problem import Form, Problem
from qgemm.planner.blueprint import SCHEDULERS, SCHEDULES, Blueprint, Choice
from qgemm.planner.cost import Array, Traits, Workload, forecast
from qgemm.planner.target import Target
from qgemm.values import suggestion

# The token counts that a portfolio must serve: every size of a decode step, then of a batch.
_LADDER = np.array([[16, 32, 64, 128, 192, *range(256, 4096, 256), *range(4096, 16385, 1024)]])
# A symmetric result is as wide as a layer, not as a batch.
_WIDTHS = np.array([[factor << power for power in range(7, 13) for factor in (2, 3)]])
_NARROWEST_USEFUL = 64
_INVARIANT_SHAPE = ((128, 128), "pingpong")


@dataclass(frozen=True)
class Pins:
    tile: tuple[int, int] | None = None
    cluster: tuple[int, int] | None = None
    stages: int | None = None
    schedule: str | None = None
    scheduler: str | None = None
    split_k: int | None = None
    swizzle: int | None = None
    max_sms: int | None = None

    @staticmethod
    def parse(pins: dict[str, Any]) -> "Pins":
        names = [field.name for field in fields(Pins)]
        for name in pins:
            if name not in names:
                raise PlanError(
                    f"{name!r} is not a pin (they are {', '.join(names)}){suggestion(name, names)}"
                )
        return Pins(**{n: _checked(n, value) for n, value in pins.items() if value is not None})

    def __str__(self) -> str:
        return ", ".join(f"{name}={v!r}" for name, v in vars(self).items() if v is not None)


def _checked(name: str, value: Any) -> Any:
    def positive(number: object) -> bool:
        return type(number) is int and 0 < number < 2**31

    if name in ("tile", "cluster"):
        if not (isinstance(value, tuple | list) and len(value) == 2 and all(map(positive, value))):
            raise PlanError(f"{name} is {value!r}; it needs two positive integers, (m, n)")
        return tuple(value)
    if choices := {"schedule": SCHEDULES, "scheduler": SCHEDULERS}.get(name):
        if not isinstance(value, str) or value not in choices:
            raise PlanError(f"{name} is {value!r}; it needs to be one of {choices}")
    elif not positive(value):
        raise PlanError(f"{name} is {value!r}; it needs a positive integer")
    elif name == "split_k" and value != 1:
        raise PlanError(f"split_k is {value}, but splitting K is not built yet; it needs to be 1")
    return value


class Field(NamedTuple):
    """Blueprints that compete, with what the cost model needs of them."""

    blueprints: tuple[Blueprint, ...]
    traits: Traits

    @staticmethod
    def of(blueprints: list[Blueprint]) -> "Field":
        return Field(tuple(blueprints), Traits.of(blueprints))


def usable_sms(target: Target, pins: Pins) -> int:
    return min(pins.max_sms or target.sms, target.sms)


def _has_split_lines(problem: Problem) -> bool:
    """Whether K-major rows, taken to be compact, start in the middle of L2's lines."""
    a, b = problem.form.storages[:2]
    k_major = a.order == "row" or b.order == "col"
    return k_major and problem.k * problem.form.arithmetic.staged_bytes % space.LINE_BYTES != 0


def workload(problem: Problem) -> Workload:
    m, n, k = map(float, (problem.m, problem.n, problem.k))
    return Workload(m, n, k, problem.batches, _has_split_lines(problem), problem.expected_rows)


def needs_fixed_tile(problem: Problem) -> bool:
    """A row reduction's order of summation follows the tile, which must then not follow m."""
    reduces_rows = any(output.axis == 1 for output in problem.form.program.outputs)
    return problem.spec.batch_invariant and reduces_rows


@lru_cache(maxsize=256)
def legal_field(form: Form, target: Target, pins: Pins, fixed_tile: bool) -> Field:
    """Every blueprint that honours the pins."""
    if pins.max_sms and pins.scheduler == "one_tile":
        raise PlanError(
            "max_sms cannot hold scheduler='one_tile', which launches a CTA for every tile; "
            "use 'static' or 'dynamic'"
        )
    # Only a ragged K makes tiles unequal, and only unequal tiles repay an atomic counter.
    scheduler = pins.scheduler or ("dynamic" if form.varlen == "k" else "static")
    shapes = [_INVARIANT_SHAPE] if fixed_tile else list(space.shapes())
    if pins.tile:
        shapes = [shape for shape in space.shapes() if shape[0] == pins.tile]
    shapes = [shape for shape in shapes if pins.schedule in (None, shape[1])]
    if not shapes:  # let the design say what is wrong with the pins
        schedules = [pins.schedule] if pins.schedule else SCHEDULES
        shapes = [(pins.tile or _INVARIANT_SHAPE[0], schedule) for schedule in schedules]

    legal: list[Blueprint] = []
    reasons: Counter[str] = Counter()
    for tile, schedule in shapes:
        for cluster in [pins.cluster] if pins.cluster else space.CLUSTERS:
            try:
                if cluster[0] * cluster[1] > usable_sms(target, pins):
                    raise PlanError(f"a cluster of {cluster} needs more SMs than max_sms allows")
                choice = Choice(tile, cluster, schedule, scheduler, pins.stages)
                blueprint = space.design(form, choice, target)
                legal += [blueprint] if pins.stages else space.variants(blueprint, target)
            except PlanError as refusal:
                reasons[str(refusal)] += 1
    if not legal:
        why = "; ".join(reason for reason, _ in reasons.most_common(2))
        raise PlanError(f"no plan on {target.name} has {str(pins) or 'room'}: {why}")
    # A tile whose epilogue would spill registers is a last resort.
    roomy = [b for b in legal if b.registers_needed <= b.role["consumer"].registers]
    return Field.of(roomy or legal)


def kernel_budget(form: Form) -> int:
    """How many kernels serve every token count, so that no sweep compiles more than eight.

    A single row makes a column-major tensor row-major, which is one more kernel. The token count
    also decides whether a column-major output or `Tile` is aligned, which doubles the rest.
    """
    if any(storage.order == "col" for storage in form.storages[2:]):
        return 3
    return 7 if form.storage["a"].order == "col" else 8


def contenders(problem: Problem, target: Target, pins: Pins) -> Field:
    """The few blueprints that the planner chooses among, whatever the token count."""
    form = problem.form
    along_k = form.varlen == "k"
    m = problem.m if along_k else None
    n = None if form.symmetric and not along_k else problem.n
    k = None if along_k else 1 << max(problem.k - 1, 0).bit_length()
    fixed = Workload(m, n, k, problem.batches, _has_split_lines(problem))
    return _portfolio(form, target, pins, needs_fixed_tile(problem), fixed)


@lru_cache(maxsize=4096)
def _portfolio(form: Form, target: Target, pins: Pins, fixed_tile: bool, fixed: Workload) -> Field:
    """The blueprints that together come nearest to the best at every size of the ladder."""
    field = legal_field(form, target, pins, fixed_tile)
    ladder = (_WIDTHS if fixed.n is None else _LADDER).astype(float)
    if form.varlen in ("m", "k"):  # the ladder then counts the tokens of a whole layer, or a group
        ladder = np.hstack([ladder[:, ::2], ladder[:, :20] * fixed.batches])
    m, n, k = (ladder if size is None else size for size in (fixed.m, fixed.n, fixed.k))
    work = fixed._replace(m=m, n=n, k=k)
    times = np.log(forecast(form, field.traits, work, target, usable_sms(target, pins)).us)
    # Narrower tiles than the result needs read A more often for nothing: a stage has a least time.
    narrowest = min(_NARROWEST_USEFUL, fixed.n or _NARROWEST_USEFUL, field.traits.tile_n.max())
    useful = np.flatnonzero(field.traits.tile_n >= narrowest)
    chosen = _cover(times[useful] - times[useful].min(axis=0), kernel_budget(form))
    return Field.of([field.blueprints[i] for i in useful[chosen]])


def _cover(regret: Array, budget: int) -> list[int]:
    """The rows whose best entries leave the least squared regret: greedy picks, then swaps."""
    loss = regret**2

    def best_addition(rows: list[int]) -> int:
        return int(np.minimum(loss, loss[rows].min(axis=0, initial=np.inf)).sum(axis=1).argmin())

    chosen: list[int] = []
    for _ in range(budget):
        chosen.append(best_addition(chosen))
    for _ in range(2 * budget):
        chosen = [*chosen[1:], best_addition(chosen[1:])]
    return sorted({chosen[i] for i in loss[chosen].argmin(axis=0)})
