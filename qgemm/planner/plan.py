"""A plan: a config for a problem on a target, with its launch and its forecast."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qgemm.errors import PlanError
from qgemm.frontend.ir.program import Program
from qgemm.lowering.problem import GemmDesc, Problem
from qgemm.planner.config.kept import check_cluster_holds_row
from qgemm.planner.config.kernel import GRID_SCHEDULERS, Candidate, KernelConfig, Role, TileConfig
from qgemm.planner.config.pacing import load_interval
from qgemm.planner.config.placement import is_placed, least_placed_bytes
from qgemm.planner.config.signature import LaunchSizes
from qgemm.planner.config.split_k import AUTO, STREAM, Split, divide, slot_bytes
from qgemm.planner.cost import copy_us, forecast
from qgemm.planner.cost.cycles import BOUNDS
from qgemm.planner.cost.schedule import STREAMS
from qgemm.planner.features import Array
from qgemm.planner.pins import Pins
from qgemm.planner.portfolio import portfolio_for
from qgemm.planner.search import Candidates, legal_candidates, needs, usable_sms, workload
from qgemm.planner.target import Target
from qgemm.values import ceil_div

_PREFETCHED_LINES = 352  # more would keep TMA busy once the real loads could start
MAX_TILES = 2**31 - 2**16  # work ids are int32, and each cluster draws one past the end


class Estimate(NamedTuple):
    """Of the kernel alone."""

    us: float
    tiles: int
    clusters: int
    swizzle: int
    parts: int  # of each split tile, or STREAMS
    l2_bytes: float
    hbm_bytes: float
    limits: tuple[float, ...]
    modelled_us: float = 0  # without the learned correction; 0.1.0's pickles lack it

    @property
    def waves(self) -> float:
        return self.tiles / self.clusters

    @property
    def bound(self) -> str:
        return BOUNDS[self.limits.index(max(self.limits))]


@dataclass(frozen=True, repr=False)
class Plan:
    problem: Problem
    target: Target
    pins: Pins
    config: KernelConfig
    estimate: Estimate
    trim: int = 0

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.config, self.trim)

    @property
    def tiling(self) -> TileConfig:
        return self.candidate.tiling

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns that one cluster computes at a time."""
        return self.candidate.rows * self.cluster[0], self.config.span_n

    @property
    def arch(self) -> str:
        return self.config.arch

    @property
    def tile(self) -> tuple[int, int, int]:
        return (*self.tiling.tile, self.config.tile[2])

    @property
    def cluster(self) -> tuple[int, int]:
        return self.config.cluster

    @property
    def stages(self) -> int:
        return self.config.stages

    @property
    def schedule(self) -> str:
        return self.config.tiling.layout.schedule

    @property
    def swap_ab(self) -> bool:
        return self.config.swap_ab

    @property
    def scheduler(self) -> str:
        return self.config.scheduler

    @property
    def split_k(self) -> int:
        """The most parts that the K of one tile is split into."""
        if isinstance(self.pins.split_k, int):
            return self.pins.split_k
        return max(self.split.parts, self.cluster_k)

    @property
    def cluster_k(self) -> int:
        """The CTAs of a cluster that share each tile's K."""
        return self.config.cluster_k

    @property
    def swizzle(self) -> int:
        return self.pins.swizzle or self.estimate.swizzle

    @property
    def max_sms(self) -> int:
        return usable_sms(self.target, self.pins)

    @property
    def roles(self) -> tuple[Role, ...]:
        return self.config.roles

    @property
    def smem_bytes(self) -> int:
        return self.config.smem_bytes

    @property
    def predicted_us(self) -> float:
        return self.estimate.us + self.copies_us + sum(x.predicted_us for x in self.passes)

    @cached_property
    def passes(self) -> tuple["Plan", ...]:
        """The launches that finish the epilogue, where the kernel cannot hold what it reduces."""
        pins = Pins(max_sms=self.pins.max_sms)
        return tuple(make_plan(problem, self.target, pins) for problem in self.problem.passes)

    @property
    def copies_us(self) -> float:
        """The same for every plan of a problem, so it has no part in the choice."""
        return sum(copy_us(copy, self.problem.desc, self.target) for copy in self.problem.copies)

    @property
    def bound(self) -> str:
        return "copies" if self.copies_us > self.estimate.us else self.estimate.bound

    @property
    def tile_limit(self) -> int:
        """The number of tiles; for ragged rows, the most that any valid offsets can give."""
        problem, (span_m, span_n) = self.problem, self.span
        down, across = ceil_div(problem.m, span_m), ceil_div(problem.n, span_n)
        if problem.desc.symmetric:
            side = max(span_m, span_n)
            squares = ceil_div(problem.m, side)
            return problem.batches * squares * (squares + 1) // 2 * (side // min(span_m, span_n))
        if problem.desc.varlen == "m":
            return (down + min(problem.batches, problem.m)) * across
        return problem.batches * down * across

    @cached_property
    def split(self) -> Split:
        pin, estimate = self.pins.split_k if self.pins.split_k != AUTO else None, self.estimate
        parts = pin or (STREAM if estimate.parts == STREAMS else estimate.parts)
        return divide(
            self.problem, self.config, self.tile_limit, estimate.clusters, parts, bool(pin)
        )

    @property
    def workspace_bytes(self) -> int:
        """For the sums of split tiles."""
        return self.split.slots * slot_bytes(self.config)

    @property
    def work_ids(self) -> int:
        return self.split.whole_tiles + self.split.shares

    @property
    def clusters(self) -> int:
        """How many are launched."""
        if self.scheduler in GRID_SCHEDULERS:
            return self.work_ids
        return min(self.work_ids, self.estimate.clusters)

    @property
    def is_placed(self) -> bool:
        """Whether neighbouring tiles go to one GPC. Decoding weights in registers outlasts L2."""
        if self.config.dequantizes_in_registers:
            return False
        loaded = self.estimate.l2_bytes, self.estimate.hbm_bytes
        return bool(is_placed(self.target, self.max_sms, least_placed_bytes(self.config), *loaded))

    @property
    def _reads_b_once(self) -> bool:
        """Or at one time, in one wave or band. Beside a large A, its lines would leave too soon."""
        problem = self.problem
        rows = min(problem.m, problem.expected_rows or problem.m)
        if problem.desc.varlen == "m":  # most groups must fit, though some are twice the mean
            rows = min(rows, 2 * rows // max(problem.batches, 1))
        is_own = problem.batches == 1 or problem.desc.storage["b"].batching == "own"
        a_bytes = problem.m * problem.k * problem.desc.arithmetic.a.bits // 8
        in_a_wave = self.work_ids <= self.estimate.clusters and a_bytes < self.target.l2_bytes / 2
        in_a_band = problem.m <= self.swizzle * self.span[0] and a_bytes < self.target.l2_bytes / 4
        at_once = (in_a_wave or in_a_band) and not self.split.streams
        at_once &= problem.batches == 1 and problem.m < problem.n
        return is_own and (rows <= self.span[0] or at_once)

    @property
    def sizes(self) -> LaunchSizes:
        """As the kernel takes them."""
        problem = self.problem
        copied = any(copy.name in ("b", "b_scale") for copy in problem.copies)
        lines = min(problem.m, self.config.tile[0]) + self.config.tile[1]
        # A placed launch starts too late for a prefetch to be early.
        prefetched = 0 if self.is_placed else min(_PREFETCHED_LINES // lines & -2, 4)
        loading = int(problem.spec.constant_b and not copied), prefetched, int(self._reads_b_once)
        order = self.swizzle, self.clusters, self.tile_limit, int(self.is_placed)
        together = int(self.split.fits_one_wave(self.clusters))
        launch = self.trim, *order, *loading, together, load_interval(self.candidate), *self.split
        return LaunchSizes(problem.m, problem.n, problem.k, problem.batches, *launch)

    @property
    def decisions(self) -> dict[str, Any]:
        """Pins that give this plan again."""
        pins = _tiling_pins(self.tiling) | {"stages": self.stages}
        pins["split_k"] = self.pins.split_k or AUTO if self.config.splits else self.cluster_k
        pins |= {"swizzle": self.swizzle, "max_sms": self.pins.max_sms}
        if self.problem.desc.arithmetic.block_scaled:
            pins["tiled_scales"] = self.problem.desc.tiled_scales
        return {name: value for name, value in pins.items() if value is not None}

    # The reports and the stored format are built on plans, so `plan_methods.py` supplies these.
    explain: ClassVar[Callable[["Plan"], str]]
    to_json: ClassVar[Callable[["Plan"], str]]
    from_json: ClassVar["staticmethod[[str], Plan]"]
    _repr_html_: ClassVar[Callable[["Plan"], str]]

    def __repr__(self) -> str:
        problem = self.problem
        return (
            f"<Plan {problem.m}x{problem.n}x{problem.k} on {self.target.name}: "
            f"{self.tiling}, {self.predicted_us:.1f} us>"
        )


def _plans(
    problem: Problem, pool: Candidates, target: Target, pins: Pins
) -> tuple[Array, Callable[[int], Plan]]:
    """The time of each candidate, and what makes a row's plan."""
    sms = usable_sms(target, pins)
    made = forecast(
        problem.desc, pool.features, workload(problem), target, sms, pins.swizzle, pins.split_k
    )

    def plan(row: int) -> Plan:
        estimate = Estimate(
            us=made.us.item(row),
            modelled_us=made.modelled_us.item(row),
            tiles=int(made.tiles.item(row)),
            clusters=int(made.clusters.item(row)),
            swizzle=int(made.swizzle.item(row)),
            parts=int(made.parts.item(row)),
            l2_bytes=made.l2_bytes.item(row),
            hbm_bytes=made.hbm_bytes.item(row),
            limits=tuple(limit.item(row) for limit in made.limits),
        )
        config, trim = pool.entries[row]
        return Plan(problem, target, pins, config, estimate, trim)

    return made.us[:, 0], plan


def make_plan(problem: Problem, target: Target, pins: Pins, only: Candidate | None = None) -> Plan:
    if only and problem.desc.program.keeps_rows:
        check_cluster_holds_row(only.tiling, problem.n)
    pool = Candidates.of([only]) if only else portfolio_for(problem, target, pins)
    us, plan_of = _plans(problem, pool, target, pins)
    plan = plan_of(int(us.argmin()))
    pieces = max(plan.work_ids, plan.split.shares * plan.split.share * plan.split.streams)
    if pieces > MAX_TILES:
        raise PlanError(f"the product has {pieces:,} tiles or parts; a launch takes under 2**31")
    return plan


def candidates(plan: Plan, count: int) -> list[Plan]:
    """The fastest plans by the model that honour the same pins, whatever the token count."""
    problem, target, pins = plan.problem, plan.target, plan.pins
    pool = legal_candidates(problem.desc, target, pins, needs(problem, target, pins))
    us, plan_of = _plans(problem, pool, target, pins)
    ranked = [plan_of(int(row)) for row in np.argsort(us, kind="stable")[: 2 * count]]
    # A kernel that could split K, and does not, is only a copy of one that cannot.
    useful = [x for x in ranked if x.split.shares or not x.config.splits]
    return (useful or ranked)[:count]


def adapt(plan: Plan, problem: Problem, gpu: Target | None = None) -> Plan:
    """The same decisions, for other sizes or strides of the same product, or other SM counts."""
    target = gpu if gpu and gpu.sms != plan.target.sms else plan.target
    problem = replace(problem, desc=_loading_as(problem.desc, plan.problem.desc))
    if _unexplained(problem) == _unexplained(plan.problem) and target == plan.target:
        return plan
    theirs, ours = _meaning(plan.problem), _meaning(problem)
    for name in theirs:
        if theirs[name] != ours[name]:
            raise PlanError(
                f"plan was made for another product: its {name} is {theirs[name]}, and this "
                f"call's is {ours[name]}; make a plan for this spec and these tensors"
            )
    tiling = plan.tiling
    unsplit = problem.spec.batch_invariant and tiling.divides_k
    if problem.desc == plan.problem.desc and not unsplit:
        return make_plan(problem, target, plan.pins, plan.candidate)
    pins = _tiling_pins(tiling._replace(cluster_k=1) if unsplit else tiling)
    return make_plan(problem, target, replace(plan.pins, **pins))


def _loading_as(desc: GemmDesc, planned: GemmDesc) -> GemmDesc:
    """A kernel that loads a vector or a table singly also serves one that is aligned."""
    paired = {name for name, x in desc.program.arguments.items() if x.op in ("per_column", "table")}
    singly = (replace(x, aligned=False) if x.name in paired else x for x in desc.storages)
    storages = (
        y if y in planned.storages else x for x, y in zip(desc.storages, singly, strict=True)
    )
    return replace(desc, storages=tuple(storages))


def _unexplained(problem: Problem) -> Problem:
    """A stored plan may give the reasons for its copies in other words."""
    return replace(problem, copies=tuple(replace(copy, reason="") for copy in problem.copies))


def _tiling_pins(tiling: TileConfig) -> dict[str, Any]:
    pins: dict[str, Any] = {"tile": tiling.tile, "cluster": tiling.cluster}
    pins |= {"schedule": tiling.layout.schedule, "scheduler": tiling.scheduler}
    return pins | ({"cluster_k": tiling.cluster_k} if tiling.cluster_k > 1 else {})


def _meaning(problem: Problem) -> dict[str, object]:
    desc = problem.desc
    meaning: dict[str, object] = {
        name: getattr(desc, name) for name in ("varlen", "gather", "scatter", "symmetric")
    }
    for operand in desc.arithmetic.operands:
        meaning[f"{operand.name} dtype"] = operand.element.name
        meaning[operand.scale_key] = operand.scale.name or None
        meaning[f"{operand.name}_prologue"] = operand.prologue and _text(operand.prologue.program)
    meaning["a2 dtype"] = desc.storage["a2"].dtype if desc.has_second_product else None
    return meaning | {"epilogue": _text(problem.program)}


def _text(program: Program) -> str:
    return "{" + str(program).replace("\n", "; ") + "}"
