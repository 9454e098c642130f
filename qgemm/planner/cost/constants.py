"""The cost model's constants, each with its meaning."""

from typing import NamedTuple

from qgemm.planner.target import TARGETS

FITTED = TARGETS["h200"]  # the constants that follow a GPU's size are this one's


class Constants(NamedTuple):
    """From sweeps on an H100 and an H200: by benchmarks/fit.py."""

    launch_us: float = 0.348  # from launch to the first stage's arrival
    turnover_us: float = 0.0352  # more, if it needs SMs that the last such launch still holds
    cluster_us: float = 0.287  # more, to start a cluster
    late_start_us: float = 0.0538  # more, if it needs the SMs that are the last to fall free
    relaunch_us: float = 1.9  # between two waves of a grid that is not persistent
    load_latency: float = 1110.0  # cycles from releasing a stage to finding it full again
    miss_latency: float = 805.0  # the same at the start of a tile, whose lines may be in HBM
    smem_bytes_per_cycle: float = 215.0  # operand reads and TMA writes together
    load_line_cycles: float = 0.297  # for one SM to fetch a line from L2
    sm_hbm_bytes_per_cycle: float = 33.8  # that one SM can draw from HBM
    hbm_crowding_cost: float = 0.439  # more for each of those bytes, when both SMs of a TPC draw
    l2_bytes_per_us: float = 8.63e6  # to all SMs together
    merging_groups: float = 5.78  # of SMs, whose requests for one line merge on the way to L2
    l2_drag: float = 0.0113  # the share of L2's time that slows a stage even so
    crossing_drag: float = 0.0399  # the same for lines that each of L2's two halves must fetch
    multicast_latency: float = 763.0  # more cycles to refill a stage that a cluster shares
    crowding_cost: float = 1.43  # more for each line, when both SMs of a TPC are fetching
    rereading_cost: float = 0.17  # more from HBM, when both halves of L2 want a line
    split_hbm_cost: float = 0.0092  # more from HBM, when lines straddle two of L2's
    split_line_cost: float = 1.12  # more, when a line straddles two of L2's
    cold_line_cycles: float = 1.01  # more, for a line that is still on its way from HBM
    cold_readers: float = 3.44  # about this many of a line's readers find it so
    split_l2_cost: float = 0.097  # more from L2 then, since fewer requests merge
    hot_line_cycles: float = 1.44  # for L2 to serve one line to each of its readers
    split_hot_cost: float = 1.17  # more, when it straddles two of L2's
    clustered_crowding: float = 0.358  # how far a cluster's CTAs share TPCs in a half-empty GPU
    latency_drag: float = 0.0322  # the share of the loads' latency that slows a stage even so
    promoting_multicast_cost: float = 0.061  # more, when promoting warps also wait for a peer
    gather_line_cycles: float = 0.751  # to fetch a line with cp.async
    box_cycles: float = 52.7  # for a loader warp to issue a box, or to open a stage
    scale_copy_cycles: float = 83.4  # for a fetcher warp to issue one copy of scales
    arrival_line_cycles: float = 1.22  # for a line to land in shared memory, multicast or not
    store_line_cycles: float = 0.0711  # for one SM to write a line to L2
    stage_cycles: float = 188.0  # at least, since each WGMMA of a stage waits for the last
    tile_cycles: float = 2000.0  # to drain the tensor cores and take the next tile
    step_cycles: float = 182.0  # to fence and send one sub-tile
    slot_cycles: float = 20.5  # more, to wait for a single slot
    issue_cycles: float = 0.727  # for each issue slot that the epilogue counts
    promotion_cycles: float = 12.4  # from a WGMMA's end to the next one's start, beside the adding
    promotion_slot_cycles: float = 3.3
    third_promoter_cost: float = 0.0882  # more, when three warpgroups apply block scales
    dequant_cycles: float = 683.0  # to wait for a stage's loads, and fence its stores
    dequant_slot_cycles: float = 1.63
    fragment_cycles: float = 498.0  # to dequantise in registers: the first loads, the last WGMMA
    fragment_slot_cycles: float = 1.15
    fragment_wait: float = 0.462  # the share of tensor-core time that dequantising does not overlap
    transposing_cycles: float = 0.0716  # for each sum of a swapped tile
    round_cycles: float = 119.0  # more, for each round of that
    fixup_cycles: float = 1740.0  # for a split tile's parts to publish their sums and be counted
    part_cycles: float = 14.5  # more, for each part that the last one adds
    partial_line_cycles: float = 3.87  # for one SM to write or read a line of sums
    spread_cost: float = 0.444  # of reading them, where each part's SM takes some of the rows
    streaming_cost: float = 0.127  # more, for streamed tiles, which share less in L2
    cluster_sum_cycles: float = 64.3  # for a cluster's parts to signal each other
    sent_sum_cycles: float = 0.247  # for each sum that a CTA sends to another
    added_sum_cycles: float = 3.44  # for each that a thread of the host adds
    # A busy GPU runs at its power limit, so all that it does also slows its clock.
    tensor_us_per_tflop: float = 257.0
    promotion_us_per_tslot: float = 11.1
    smem_us_per_gb: float = 2.18
    l2_us_per_gb: float = 0.143
    hbm_us_per_gb: float = 43.4


CONSTANTS = Constants()
