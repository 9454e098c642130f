"""The cycles that one SM takes for a stage, and for a tile."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from qgemm.lowering.problem import GemmDesc
from qgemm.planner.cost.constants import Constants
from qgemm.planner.features import Array, CostFeatures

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


class TileTimes(NamedTuple):
    stages: Array  # the mainloop, once it is under way
    mainloop: Array
    epilogue: Array
    period: Array  # from one tile's start to the next's


def fetch_cycles(desc: GemmDesc, t: CostFeatures, c: Constants, straddles: int) -> Array:
    """For one SM to ask for one stage."""
    cycles = t.fetched_lines * c.load_line_cycles * (1 + straddles * c.straddling_line_cost)
    return cycles + desc.gathers_by_copy * t.tile_m * c.gather_line_cycles


def stage_cycles(t: CostFeatures, c: Constants, rate: int, fetch: Array) -> tuple[Array, ...]:
    """What each of the first of BOUNDS would allow."""
    tensor_cores = t.product_bytes / rate + t.copying_slots
    promoting = t.promotions * c.promotion_cycles + t.promotion_slots * c.promotion_slot_cycles
    promoting = np.maximum(promoting - t.waits_a_stage_ahead * c.stage_wait_cycles, 0)
    promoting *= np.where(t.double_buffers_sums, c.double_buffered_share, 1)
    by_warps = c.dequant_cycles + t.dequant_slots * c.dequant_slot_cycles
    in_registers = t.fragment_slots * c.fragment_slot_cycles
    in_registers += np.where(t.uses_warp_mma, c.warp_mma_cycles, c.fragment_cycles)
    # In ping-pong, a warpgroup has the tensor cores to itself, so no other fills its gaps.
    ahead = c.ahead_fragment_wait * t.pingpong_groups**2
    waited = np.where(t.decodes_across_stages, ahead, c.fragment_wait * t.pingpong_groups)
    in_registers += tensor_cores * np.where(t.uses_warp_mma, c.warp_mma_wait, waited)
    latency = c.load_latency + (t.cluster_m * t.cluster_n > 1) * c.multicast_latency
    issuing = t.boxes * c.box_cycles + t.lone_loader * c.lone_loader_cycles
    issuing = np.maximum(issuing, t.scale_copies * c.scale_copy_cycles)
    return (
        tensor_cores,
        np.where(t.promotions > 0, tensor_cores * t.waited_share + promoting, 0),
        np.where(t.dequant_slots > 0, by_warps, (t.fragment_slots > 0) * in_registers),
        t.smem_bytes / c.smem_bytes_per_cycle,
        np.maximum(fetch, t.lines * c.arrival_line_cycles),
        np.maximum(np.maximum(latency / (t.stages - 1), c.stage_cycles), issuing),
    )


def tile_cycles(
    t: CostFeatures, c: Constants, k_tiles: Array, stage: Array, fetch: Array
) -> TileTimes:
    buffered = (t.stages - 1) * stage
    mainloop = k_tiles * stage + soft_maximum(buffered, c.miss_latency) - buffered
    steps = t.epi_tiles * (c.step_cycles + (t.epi_buffers == 1) * c.slot_cycles)
    stores = t.stored_lines * c.store_line_cycles
    epilogue = soft_maximum(t.epilogue_cycles * c.issue_cycles + steps, stores) + c.tile_cycles
    epilogue += t.transposed_sums * c.transposing_cycles + t.transposing_rounds * c.round_cycles
    # The consumers are busy for both in turn, or with TMEM for the epilogue alone.
    consumers = np.where(t.overlaps, epilogue, (mainloop + epilogue) / t.pingpong_groups)
    hidden = soft_maximum(mainloop, consumers, k_tiles * fetch + stores)
    return TileTimes(
        k_tiles * stage,
        mainloop,
        epilogue,
        np.where(t.pingpong_groups + t.overlaps == 1, consumers, hidden),
    )


def soft_maximum(*times: Array | float) -> Array:
    """Two resources that are both nearly saturated get in each other's way."""
    total = reduce(np.add, [np.square(np.square(np.square(time))) for time in times])
    return np.asarray(np.sqrt(np.sqrt(np.sqrt(total))))
