"""The cost model: predicted times for many configs at many sizes, as one array computation."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from qgemm.frontend.ir.program import output_name
from qgemm.frontend.storage import Copy
from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.kernel import LINE_BYTES
from qgemm.planner.config.split_k import MAX_PARTS, STREAM, SUM_BYTES
from qgemm.planner.features import Array, CostFeatures
from qgemm.planner.target import TARGETS, Target


class Constants(NamedTuple):
    """From sweeps on an H100 and an H200: by benchmarks/fit.py, and a few by least regret."""

    launch_us: float = 1.35  # from launch to the first stage's arrival
    turnover_us: float = 0.0875  # more, if it needs SMs that the last such launch still holds
    cluster_us: float = 0.361  # more, to start a cluster
    late_start_us: float = 0.373  # more, if it needs the SMs that are the last to fall free
    relaunch_us: float = 2.3  # between two waves of a grid that is not persistent
    load_latency: float = 1660.0  # cycles from releasing a stage to finding it full again
    miss_latency: float = 937.0  # the same at the start of a tile, whose lines may be in HBM
    smem_bytes_per_cycle: float = 193.0  # operand reads and TMA writes together
    load_line_cycles: float = 1.4  # for one SM to fetch a line from L2
    sm_hbm_bytes_per_cycle: float = 29.2  # that one SM can draw from HBM
    hbm_crowding_cost: float = 0.362  # more for each of those bytes, when both SMs of a TPC draw
    l2_bytes_per_us: float = 17.6e6  # to all SMs together, whose requests for one line merge
    crowding_cost: float = 0.323  # more for each line, when both SMs of a TPC are fetching
    rereading_cost: float = 0.417  # more from HBM, when several clusters read each tile of B
    split_hbm_cost: float = 0.0418  # more from HBM, when lines straddle two of L2's
    split_line_cost: float = 1.15  # more, when a line straddles two of L2's
    gather_line_cycles: float = 2.26  # to fetch a line with cp.async
    box_cycles: float = 52.3  # for a loader warp to issue a box, or to open a stage
    arrival_line_cycles: float = 1.48  # for a line to land in shared memory, multicast or not
    store_line_cycles: float = 0.0769  # for one SM to write a line to L2
    stage_cycles: float = 198.0  # at least, since each WGMMA of a stage waits for the last
    tile_cycles: float = 303.0  # to drain the tensor cores and take the next tile
    step_cycles: float = 150.0  # to fence and send one sub-tile
    slot_cycles: float = 41.8  # more, to wait for a single slot
    issue_cycles: float = 1.2  # for each issue slot that the epilogue counts
    promotion_cycles: float = 140.0  # from a WGMMA's end to the next one's start, beside the adding
    promotion_slot_cycles: float = 2.07
    third_promoter_cost: float = 0.15  # more, when three warpgroups apply block scales
    dequant_cycles: float = 683.0  # to wait for a stage's loads, and fence its stores
    dequant_slot_cycles: float = 1.63
    fragment_cycles: float = 104.0  # to dequantise in registers: the first loads, the last WGMMA
    fragment_slot_cycles: float = 1.79
    fragment_wait: float = 0.381  # the share of tensor-core time that dequantising does not overlap
    transposing_cycles: float = 0.102  # for each sum of a swapped tile
    round_cycles: float = 60.8  # more, for each round of that
    fixup_cycles: float = 3520.0  # for a split tile's parts to publish their sums and be counted
    part_cycles: float = 7.81  # more, for each part that the last one adds
    partial_line_cycles: float = 2.06  # for one SM to write or read a line of sums
    spread_cost: float = 0.45  # of reading them, where each part's SM takes some of the rows
    streaming_cost: float = 0.15  # more, for streamed tiles, which share less in L2
    cluster_sum_cycles: float = 275.0  # for a cluster's parts to signal each other
    sent_sum_cycles: float = 0.127  # for each sum that a CTA sends to another
    added_sum_cycles: float = 6.43  # for each that a thread of the host adds
    # A busy GPU runs at its power limit, so all that it does also slows its clock.
    tensor_us_per_tflop: float = 162.0
    promotion_us_per_tslot: float = 11.0
    l2_us_per_gb: float = 3.99
    hbm_us_per_gb: float = 62.3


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
STREAMS = 0  # in place of a number of parts
_FITTED = TARGETS["h200"]  # the constants that follow a GPU's size are this one's
_COPY_LAUNCH_US = 2.0
# By a cluster's size, the SMs of 132 that such clusters can fill, since each lies within a GPC.
_SMS_IN_CLUSTERS = np.array([0, 132, 132, 117, 120, 110, 102, 105, 120])


class Workload(NamedTuple):
    """Sizes: numbers, or rows of alternatives."""

    m: Any
    n: Any
    k: Any
    batches: int
    split_lines: bool
    expected_rows: int | None = None


class Forecast(NamedTuple):
    """A row for each config, and a column for each alternative size."""

    us: Array
    tiles: Array  # of a cluster's size
    clusters: Array  # that run at once
    swizzle: Array
    parts: Array  # of each split tile, or STREAMS
    l2_bytes: Array
    hbm_bytes: Array
    limits: tuple[Array, ...]  # the microseconds that each of BOUNDS alone would take


def forecast(
    desc: GemmDesc,
    features: CostFeatures,
    work: Workload,
    target: Target,
    sms: int,
    swizzle: int | None = None,
    split_k: int | str | None = None,
    constants: Constants = CONSTANTS,
) -> Forecast:
    t, c = features, constants
    cluster = t.cluster_m * t.cluster_n * t.cluster_k
    span_m, span_n = t.tile_m * t.cluster_m, t.tile_n * t.cluster_n
    usable = target.sms * _SMS_IN_CLUSTERS[cluster.astype(int)] // _FITTED.sms
    clusters = np.maximum(np.minimum(sms, usable) // cluster, 1)

    groups, rows, depth = _group_sizes(desc, work)
    down, across = _tiles_down(desc, work, rows, span_m), np.ceil(work.n / span_n)
    tiles = groups * down * across
    if desc.symmetric:
        side = np.maximum(span_m, span_n)
        squares = np.ceil(work.m / side)
        tiles = groups * squares * (squares + 1) / 2 * side**2 / (span_m * span_n)
    tiles = np.maximum(np.ceil(tiles), 1)
    k_tiles = depth / t.tile_k + 0.5 if desc.varlen == "k" else np.ceil(depth / t.tile_k)
    k_tiles = np.maximum(np.where(t.cluster_k > 1, np.ceil(k_tiles / t.cluster_k), k_tiles), 1)

    t = _at_edge(desc, t, rows, down * span_m)
    fetch = _fetch_cycles(desc, t, c, work.split_lines)
    l2_scale = min(target.sms / _FITTED.sms, target.l2_bytes / _FITTED.l2_bytes)
    l2_rate = c.l2_bytes_per_us * l2_scale / target.cycles_per_us
    busy_sms = np.where(t.splits, clusters, np.minimum(tiles, clusters)) * cluster
    fetch = fetch * (1 + c.crowding_cost * (2 * busy_sms > target.sms))
    rate = tensor_rate(desc, target)
    per_stage = _stage_cycles(t, c, rate, np.maximum(fetch, busy_sms * t.fetched_bytes / l2_rate))
    stage = _soft_maximum(*per_stage)
    times = _tile_cycles(t, c, k_tiles, stage, fetch)
    cycles, adding, waves, parts = _schedule(desc, t, c, times, tiles, clusters, k_tiles, split_k)
    adding = adding + _cluster_sum_cycles(t, c)

    # Bands of this height make the tiles of a wave cover a square, which reads the least.
    band = np.rint(np.sqrt(clusters * span_n / span_m)) if swizzle is None else swizzle
    band = np.maximum(np.minimum(band, np.ceil(down)), 1)
    l2_bytes = tiles * cluster * k_tiles * t.fetched_bytes
    hbm_bytes = groups * _group_traffic(
        desc, work, target, rows, depth, band * span_m, clusters * span_n / band
    )
    ctas = np.minimum(np.where(parts == STREAMS, clusters, tiles * parts), clusters) * cluster
    drawn = ctas * c.sm_hbm_bytes_per_cycle * target.cycles_per_us
    drawn /= 1 + c.hbm_crowding_cost * (2 * ctas > target.sms)
    hbm_us = hbm_bytes / np.minimum(target.hbm_bytes_per_us, drawn)
    hbm_us *= 1 + c.rereading_cost * np.clip(down - 1, 0, 1) + c.split_hbm_cost * work.split_lines
    size, power = desc.arithmetic.staged_bits / 8, _FITTED.flops_per_cycle * _FITTED.sms
    tflop = size * 1e-12 * groups * rows * work.n * depth / (1 + desc.symmetric)
    heat_us = tflop * c.tensor_us_per_tflop * power / (rate * target.sms) + 1e-9 * (
        l2_bytes * c.l2_us_per_gb + hbm_bytes * c.hbm_us_per_gb
    )
    # The last epilogue, with any adding of parts, comes after the last load.
    tail_us = (times.epilogue + adding) / target.cycles_per_us
    heat_us += tiles * cluster * k_tiles * t.promoted_slots * 1e-12 * c.promotion_us_per_tslot
    busy_us = cycles / target.cycles_per_us + heat_us
    starts_late = np.clip(8 * ctas / target.sms - 7, 0, 1)
    launch_us = c.launch_us + (2 * ctas > target.sms) * (
        c.turnover_us + (cluster > 1) * c.cluster_us
    )
    launch_us += starts_late * c.late_start_us + (t.cluster_k > 1) * (waves - 1) * c.relaunch_us
    us = launch_us + _soft_maximum(busy_us, hbm_us) + tail_us

    stage_us = waves * k_tiles / target.cycles_per_us
    epilogue_us = waves * times.epilogue / t.pingpong_groups / target.cycles_per_us
    limits = (*(cycles * stage_us for cycles in per_stage), epilogue_us, hbm_us)
    return Forecast(
        us * (1 + 0.002 * t.splits), tiles, clusters, band, parts, l2_bytes, hbm_bytes, limits
    )


def copy_us(copy: Copy, desc: GemmDesc, target: Target) -> float:
    """Each pass reads and writes HBM. An output is copied back, and a rearrangement comes first."""
    outputs = map(output_name, range(len(desc.program.outputs)))
    passes = 1 + (copy.rearrangement != "none" or copy.name in outputs)
    return passes * (_COPY_LAUNCH_US + 2 * copy.nbytes / target.hbm_bytes_per_us)


class _TileTimes(NamedTuple):
    stages: Array  # the mainloop, once it is under way
    mainloop: Array
    epilogue: Array
    period: Array  # from one tile's start to the next's


def tensor_rate(desc: GemmDesc, target: Target) -> int:
    unthrottled = desc.arithmetic.block_scaled or desc.arithmetic.a.staged.integer
    return target.flops_per_cycle * (target.unthrottled_gain if unthrottled else 1)


class _Schedule(NamedTuple):
    cycles: Array  # up to the last epilogue
    adding: Array  # then, to add up the last tile's parts
    waves: Array
    parts: Array


def _schedule(
    desc: GemmDesc,
    t: CostFeatures,
    c: Constants,
    times: _TileTimes,
    tiles: Array,
    clusters: Array,
    k_tiles: Array,
    split_k: int | str | None,
) -> _Schedule:
    """The fastest way to split K that the pin allows."""
    moving = t.tile_m * t.tile_n * (SUM_BYTES / LINE_BYTES * c.partial_line_cycles)
    fixup = c.fixup_cycles + moving
    per_part = c.part_cycles + moving * np.where(t.reduce_groups > 1, c.spread_cost, 1)
    waves, ones = np.ceil(tiles / clusters), np.ones_like(tiles)
    whole = _Schedule(times.mainloop + (waves - 1) * times.period, 0 * ones, waves, ones)
    if not t.splits.any():
        return whole
    if isinstance(split_k, int):
        parts = np.minimum(split_k, k_tiles) * ones
        rounds, adding = np.ceil(tiles * parts / clusters), fixup + parts * per_part
        period = times.period - (1 - 1 / parts) * times.stages + adding
        return _Schedule(rounds * period - adding, adding, rounds / parts, parts)

    exact = np.maximum(tiles / clusters, 1 / MAX_PARTS)
    streamed = _Schedule(
        whole.cycles + (c.streaming_cost * np.minimum(exact, 2) - waves + exact) * times.stages
        + times.epilogue + fixup,
        fixup + np.ceil(1 / exact) * (c.part_cycles + moving),
        exact,
        STREAMS * ones,
    )  # fmt: skip
    if split_k == STREAM:
        return streamed
    # Parts shorten the last wave, until adding them costs more than that saves.
    most = np.minimum(np.minimum(clusters // (tiles - (waves - 1) * clusters), k_tiles), MAX_PARTS)
    parts = np.maximum(np.minimum(np.rint(np.sqrt(times.stages / per_part)), most), 1)
    saved = 1 - 1 / parts
    split = _Schedule(
        whole.cycles - saved * times.stages, fixup + parts * per_part, waves - saved, parts
    )

    def better(best: _Schedule, other: _Schedule, allowed: Array) -> _Schedule:
        wins = allowed & (other.cycles + other.adding < best.cycles + best.adding)
        if not wins.any():
            return best
        return _Schedule(*(np.where(wins, x, y) for x, y in zip(other, best, strict=True)))

    can = t.splits > 0
    best = better(whole, split, can & (waves == 1) if desc.ragged_rows else can)
    return best if desc.varlen else better(best, streamed, can & (waves > 1))


def _at_edge(desc: GemmDesc, t: CostFeatures, rows: Any, covered: Array) -> CostFeatures:
    """Rows past the edge are not loaded. In one wave, only a grid without whole tiles gains."""
    last = np.clip(rows - covered + t.tile_m, 0, t.tile_m)
    gains = covered <= t.tile_m if not desc.ragged_rows else t.tile_m / covered
    absent = np.where(t.edge_lines > 0, (t.tile_m - np.maximum(last, t.edge_lines)) * gains, 0)
    absent = np.maximum(absent, 0) * t.tile_k * desc.arithmetic.staged_bits / (8 * LINE_BYTES)
    boxes = np.ceil(last / np.maximum(t.edge_lines, 1) / t.cluster_n) + 1
    return t._replace(
        lines=t.lines - absent,
        fetched_lines=t.fetched_lines - absent / t.cluster_n,
        fetched_bytes=t.fetched_bytes - absent / t.cluster_n * LINE_BYTES,
        boxes=np.maximum(t.boxes, boxes * (t.edge_lines > 0) * (last < t.tile_m - 8)),
    )


def _cluster_sum_cycles(t: CostFeatures, c: Constants) -> Array:
    others = t.cluster_k - 1
    sent = t.tile_m * t.tile_n * others / t.cluster_k
    fixed = (others > 0) * c.cluster_sum_cycles
    return fixed + sent * c.sent_sum_cycles + others * t.held_sums * c.added_sum_cycles


def _fetch_cycles(desc: GemmDesc, t: CostFeatures, c: Constants, split_lines: bool) -> Array:
    """For one SM to ask for one stage."""
    cycles = t.fetched_lines * c.load_line_cycles * (1 + split_lines * c.split_line_cost)
    return cycles + desc.gathers_by_copy * t.tile_m * c.gather_line_cycles


def _stage_cycles(t: CostFeatures, c: Constants, rate: int, fetch: Array) -> tuple[Array, ...]:
    """What each of the first of BOUNDS would allow."""
    tensor_cores = t.product_bytes / rate + t.copying_slots
    promoting = t.promotions * c.promotion_cycles + t.promotion_slots * c.promotion_slot_cycles
    by_warps = c.dequant_cycles + t.dequant_slots * c.dequant_slot_cycles
    in_registers = c.fragment_cycles + t.fragment_slots * c.fragment_slot_cycles
    in_registers += tensor_cores * c.fragment_wait
    return (
        tensor_cores * (1 + t.third_promoter * c.third_promoter_cost),
        np.where(t.promotions > 0, tensor_cores * t.waited_share + promoting, 0),
        np.where(t.dequant_slots > 0, by_warps, (t.fragment_slots > 0) * in_registers),
        t.smem_bytes / c.smem_bytes_per_cycle,
        np.maximum(fetch, t.lines * c.arrival_line_cycles),
        np.maximum(
            np.maximum(c.load_latency / (t.stages - 1), c.stage_cycles), t.boxes * c.box_cycles
        ),
    )


def _tile_cycles(
    t: CostFeatures, c: Constants, k_tiles: Array, stage: Array, fetch: Array
) -> _TileTimes:
    buffered = (t.stages - 1) * stage
    mainloop = k_tiles * stage + _soft_maximum(buffered, c.miss_latency) - buffered
    steps = t.epi_tiles * (c.step_cycles + (t.epi_buffers == 1) * c.slot_cycles)
    stores = t.stored_lines * c.store_line_cycles
    epilogue = _soft_maximum(t.epilogue_cycles * c.issue_cycles + steps, stores) + c.tile_cycles
    epilogue += t.transposed_sums * c.transposing_cycles + t.transposing_rounds * c.round_cycles
    # The consumers are busy for both in turn, or with TMEM for the epilogue alone.
    consumers = np.where(t.overlaps, epilogue, (mainloop + epilogue) / t.pingpong_groups)
    hidden = _soft_maximum(mainloop, consumers, k_tiles * fetch + stores)
    return _TileTimes(
        k_tiles * stage,
        mainloop,
        epilogue,
        np.where(t.pingpong_groups + t.overlaps == 1, consumers, hidden),
    )


def _soft_maximum(*times: Array | float) -> Array:
    """Two resources that are both nearly saturated get in each other's way."""
    total = reduce(np.add, [np.square(np.square(np.square(time))) for time in times])
    return np.asarray(np.sqrt(np.sqrt(np.sqrt(total))))


def _group_sizes(desc: GemmDesc, work: Workload) -> tuple[Any, Any, Any]:
    """The groups that have work, and the rows and the K of an average one."""
    if desc.varlen == "m":
        groups = np.minimum(work.batches, work.m)
        return groups, work.m / np.maximum(groups, 1), work.k
    if desc.varlen == "k":
        return work.batches, work.m, work.k / max(work.batches, 1)
    rows = work.m if work.expected_rows is None else np.minimum(work.m, work.expected_rows)
    return work.batches, rows, work.k


def _tiles_down(desc: GemmDesc, work: Workload, rows: Any, span_m: Array) -> Array:
    """A ragged group wastes half a tile on average."""
    most = np.ceil(work.m / span_m)
    return np.minimum(np.maximum(rows / span_m + 0.5, 1), most) if desc.ragged_rows else most


def _group_traffic(
    desc: GemmDesc,
    work: Workload,
    target: Target,
    rows: Any,
    depth: Any,
    band_rows: Array,
    wave_columns: Array,
) -> Array:
    """HBM bytes. Each band reads B and each wave reads its band of A, unless L2 still has them."""
    a_line, b_line = (depth * operand.bits / 8 for operand in desc.arithmetic.operands)
    kept = target.l2_bytes / 2  # each of L2's two partitions holds its own copy
    share = 0.5 if desc.symmetric else 1.0
    a_passes = np.where(band_rows * a_line <= kept, 1, np.maximum(share * work.n / wave_columns, 1))
    b_passes = np.where(
        work.n * b_line <= kept, 1, np.maximum(share * np.ceil(rows / band_rows), 1)
    )
    program = desc.program
    matrices = [(output_name(i), o.columns) for i, o in enumerate(program.outputs) if o.is_matrix]
    matrices += [
        (n, x.columns) for n, x in program.arguments.items() if x.op == "tile" and x.columns
    ]
    per_element = sum(desc.storage[name].element_bytes * 2.0**c.exponent for name, c in matrices)
    return rows * a_line * a_passes + work.n * b_line * b_passes + rows * work.n * per_element
