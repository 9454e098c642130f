"""Enumerates the legal configs of a problem that honour its pins."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qgemm.errors import PlanError
from qgemm.lowering.blocks import TILE_STEP, WIDEST_TILE, block_multiple
from qgemm.lowering.problem import GemmDesc, Problem
from qgemm.planner.arch import registry
from qgemm.planner.config.build import FEWEST_STAGES, SPLIT_TILE
from qgemm.planner.config.epi_staging import legal_steps
from qgemm.planner.config.footprint import footprint
from qgemm.planner.config.kept import ROW_CLUSTERS, check_cluster_holds_row
from qgemm.planner.config.kernel import (
    GRID_SCHEDULERS,
    LINE_BYTES,
    WARPGROUP_ROWS,
    Candidate,
    KernelConfig,
    Layout,
    TileConfig,
)
from qgemm.planner.cost.grid import Workload
from qgemm.planner.features import Array, CostFeatures
from qgemm.planner.pins import Pins
from qgemm.planner.target import Target
from qgemm.values import on_new_stack_chunk, round_up

_MULTICAST_SIDE = 48  # a narrower tile gains nothing from multicast
_WIDE_MULTICAST_TILE = 128 * 96  # only up to this size does L2 cost more than four CTAs' idle SMs
_USUAL_SIDE = 128
_SECTOR_BYTES = 32
_MAX_UNROLLED_OPERATIONS = 2**14  # about five seconds of compiling
_CLUSTER_SPLIT_TILE, _CLUSTER_SPLIT_SUMS = 128 * 160, 128 * 448  # of a part, and of all but one
_FEW_TILES = 2.5  # for each SM, in one group: with more, the largest group needs no splitting


class Candidates(NamedTuple):
    """Those that compete, with what the cost model needs of them."""

    entries: tuple[Candidate, ...]
    features: CostFeatures
    configs: tuple[KernelConfig, ...]  # each once
    kernels: Array  # each entry's place among those

    @staticmethod
    def of(entries: list[Candidate]) -> "Candidates":
        places: dict[KernelConfig, int] = {}
        kernels = np.array([places.setdefault(entry.config, len(places)) for entry in entries])
        return Candidates(tuple(entries), CostFeatures.of(entries), tuple(places), kernels)


def usable_sms(target: Target, pins: Pins) -> int:
    return min(pins.max_sms or target.sms, target.sms)


def _straddles(problem: Problem) -> int:
    """1 if K-major rows, taken to be compact, start within L2's lines, and 2 if within sectors."""
    a, b = problem.desc.storages[:2]
    k_major = a.order == "row" or b.order == "col"
    bits = problem.k * problem.desc.arithmetic.staged_bits
    return k_major * sum(bits % (8 * nbytes) != 0 for nbytes in (LINE_BYTES, _SECTOR_BYTES))


def workload(problem: Problem) -> Workload:
    m, n, k = map(float, (problem.m, problem.n, problem.k))
    return Workload(m, n, k, problem.batches, _straddles(problem), problem.expected_rows)


class Needs(NamedTuple):
    """What a problem asks of a config, beyond its GemmDesc."""

    fixed_tile: bool
    splits: bool | None  # None: either will do
    row_width: int = 0  # that a cluster must span, where the epilogue needs whole rows
    is_pass: bool = False  # K is empty, so there is only the epilogue
    straddles: bool = False  # then L2 serves two lines for each that is loaded


def _suits_splitting(tile: tuple[int, int], target: Target) -> bool:
    return math.prod(tile) <= registry.limits(target).split_tile


def needs(problem: Problem, target: Target, pins: Pins) -> Needs:
    splits = None if pins.split_k is None else pins.split_k != 1
    program = problem.desc.program
    row_width = round_up(problem.n, TILE_STEP) * program.keeps_rows
    if not problem.spec.batch_invariant:
        if splits is None and problem.desc.varlen == "k":  # one group may hold most of the work
            splits = problem.m * problem.n < _FEW_TILES * SPLIT_TILE * usable_sms(target, pins)
            splits &= pins.tile is None or _suits_splitting(pins.tile, target)
            splits &= not row_width or (row_width <= WIDEST_TILE and not pins.cluster)
        is_pass = problem.k == 0 and problem.desc.varlen != "k"
        return Needs(False, splits, row_width, is_pass, _straddles(problem) > 0)
    if splits or (pins.cluster_k or 1) > 1:
        pin = f"split_k={pins.split_k!r}" if splits else f"cluster_k={pins.cluster_k}"
        raise PlanError(
            f"{pin} changes the order of a row's sums with the tile and the "
            "number of tiles, which batch_invariant=True rules out"
        )
    # A row reduction's order of summation follows the tile, which must then not follow m.
    reduces_rows = bool(program.kept) or any(out.axis == 1 for out in program.outputs)
    return Needs(reduces_rows, False, row_width)


def _invariant_tile(desc: GemmDesc, needs: Needs) -> tuple[int, int]:
    """The usual one, or the nearest that holds the epilogue's rows and blocks."""
    multiple = math.lcm(block_multiple(desc.program), legal_steps(desc)[-1])
    return _USUAL_SIDE, round_up(max(needs.row_width, _USUAL_SIDE), multiple)


def _tilings(desc: GemmDesc, target: Target, pins: Pins, needs: Needs) -> Iterator[TileConfig]:
    if pins.max_sms and (pins.cluster_k or 1) > 1:
        raise PlanError("max_sms cannot hold cluster_k, which launches a cluster for every tile")
    if pins.max_sms and pins.scheduler in GRID_SCHEDULERS:
        raise PlanError(
            f"max_sms cannot hold scheduler={pins.scheduler!r}, which launches a CTA for every "
            "tile; use 'static' or 'dynamic'"
        )
    # Only a ragged K makes tiles unequal, and only unequal tiles repay an atomic counter.
    scheduler = pins.scheduler or ("dynamic" if desc.varlen == "k" else "static")
    tile = pins.tile or (_invariant_tile(desc, needs) if needs.fixed_tile else None)
    every = registry.shapes(target)
    shapes = [(t, layout) for t, layout in every if tile in (None, t) and pins.allow(layout)]
    shapes = [shape for shape in shapes if tile or _is_worth_trying(desc, *shape)]
    if not shapes:  # let the architecture say what is wrong with the pins
        layouts = dict.fromkeys(layout for _, layout in every if pins.allow(layout))
        usual_tile = tile or _invariant_tile(desc, needs)
        shapes = [(usual_tile, layout) for layout in layouts or [pins.layout]]
    depths = _cluster_splits(desc, target, pins, needs)
    choices = ((*shape, x) for shape in shapes for x in _clusters(shape[0], target, pins, needs))
    for tile, layout, cluster in choices:
        tiling = TileConfig(tile, cluster, layout, scheduler, pins.stages)
        for depth in depths:
            if pins.cluster_k or _suits_cluster_split(tiling, depth):
                yield tiling._replace(scheduler=pins.scheduler or "one_tile", cluster_k=depth)
        if (pins.cluster_k or 1) > 1:
            continue
        if not needs.splits:
            yield tiling
        insists = needs.splits and pins.tile
        usual = tile[0] % (16 if tile[0] < 64 else 32) == 0
        usual |= tile[0] == 8 and desc.arithmetic.b.element.run > 1  # where 16 rows cost more
        usual &= tile[1] % 64 == 0
        usual &= math.prod(cluster) <= registry.limits(target).split_cluster
        offered = _suits_splitting(tile, target) and (needs.splits or pins.tile or usual)
        if insists or (needs.splits is not False and offered):
            yield tiling._replace(splits=True)


def _clusters(
    tile: tuple[int, int], target: Target, pins: Pins, needs: Needs
) -> list[tuple[int, int]]:
    """CTAs share a row only if no tile holds it, and then each has a part of it."""
    if pins.cluster:
        return [pins.cluster]
    if needs.row_width > WIDEST_TILE:
        return [x for x in ROW_CLUSTERS if (x[1] - 1) * tile[1] < needs.row_width]
    offered = (x for x in registry.clusters(target) if x[1] == 1 or not needs.row_width)
    return [x for x in offered if _suits_multicast(tile, x, bool(pins.tile), needs)]


def _is_worth_trying(desc: GemmDesc, tile: tuple[int, int], layout: Layout) -> bool:
    """The widest swapped tiles pay where B passes through registers, or for tall, bare products."""
    if not (layout.swap_ab and tile[1] == WIDEST_TILE):
        return True
    arithmetic, is_dense = desc.arithmetic, not (desc.varlen or desc.gather)
    if arithmetic.dequantizes("b") or desc.storage["b"].element_bytes == 4:
        return True
    is_bare = arithmetic.arch == "sm90" and desc.only_rounds and not arithmetic.promotes
    return is_bare and is_dense and desc.storage["a"].order == "row" and tile[0] > WARPGROUP_ROWS


def _suits_multicast(
    tile: tuple[int, int], cluster: tuple[int, int], is_pinned: bool, needs: Needs
) -> bool:
    size = math.prod(cluster)
    if size > 2 and math.prod(tile) > _WIDE_MULTICAST_TILE and not needs.straddles:
        return False
    return size == 1 or is_pinned or min(tile) >= _MULTICAST_SIDE


def _cluster_splits(desc: GemmDesc, target: Target, pins: Pins, needs: Needs) -> tuple[int, ...]:
    """Into how many parts a cluster may split K, beside one."""
    if pins.cluster_k:
        return (pins.cluster_k,) * (pins.cluster_k > 1)
    free = needs.splits is None and pins.scheduler in (None, "one_tile") and not pins.max_sms
    return registry.cluster_splits(target) if free and desc.varlen != "k" else ()


def _suits_cluster_split(tiling: TileConfig, depth: int) -> bool:
    """Large sums cross a cluster slowly, and with one tile ping-pong idles half of the warps."""
    (m, n), layout = tiling.tile, tiling.layout
    idles = layout.pingpong and not layout.swap_ab and m > 64
    small = m * n * (depth - 1) <= _CLUSTER_SPLIT_SUMS and m * n <= _CLUSTER_SPLIT_TILE
    also_multicasts = tiling.cluster_size == depth == 2 and m >= 64
    small &= m <= (_USUAL_SIDE if layout.swap_ab and depth > 2 else 192)
    small &= m <= 64 or (n > 16 and (m % 16 == 0 or depth == 2))
    return small and not idles and (tiling.cluster_size == 1 or also_multicasts)


@lru_cache(maxsize=256)
@on_new_stack_chunk
def legal_candidates(desc: GemmDesc, target: Target, pins: Pins, needs: Needs) -> Candidates:
    """Every config that honours the pins."""
    legal: list[Candidate] = []
    reasons: Counter[str] = Counter()
    for tiling in _tilings(desc, target, pins, needs):
        try:
            if math.prod(tiling.cluster) > usable_sms(target, pins):
                raise PlanError(f"a cluster of {tiling.cluster} needs more SMs than max_sms allows")
            check_cluster_holds_row(tiling, needs.row_width)
            first = registry.candidate(desc, tiling, target)
            is_alone = pins.stages or tiling.cluster_k > 1
            found = [first] if is_alone else list(registry.variants(first, target))
            if tiling.splits and needs.splits is None and not pins.tile:
                # Only the usual heights are tried, and their trims take no further kernel.
                found = [Candidate(x.config, trim) for x in found for trim in x.config.trims]
            legal += found
        except PlanError as refusal:
            reasons[str(refusal)] += 1
    if not legal:
        why = "; ".join(reason for reason, _ in reasons.most_common(2))
        wanted = f"has {pins}" if str(pins) else "can run this product"
        raise PlanError(f"no plan on {target.name} {wanted}: {why}")
    # A tile whose epilogue would spill registers, or has no room for its inputs, is a last resort.
    legal = _preferring(legal, lambda x: x.staging.load_buffer_bytes > 0)
    legal = _preferring(legal, lambda x: x.registers_needed <= x.role["consumer"].registers)
    scaled = desc.arithmetic.block_scaled
    fewest = registry.limits(target).block_scaled_stages if scaled else FEWEST_STAGES
    legal = _preferring(legal, lambda x: x.stages >= fewest)
    if needs.is_pass:
        legal = _preferring(legal, _suits_a_pass)
    return Candidates.of(_quick_to_compile(desc, legal))


def _preferring(legal: list[Candidate], suits: Callable[[KernelConfig], bool]) -> list[Candidate]:
    return [x for x in legal if suits(x.config)] or legal


def _suits_a_pass(config: KernelConfig) -> bool:
    """The model finds all tiles bound by HBM alike, but others took up to 1.8 times as long.

    The smallest are for few rows, where only narrow tiles spread over the GPU.
    """
    (m, n), tiling = config.tiling.tile, config.tiling
    is_plain = tiling.cluster_size == 1 and not (tiling.splits or config.swap_ab)
    return is_plain and m <= _USUAL_SIDE and (n == _USUAL_SIDE or (m == 64 and n <= 32))


def _quick_to_compile(desc: GemmDesc, legal: list[Candidate]) -> list[Candidate]:
    """An epilogue is unrolled over a thread's elements, so a long one gets a small tile."""
    operations = footprint(desc.program).operations
    unrolled = [operations * x.config.strips * x.config.tile[1] // 2 for x in legal]
    limit = max(_MAX_UNROLLED_OPERATIONS, min(unrolled))
    return [x for x, count in zip(legal, unrolled, strict=True) if count <= limit]
