"""The cost model: predicted times for many blueprints at many sizes, as one array computation."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qgemm.frontend.ir import output_name
from qgemm.frontend.problem import Form
from qgemm.planner.blueprint import STRIP_ROWS, WARP, WIDENED_CHUNK, Blueprint
from qgemm.planner.footprint import footprint
from qgemm.planner.target import Target

Array = NDArray[Any]


class Constants(NamedTuple):
    """Fitted to sweeps on an H100 and an H200 by benchmarks/fit.py."""

    launch_us: float = 0.587  # from launch to the first stage's arrival
    cluster_us: float = 0.673  # more, to start a cluster
    load_latency: float = 1450.0  # cycles from releasing a stage to finding it full again
    miss_latency: float = 2100.0  # the same at the start of a tile, whose lines may be in HBM
    smem_bytes_per_cycle: float = 209.0  # operand reads and TMA writes together
    load_line_cycles: float = 1.33  # for one SM to fetch a line from L2
    l2_bytes_per_us: float = 18.4e6  # to all SMs together, whose requests for one line merge
    split_line_cost: float = 1.33  # more, when a line straddles two of L2's
    gather_line_cycles: float = 3.3  # to fetch a line with cp.async
    zero_line_cycles: float = 4.76  # for TMA to fill a line past the edge with zeros
    arrival_line_cycles: float = 1.54  # for a line to land in shared memory, multicast or not
    store_line_cycles: float = 0.308  # for one SM to write a line to L2
    stage_cycles: float = 187.0  # at least, since each WGMMA of a stage waits for the last
    tile_cycles: float = 1050.0  # to drain the tensor cores and take the next tile
    step_cycles: float = 154.0  # to fence and send one sub-tile
    slot_cycles: float = 181.0  # more, to wait for a single slot
    issue_cycles: float = 2.16  # for each issue slot that the epilogue counts
    promotion_cycles: float = 106.0  # from a WGMMA's end to the next one's start, beside the adding
    promotion_slot_cycles: float = 2.06
    widening_cycles: float = 573.0  # to wait for a stage's loads, and fence its stores
    widening_slot_cycles: float = 1.36
    # A busy GPU runs at its power limit, so all that it does also slows its clock.
    tensor_us_per_tflop: float = 290.0
    l2_us_per_gb: float = 3.94
    hbm_us_per_gb: float = 56.1


CONSTANTS = Constants()
BOUNDS = (
    "tensor cores",
    "promotion",
    "widening",
    "shared memory",
    "L2",
    "latency",
    "the epilogue",
    "HBM",
)
_WIDENING_SLOTS = {4: 3.2, 6: 5.5, 8: 3.6}  # an element, by its bits
_SCALE_SLOTS = 12  # to load a scale that many columns share, and multiply it by the rows'
_THREAD_STORE_CYCLES = 12  # an element, where threads store in place of TMA


class Workload(NamedTuple):
    """Sizes: numbers, or rows of alternatives."""

    m: Any
    n: Any
    k: Any
    batches: int
    split_lines: bool
    expected_rows: int | None = None


class Traits(NamedTuple):
    """What the model needs of each blueprint, as columns."""

    tile_m: Array
    tile_n: Array
    tile_k: Array
    cluster_m: Array
    cluster_n: Array
    teams: Array
    stages: Array
    lines: Array  # that arrive for one stage
    fetched_lines: Array  # those of them that this CTA fetches by TMA
    stored_lines: Array  # of one tile
    slots: Array
    widening_slots: Array  # that one thread issues for one stage
    promotions: Array  # of one warpgroup, for one stage
    promotion_slots: Array  # that one thread issues for them all
    warpgroups: Array  # that share a tile
    epilogue_cycles: Array  # issue slots of one tile, on one of the SM's four schedulers
    steps: Array  # of one warp, for one tile

    @staticmethod
    def of(blueprints: Sequence[Blueprint]) -> "Traits":
        table = np.array([_traits(blueprint) for blueprint in blueprints], dtype=float)
        return Traits(*np.ascontiguousarray(table.T)[:, :, None])


def _traits(blueprint: Blueprint) -> tuple[float, ...]:
    (m, n, _), staging = blueprint.tile, blueprint.staging
    arithmetic = blueprint.form.arithmetic
    promotions = arithmetic.promotes * blueprint.warpgroup_rows // 64 * n // blueprint.mma_columns
    shared_scales = sum(feed.entries for feed in blueprint.scale_feeds if feed.run > 1)
    by_threads = sum(
        2.0**p.columns.exponent for p in staging.steps[0].stores if p.transport == "threads"
    )
    each = footprint(blueprint.form.program).cycles + by_threads * _THREAD_STORE_CYCLES
    return (
        *blueprint.tile,
        *blueprint.cluster,
        blueprint.teams,
        blueprint.stages,
        sum(feed.boxes * feed.box.lines for feed in blueprint.feeds),
        sum(
            feed.boxes * feed.box.lines / feed.sharers
            for feed in blueprint.feeds
            if feed.by == "tma"
        ),
        m
        // STRIP_ROWS
        * sum(p.nbytes // p.box.pitch for step in staging.steps for p in step.stores),
        staging.slots,
        sum(
            math.ceil(feed.extent / 64)
            * WIDENED_CHUNK
            * _WIDENING_SLOTS[arithmetic.operand(feed.name).bits]
            for feed in blueprint.feeds
            if feed.by == "widening"
        ),
        promotions,
        promotions * blueprint.mma_columns / 2 * (2 if arithmetic.b.scale == "1x128" else 1)
        + promotions * shared_scales * _SCALE_SLOTS,
        m // blueprint.warpgroup_rows,
        each * m * n / (4 * WARP),
        blueprint.warpgroup_rows // 64 * len(staging.steps),
    )


class Forecast(NamedTuple):
    """A row for each blueprint, and a column for each alternative size."""

    us: Array
    tiles: Array  # of a cluster's size
    clusters: Array  # that run at once
    swizzle: Array
    l2_bytes: Array
    hbm_bytes: Array
    limits: tuple[Array, ...]  # the microseconds that each of BOUNDS alone would take


def forecast(
    form: Form,
    traits: Traits,
    work: Workload,
    target: Target,
    sms: int,
    swizzle: int | None = None,
    constants: Constants = CONSTANTS,
) -> Forecast:
    t, c = traits, constants
    size = form.arithmetic.staged_bytes
    cluster = t.cluster_m * t.cluster_n
    span_m, span_n = t.tile_m * t.cluster_m, t.tile_n * t.cluster_n
    # A cluster lies within a GPC, and some GPCs have SMs that clusters of four cannot use.
    clusters = np.maximum(np.where(cluster > 2, min(sms, target.sms - 12), sms) // cluster, 1)

    groups, rows, depth = _group_sizes(form, work)
    down, across = _tiles_down(form, work, rows, span_m), np.ceil(work.n / span_n)
    tiles = groups * down * across
    if form.symmetric:
        side = np.maximum(span_m, span_n)
        squares = np.ceil(work.m / side)
        tiles = groups * squares * (squares + 1) / 2 * side**2 / (span_m * span_n)
    tiles = np.ceil(tiles)
    waves = np.ceil(tiles / clusters)
    k_tiles = depth / t.tile_k + 0.5 if form.varlen == "k" else np.ceil(depth / t.tile_k)
    k_tiles = np.maximum(k_tiles, 1)

    fetched = (t.tile_m / t.cluster_n + t.tile_n / t.cluster_m) * t.tile_k * size
    past_edge = np.minimum(down * span_m - rows, t.tile_m) / np.maximum(down, 1)
    fetch = _fetch_cycles(form, t, c, work.split_lines, past_edge)
    all_fetch = np.minimum(tiles, clusters) * cluster * fetched / c.l2_bytes_per_us
    per_stage = _stage_cycles(
        t, c, target, size, np.maximum(fetch, all_fetch * target.cycles_per_us)
    )
    mainloop, epilogue, period = _tile_cycles(t, c, k_tiles, _soft_maximum(*per_stage), fetch)
    busy_us = (mainloop + epilogue + np.maximum(waves - 1, 0) * period) / target.cycles_per_us

    # Bands of this height make the tiles of a wave cover a square, which reads the least.
    band = np.rint(np.sqrt(clusters * span_n / span_m)) if swizzle is None else swizzle
    band = np.maximum(np.minimum(band, np.ceil(down)), 1)
    l2_bytes = tiles * cluster * k_tiles * fetched
    hbm_bytes = groups * _group_traffic(
        form, work, target, rows, depth, band * span_m, clusters * span_n / band
    )
    hbm_us = hbm_bytes / target.hbm_bytes_per_us
    tflop = size * 1e-12 * groups * rows * work.n * depth / (1 + form.symmetric)
    heat_us = tflop * c.tensor_us_per_tflop + 1e-9 * (
        l2_bytes * c.l2_us_per_gb + hbm_bytes * c.hbm_us_per_gb
    )
    us = c.launch_us + (cluster > 1) * c.cluster_us + _soft_maximum(busy_us + heat_us, hbm_us)

    stage_us = waves * k_tiles / target.cycles_per_us
    epilogue_us = waves * epilogue / t.teams / target.cycles_per_us
    limits = (*(cycles * stage_us for cycles in per_stage), epilogue_us, hbm_us)
    return Forecast(us, tiles, clusters, band, l2_bytes, hbm_bytes, limits)


def _fetch_cycles(
    form: Form, t: Traits, c: Constants, split_lines: bool, past_edge: Array
) -> Array:
    """For one SM to ask for one stage, of which `past_edge` rows do not exist."""
    cycles = t.fetched_lines * c.load_line_cycles * (1 + split_lines * c.split_line_cost)
    if form.gathers_by_copy:
        return cycles + t.tile_m * c.gather_line_cycles
    return cycles + past_edge / t.cluster_n * (c.zero_line_cycles - c.load_line_cycles)


def _stage_cycles(
    t: Traits, c: Constants, target: Target, size: int, fetch: Array
) -> tuple[Array, ...]:
    """What each of the first of BOUNDS would allow."""
    smem_lines = t.tile_m / 64 * (64 + t.tile_n) + t.tile_m + t.tile_n
    tensor_cores = t.tile_m * t.tile_n * t.tile_k * size / target.flops_per_cycle
    promoting = t.promotions * c.promotion_cycles + t.promotion_slots * c.promotion_slot_cycles
    widening = c.widening_cycles + t.widening_slots * c.widening_slot_cycles
    return (
        tensor_cores,
        np.where(t.promotions > 0, tensor_cores / t.warpgroups + promoting, 0),
        np.where(t.widening_slots > 0, widening, 0),
        smem_lines * t.tile_k * size / c.smem_bytes_per_cycle,
        np.maximum(fetch, t.lines * c.arrival_line_cycles),
        np.maximum(c.load_latency / (t.stages - 1), c.stage_cycles),
    )


def _tile_cycles(
    t: Traits, c: Constants, k_tiles: Array, stage: Array, fetch: Array
) -> tuple[Array, Array, Array]:
    """A tile's mainloop, its epilogue, and the time from one tile's start to the next's."""
    buffered = (t.stages - 1) * stage
    mainloop = k_tiles * stage + _soft_maximum(buffered, c.miss_latency) - buffered
    steps = t.steps * (c.step_cycles + (t.slots == 1) * c.slot_cycles)
    stores = t.stored_lines * c.store_line_cycles
    epilogue = _soft_maximum(t.epilogue_cycles * c.issue_cycles + steps, stores) + c.tile_cycles
    in_turns = _soft_maximum(mainloop, (mainloop + epilogue) / 2, k_tiles * fetch + stores)
    return mainloop, epilogue, np.where(t.teams == 1, mainloop + epilogue, in_turns)


def _soft_maximum(*times: Array | float) -> Array:
    """Two resources that are both nearly saturated get in each other's way."""
    return np.asarray(reduce(np.add, [time**8 for time in times])) ** (1 / 8)


def _group_sizes(form: Form, work: Workload) -> tuple[Any, Any, Any]:
    """The groups that have work, and the rows and the K of an average one."""
    if form.varlen == "m":
        groups = np.minimum(work.batches, work.m)
        return groups, work.m / np.maximum(groups, 1), work.k
    if form.varlen == "k":
        return work.batches, work.m, work.k / max(work.batches, 1)
    rows = work.m if work.expected_rows is None else np.minimum(work.m, work.expected_rows)
    return work.batches, rows, work.k


def _tiles_down(form: Form, work: Workload, rows: Any, span_m: Array) -> Array:
    """A ragged group wastes half a tile on average."""
    most = np.ceil(work.m / span_m)
    return np.minimum(np.maximum(rows / span_m + 0.5, 1), most) if form.ragged_rows else most


def _group_traffic(
    form: Form,
    work: Workload,
    target: Target,
    rows: Any,
    depth: Any,
    band_rows: Array,
    wave_columns: Array,
) -> Array:
    """HBM bytes. Each band reads B and each wave reads its band of A, unless L2 still has them."""
    a_line, b_line = (depth * operand.bits / 8 for operand in form.arithmetic.operands)
    kept = target.l2_bytes / 2  # each of L2's two partitions holds its own copy
    share = 0.5 if form.symmetric else 1.0
    a_passes = np.where(band_rows * a_line <= kept, 1, np.maximum(share * work.n / wave_columns, 1))
    b_passes = np.where(
        work.n * b_line <= kept, 1, np.maximum(share * np.ceil(rows / band_rows), 1)
    )
    program = form.program
    matrices = [(output_name(i), o.columns) for i, o in enumerate(program.outputs) if o.is_matrix]
    matrices += [
        (n, x.columns) for n, x in program.arguments.items() if x.op == "tile" and x.columns
    ]
    per_element = sum(form.storage[name].element_bytes * 2.0**c.exponent for name, c in matrices)
    return rows * a_line * a_passes + work.n * b_line * b_passes + rows * work.n * per_element
