"""Decides what a product's kernel does itself, and what it leaves to a copy or a further pass."""

from collections.abc import Callable
from functools import partial

from qgemm.errors import PlanError
from qgemm.frontend.call import Call
from qgemm.frontend.formats.scales import TILE_ROWS
from qgemm.lowering.blocks import WIDEST_TILE
from qgemm.lowering.placement import Placed
from qgemm.lowering.problem import GemmDesc, Problem, build_problem
from qgemm.planner.config.kept import ROW_CLUSTERS
from qgemm.planner.config.loads import aligned_run
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan, adapt
from qgemm.planner.search import legal_candidates, needs
from qgemm.planner.target import Target
from qgemm.runtime.tuned import choose_plan, is_tuned

_WIDEST_ROW = WIDEST_TILE * ROW_CLUSTERS[-1][1]

Way = tuple[Problem, list[Placed]]


def choose_problem(call: Call, gpu: Target, pins: Pins) -> Way:
    return fastest_way(ways_to_run(call, gpu, pins), partial(choose_plan, target=gpu, pins=pins))


def fastest_way(ways: list[Way], plan_of: Callable[[Problem], Plan]) -> Way:
    """A single way needs no plan."""
    return min(ways, key=lambda way: plan_of(way[0]).predicted_us) if ways[1:] else ways[0]


def ways_to_run(call: Call, gpu: Target, pins: Pins) -> list[Way]:
    """Scales that the tensor cores apply may be tiled first, so that TMA can load them."""
    as_pinned = _ways_to_hold_rows(call, gpu, pins, pins.tiled_scales or "")
    problem = as_pinned[0][0]
    if pins.tiled_scales:
        _check_tiled(problem, pins.tiled_scales)
    if pins.tiled_scales is not None or not problem.desc.arithmetic.block_scaled:
        return as_pinned
    ways = {
        names: _ways_to_hold_rows(call, gpu, pins, names) if names else as_pinned
        for names in _scales_to_tile(problem)
    }
    offered = [way for each in ways.values() for way in each]
    if tuned := [way for way in (*as_pinned, *offered) if is_tuned(way[0], gpu, pins)]:
        return tuned
    return [way for way in offered if _is_legal(way[0], gpu, pins)] or as_pinned


def _scales_to_tile(problem: Problem) -> list[str]:
    """Those that torch would copy anyway; and with them, all that TMA could then load.

    Only the widest tile can load b's halves so. Others would gain nothing from tiling b's scales.
    """
    desc, copies = problem.desc, {copy.name for copy in problem.copies}
    copied = "".join(name for name in "ab" if f"{name}_scale" in copies)
    loadable = ["a"] * bool(desc.program.accumulator.folds)
    loadable += ["ab"] * (aligned_run(desc, WIDEST_TILE) % TILE_ROWS == 0)
    gaining = ([x for x in names if not _has_whole_tiles(desc, x)] for names in loadable)
    return [copied, *("".join(sorted({*copied, *names})) for names in gaining)]


def _has_whole_tiles(desc: GemmDesc, name: str) -> bool:
    return desc.storage[f"{name}_scale"].aligned and not (name == "a" and desc.gather)


def _check_tiled(problem: Problem, names: str) -> None:
    desc, pin = problem.desc, f"tiled_scales={names!r}"
    if not desc.arithmetic.block_scaled:
        raise PlanError(f"{pin} needs Blackwell, and MX or NVFP4 scales on both operands")
    for name in names:
        if name not in desc.tiled_scales and not _has_whole_tiles(desc, name):
            raise PlanError(f"{pin} needs scales and indices whose batches have one stride")


def _is_legal(problem: Problem, gpu: Target, pins: Pins) -> bool:
    try:
        legal_candidates(problem.desc, gpu, pins, needs(problem, gpu, pins))
    except PlanError:
        return False
    return True


def _ways_to_hold_rows(call: Call, gpu: Target, pins: Pins, tiled: str) -> list[Way]:
    """Rows that the epilogue needs whole lie in a tile if they can, or in a pinned cluster.

    Otherwise a cluster competes with further passes, which are faster for few rows.
    """
    n, held = call.shapes.n, []
    is_settled = n <= WIDEST_TILE or pins.cluster is not None
    if (
        call.program.keeps_rows
        and n <= _WIDEST_ROW
        and (is_settled or not call.spec.batch_invariant)
    ):
        problem, placed = _choose_copies(call, gpu, pins, _WIDEST_ROW, tiled)
        if _is_legal(problem, gpu, pins):
            if is_settled or problem.passes:
                return [(problem, placed)]
            held = [(problem, placed)]
    return [*held, _choose_copies(call, gpu, pins, 0, tiled)]


def _choose_copies(call: Call, gpu: Target, pins: Pins, widest_row: int, tiled: str) -> Way:
    """The kernel transposes both operands or the larger, unless pins or tuning need the copy."""
    copied, placed = build_problem(call, gpu.arch, "", widest_row, tiled)
    arithmetic = copied.desc.arithmetic
    if any(map(arithmetic.can_transpose, "ab")) and copied.copies:
        larger_first = "ab" if copied.m > copied.n else "ba"
        for names in (*["ab"] * arithmetic.transposes_both, *larger_first):
            problem, in_place = build_problem(call, gpu.arch, names, widest_row, tiled)
            keeps_copy = is_tuned(copied, gpu, pins) and not is_tuned(problem, gpu, pins)
            if (
                problem.desc.transposed_operands
                and not keeps_copy
                and _is_legal(problem, gpu, pins)
            ):
                return problem, in_place
    return copied, placed


def fit_plan(plan: Plan, call: Call, gpu: Target | None = None) -> tuple[Plan, list[Placed]]:
    """A plan that copies an operand goes on copying it, as its tile may need."""
    desc = plan.problem.desc
    widest_row = plan.span[1] if desc.program.keeps_rows else 0
    tiled = plan.pins.tiled_scales or desc.tiled_scales
    problem, placed = build_problem(call, plan.arch, desc.transposed_operands, widest_row, tiled)
    return adapt(plan, problem, gpu), placed
