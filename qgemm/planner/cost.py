"""The cost model: predicted times for many blueprints at many sizes, as one array computation."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from qgemm.frontend.ir import output_name
from qgemm.frontend.problem import Form
from qgemm.planner.blueprint import LINE_BYTES
from qgemm.planner.split import MAX_PARTS, STREAM, SUM_BYTES
from qgemm.planner.target import TARGETS, Target
from qgemm.planner.traits import Array, Traits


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
    fragment_cycles: float = 150.0  # to widen in registers: a stage's first loads and last WGMMA
    fragment_slot_cycles: float = 1.3
    transposing_cycles: float = 6.0  # for each sum that a thread holds
    meeting_cycles: float = 2000.0  # for a split tile's parts to publish their sums and be counted
    part_cycles: float = 300.0  # more, for each part that the last one adds
    partial_line_cycles: float = 3.0  # for one SM to write or read a line of sums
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
STREAMS = 0  # in place of a number of parts
_FITTED = TARGETS["h100"]  # the constants that follow a GPU's size are this one's


class Workload(NamedTuple):
    """Sizes: numbers, or rows of alternatives."""

    m: Any
    n: Any
    k: Any
    batches: int
    split_lines: bool
    expected_rows: int | None = None


class Forecast(NamedTuple):
    """A row for each blueprint, and a column for each alternative size."""

    us: Array
    tiles: Array  # of a cluster's size
    clusters: Array  # that run at once
    swizzle: Array
    parts: Array  # of each split tile, or STREAMS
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
    split_k: int | str | None = None,
    constants: Constants = CONSTANTS,
) -> Forecast:
    t, c = traits, constants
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
    tiles = np.maximum(np.ceil(tiles), 1)
    k_tiles = depth / t.tile_k + 0.5 if form.varlen == "k" else np.ceil(depth / t.tile_k)
    k_tiles = np.maximum(k_tiles, 1)

    past_edge = np.minimum(down * span_m - rows, t.tile_m) / np.maximum(down, 1)
    fetch = _fetch_cycles(form, t, c, work.split_lines, past_edge)
    l2_rate = c.l2_bytes_per_us / _FITTED.sms * target.sms / target.cycles_per_us
    busy_sms = np.where(t.splits, clusters, np.minimum(tiles, clusters)) * cluster
    rate = _tensor_rate(form, target)
    per_stage = _stage_cycles(t, c, rate, np.maximum(fetch, busy_sms * t.fetched_bytes / l2_rate))
    stage = _soft_maximum(*per_stage)
    times = _tile_cycles(t, c, k_tiles, stage, fetch)
    cycles, waves, parts = _schedule(form, t, c, times, stage, tiles, clusters, k_tiles, split_k)

    # Bands of this height make the tiles of a wave cover a square, which reads the least.
    band = np.rint(np.sqrt(clusters * span_n / span_m)) if swizzle is None else swizzle
    band = np.maximum(np.minimum(band, np.ceil(down)), 1)
    l2_bytes = tiles * cluster * k_tiles * t.fetched_bytes
    hbm_bytes = groups * _group_traffic(
        form, work, target, rows, depth, band * span_m, clusters * span_n / band
    )
    hbm_us = hbm_bytes / target.hbm_bytes_per_us
    size, power = form.arithmetic.staged_bits / 8, _FITTED.flops_per_cycle * _FITTED.sms
    tflop = size * 1e-12 * groups * rows * work.n * depth / (1 + form.symmetric)
    heat_us = tflop * c.tensor_us_per_tflop * power / (rate * target.sms) + 1e-9 * (
        l2_bytes * c.l2_us_per_gb + hbm_bytes * c.hbm_us_per_gb
    )
    # The last epilogue, with any adding of parts, comes after the last load.
    tail_us = (times.epilogue + (parts != 1) * _adding(t, c, parts)) / target.cycles_per_us
    busy_us = cycles / target.cycles_per_us + heat_us
    us = c.launch_us + (cluster > 1) * c.cluster_us + tail_us + _soft_maximum(busy_us, hbm_us)

    stage_us = waves * k_tiles / target.cycles_per_us
    epilogue_us = waves * times.epilogue / t.teams / target.cycles_per_us
    limits = (*(cycles * stage_us for cycles in per_stage), epilogue_us, hbm_us)
    return Forecast(
        us * (1 + 0.002 * t.splits), tiles, clusters, band, parts, l2_bytes, hbm_bytes, limits
    )


class _TileTimes(NamedTuple):
    mainloop: Array
    epilogue: Array
    period: Array  # from one tile's start to the next's


def _tensor_rate(form: Form, target: Target) -> int:
    unthrottled = form.arithmetic.block_scaled or form.arithmetic.staged("a") == "int8"
    return target.flops_per_cycle * (target.unthrottled_gain if unthrottled else 1)


def _adding(t: Traits, c: Constants, parts: Array) -> Array:
    """For the last part of a split tile: it stores its own sums, then loads them all."""
    lines, parts = t.tile_m * t.tile_n * SUM_BYTES / LINE_BYTES, np.maximum(parts, 1)
    return c.meeting_cycles + parts * c.part_cycles + (parts + 1) * lines * c.partial_line_cycles


def _schedule(
    form: Form,
    t: Traits,
    c: Constants,
    times: _TileTimes,
    stage: Array,
    tiles: Array,
    clusters: Array,
    k_tiles: Array,
    split_k: int | str | None,
) -> tuple[Array, Array, Array]:
    """The cycles up to the last epilogue, the waves, and the parts of a split tile."""

    def cycles(waves: Array) -> Array:
        whole = np.ceil(waves)
        return times.mainloop + (whole - 1) * times.period - (whole - waves) * k_tiles * stage

    waves, parts = np.ceil(tiles / clusters), np.ones_like(tiles)
    if not t.splits.any():
        return cycles(waves), waves, parts
    if isinstance(split_k, int):
        parts = np.minimum(split_k, k_tiles) * parts
        pieces = np.ceil(tiles * parts / clusters)
        shorter = pieces * (1 - 1 / parts) * k_tiles * stage
        return cycles(pieces) - shorter + (pieces - 1) * _adding(t, c, parts), pieces / parts, parts

    # Parts shorten the last wave, until adding them costs more than that saves.
    last_wave = tiles - (waves - 1) * clusters
    balance = np.sqrt(k_tiles * stage / (_adding(t, c, parts + 1) - _adding(t, c, parts)))
    most = np.minimum(np.minimum(clusters // last_wave, k_tiles), MAX_PARTS)
    split = np.clip(np.rint(balance), 1, most)
    streamed = cycles(np.maximum(tiles / clusters, 1 / MAX_PARTS)) + (waves == 1) * times.epilogue
    options = [(parts * STREAMS, tiles / clusters, streamed)]
    if split_k != STREAM:
        allowed = np.where(t.splits * (waves == 1 if form.ragged_rows else 1), 1, np.inf)
        dense = np.where((waves > 1) & (form.varlen is None), 1, np.inf)
        options = [
            (parts, waves, cycles(waves)),
            (split, waves - 1 + 1 / split, cycles(waves - 1 + 1 / split) * allowed),
            (*options[0][:2], (streamed + _adding(t, c, parts * 0)) * allowed * dense),
        ]
    best = np.argmin([x + (p != 1) * _adding(t, c, p) for p, _, x in options], axis=0)
    parts, waves, total = (np.choose(best, values) for values in zip(*options, strict=True))
    return total, waves, parts


def _fetch_cycles(
    form: Form, t: Traits, c: Constants, split_lines: bool, past_edge: Array
) -> Array:
    """For one SM to ask for one stage, of which `past_edge` rows do not exist."""
    cycles = t.fetched_lines * c.load_line_cycles * (1 + split_lines * c.split_line_cost)
    if form.gathers_by_copy:
        return cycles + t.tile_m * c.gather_line_cycles
    return cycles + past_edge / t.cluster_n * (c.zero_line_cycles - c.load_line_cycles)


def _stage_cycles(t: Traits, c: Constants, rate: int, fetch: Array) -> tuple[Array, ...]:
    """What each of the first of BOUNDS would allow."""
    tensor_cores = t.product_bytes / rate
    promoting = t.promotions * c.promotion_cycles + t.promotion_slots * c.promotion_slot_cycles
    by_warps = c.widening_cycles + t.widening_slots * c.widening_slot_cycles
    in_registers = t.fragment_slots * c.fragment_slot_cycles
    # While one warpgroup widens its fragments, the tensor cores work for the other.
    in_registers = c.fragment_cycles + np.maximum(in_registers, (in_registers + tensor_cores) / 2)
    return (
        tensor_cores,
        np.where(t.promotions > 0, tensor_cores * t.waited_share + promoting, 0),
        np.where(t.widening_slots > 0, by_warps, (t.fragment_slots > 0) * in_registers),
        t.smem_bytes / c.smem_bytes_per_cycle,
        np.maximum(fetch, t.lines * c.arrival_line_cycles),
        np.maximum(c.load_latency / (t.stages - 1), c.stage_cycles),
    )


def _tile_cycles(t: Traits, c: Constants, k_tiles: Array, stage: Array, fetch: Array) -> _TileTimes:
    buffered = (t.stages - 1) * stage
    mainloop = k_tiles * stage + _soft_maximum(buffered, c.miss_latency) - buffered
    steps = t.steps * (c.step_cycles + (t.slots == 1) * c.slot_cycles)
    stores = t.stored_lines * c.store_line_cycles
    epilogue = _soft_maximum(t.epilogue_cycles * c.issue_cycles + steps, stores) + c.tile_cycles
    epilogue += t.transposed_sums * c.transposing_cycles
    # The consumers are busy for both in turn, or with tensor memory for the epilogue alone.
    consumers = np.where(t.overlaps, epilogue, (mainloop + epilogue) / t.teams)
    hidden = _soft_maximum(mainloop, consumers, k_tiles * fetch + stores)
    return _TileTimes(mainloop, epilogue, np.where(t.teams + t.overlaps == 1, consumers, hidden))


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
