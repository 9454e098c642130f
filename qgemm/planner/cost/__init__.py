"""The cost model: predicted times for many configs at many sizes, as one array computation."""

from typing import NamedTuple

import numpy as np

from qgemm.frontend.ir.program import output_name
from qgemm.frontend.storage import Copy
from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.kernel import LINE_BYTES
from qgemm.planner.config.placement import is_placed
from qgemm.planner.cost.constants import CONSTANTS, FITTED, Constants
from qgemm.planner.cost.correction import NEAR, network, network_name
from qgemm.planner.cost.correction_inputs import inputs
from qgemm.planner.cost.cycles import fetch_cycles, soft_maximum, stage_cycles, tile_cycles
from qgemm.planner.cost.grid import Grid, Workload
from qgemm.planner.cost.schedule import STREAMS, cluster_sum_cycles, schedule
from qgemm.planner.features import Array, CostFeatures
from qgemm.planner.target import Target

_COPY_LAUNCH_US = 2.0
_L2_HALVES = 2


class Forecast(NamedTuple):
    """A row for each config, and a column for each alternative size."""

    us: Array
    modelled_us: Array  # without the correction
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
    swizzle: Array | int | None = None,
    split_k: int | str | None = None,
    constants: Constants = CONSTANTS,
) -> Forecast:
    grid, c = Grid(desc, features, work, target, sms, swizzle), constants
    t, rate = grid.at_edge(features), tensor_rate(desc, target)
    if t.extra_stages.any():
        t = t._replace(stages=t.stages + t.extra_stages * (grid.tiles <= grid.clusters))

    busy_sms = np.where(t.splits, grid.clusters, grid.wave) * grid.cluster
    fetch = fetch_cycles(desc, t, c, work.straddles)
    crowded = np.where(2 * busy_sms > target.sms, 1, (grid.cluster > 1) * c.clustered_crowding)
    fetch = fetch + grid.unmerged_bytes(t, c.cold_readers) * (c.cold_line_cycles / LINE_BYTES)
    fetch = fetch * (1 + c.crowding_cost * crowded)
    l2_scale = min(target.sms / FITTED.sms, target.l2_bytes / FITTED.l2_bytes)
    per_byte = busy_sms * target.cycles_per_us / (c.l2_bytes_per_us * l2_scale)
    per_byte = per_byte * (1 + c.straddling_l2_cost * work.straddles)
    separate = grid.separate_parts(t, split_k)
    from_l2, by_halves, distinct = (
        grid.unmerged_bytes(t, np.maximum(groups / separate, 1)) * per_byte
        for groups in (c.merging_groups, _L2_HALVES, 1)
    )
    hot = grid.most_readers * c.hot_line_cycles * (1 + c.straddling_hot_cost * work.straddles)
    per_stage = stage_cycles(t, c, rate, np.maximum(np.maximum(fetch, hot), from_l2))
    stage = soft_maximum(*per_stage) + from_l2 * c.l2_drag + by_halves * c.crossing_drag
    stage += c.latency_drag * c.load_latency / (t.stages - 1)
    stage *= 1 + c.promoting_multicast_cost * (t.promotions > 0) * (t.cluster_m * t.cluster_n > 1)
    times = tile_cycles(t, c, grid.k_tiles, stage, fetch)
    cycles, adding, waves, parts = schedule(desc, t, c, times, grid, split_k)

    pieces = np.where(parts == STREAMS, grid.clusters, grid.tiles * parts)
    ctas, hbm_bytes = np.minimum(pieces, grid.clusters) * grid.cluster, grid.hbm_bytes()
    drawn = ctas * c.sm_hbm_bytes_per_cycle * target.cycles_per_us
    drawn /= 1 + c.hbm_crowding_cost * crowded
    waste = c.rereading_cost * (by_halves / distinct - 1) + c.straddling_hbm_cost * work.straddles
    hbm_us = hbm_bytes * soft_maximum(1.0, target.hbm_bytes_per_us / drawn) * (1 + waste)
    hbm_us /= target.hbm_bytes_per_us

    stages = grid.tiles * grid.cluster * grid.k_tiles
    l2_bytes = stages * (t.a_bytes / t.cluster_n + t.b_bytes / t.cluster_m)
    product_bytes = grid.groups * grid.rows * work.n * grid.depth * desc.arithmetic.staged_bits / 8
    share = FITTED.flops_per_cycle * FITTED.sms / (rate * target.sms * (1 + desc.symmetric))
    heat_us = 1e-9 * (
        1e-3 * product_bytes * share * c.tensor_us_per_tflop
        + 1e-3 * stages * t.promoted_slots * c.promotion_us_per_tslot
        + stages * t.smem_bytes * c.smem_us_per_gb
        + l2_bytes * c.l2_us_per_gb
        + hbm_bytes * c.hbm_us_per_gb
    )
    # The last epilogue, with any adding of parts, comes after the last load.
    tail_us = (times.epilogue + adding + cluster_sum_cycles(t, c)) / target.cycles_per_us
    us = soft_maximum(cycles / target.cycles_per_us + heat_us, hbm_us) + tail_us
    us = (us + _launch_us(t, c, grid, ctas, waves)) * (1 + c.splitting_cost * t.splits)

    stage_us = waves * grid.k_tiles / target.cycles_per_us
    epilogue_us = waves * times.epilogue / t.pingpong_groups / target.cycles_per_us
    limits = (*(cycles * stage_us for cycles in per_stage), epilogue_us, hbm_us)
    modelled_us = us
    if name := network_name(desc, work, target, sms):
        us, near = us.copy(), us < NEAR * us.min(axis=0)
        placed = is_placed(target, sms, t.least_placed_bytes, l2_bytes, hbm_bytes)
        given = inputs(features, grid, work, us, parts, limits, l2_bytes, placed, near)
        us[near] *= network(name).factor(given)
    return Forecast(
        us, modelled_us, grid.tiles, grid.clusters, grid.band, parts, l2_bytes, hbm_bytes, limits
    )


def _launch_us(t: CostFeatures, c: Constants, grid: Grid, ctas: Array, waves: Array) -> Array:
    """A launch starts early only if all its clusters fit beside those of the last."""
    fill = ctas / np.maximum(grid.fillable_sms, 1)
    turnover = (fill > 0.5) * (c.turnover_us + (grid.cluster > 1) * c.cluster_us)
    late_start = np.clip(8 * fill - 7, 0, 1) * c.late_start_us
    return c.launch_us + turnover + late_start + (t.cluster_k > 1) * (waves - 1) * c.relaunch_us


def tensor_rate(desc: GemmDesc, target: Target) -> int:
    """On sm120, narrow floats take the block-scaled instruction, with unit scales if need be."""
    unthrottled = desc.arithmetic.a.staged.narrow
    return target.flops_per_cycle * (target.unthrottled_gain if unthrottled else 1)


def copy_us(copy: Copy, desc: GemmDesc, target: Target) -> float:
    """Each pass reads and writes HBM. An output is copied back, and a rearrangement comes first."""
    outputs = map(output_name, range(len(desc.program.outputs)))
    passes = 1 + (copy.rearrangement != "none" or copy.name in outputs)
    return passes * (_COPY_LAUNCH_US + 2 * copy.nbytes / target.hbm_bytes_per_us)
