"""The cost model's constants, each with its meaning."""

from typing import NamedTuple

from qgemm.planner.target import TARGETS

FITTED = TARGETS["h200"]  # the constants that follow a GPU's size are this one's


class Constants(NamedTuple):
    """From sweeps on an H100 and an H200: by benchmarks/fit.py."""

    launch_us: float = 0.326  # from launch to the first stage's arrival
    turnover_us: float = 0.0752  # more, if it needs SMs that the last such launch still holds
    cluster_us: float = 0.245  # more, to start a cluster
    late_start_us: float = 0.0464  # more, if it needs the SMs that are the last to fall free
    relaunch_us: float = 2.0  # between two waves of a grid that is not persistent
    load_latency: float = 1380.0  # cycles from releasing a stage to finding it full again
    miss_latency: float = 867.0  # the same at the start of a tile, whose lines may be in HBM
    smem_bytes_per_cycle: float = 201.0  # operand reads and TMA writes together
    load_line_cycles: float = 0.939  # for one SM to fetch a line from L2
    sm_hbm_bytes_per_cycle: float = 30.0  # that one SM can draw from HBM
    hbm_crowding_cost: float = 0.297  # more for each of those bytes, when both SMs of a TPC draw
    l2_bytes_per_us: float = 10.1e6  # to all SMs together
    merging_groups: float = 7.74  # of SMs, whose requests for one line merge on the way to L2
    l2_drag: float = 0.0322  # the share of L2's time that slows a stage even so
    crossing_drag: float = 0.0652  # the same for lines that each of L2's two halves must fetch
    multicast_latency: float = 491.0  # more cycles to refill a stage that a cluster shares
    crowding_cost: float = 0.483  # more for each line, when both SMs of a TPC are fetching
    rereading_cost: float = 0.672  # more from HBM, when both halves of L2 want a line
    split_hbm_cost: float = 0.0204  # more from HBM, when lines straddle two of L2's
    split_line_cost: float = 0.949  # more, when a line straddles two of L2's
    gather_line_cycles: float = 2.2  # to fetch a line with cp.async
    box_cycles: float = 54.1  # for a loader warp to issue a box, or to open a stage
    arrival_line_cycles: float = 1.05  # for a line to land in shared memory, multicast or not
    store_line_cycles: float = 0.0737  # for one SM to write a line to L2
    stage_cycles: float = 204.0  # at least, since each WGMMA of a stage waits for the last
    tile_cycles: float = 2030.0  # to drain the tensor cores and take the next tile
    step_cycles: float = 193.0  # to fence and send one sub-tile
    slot_cycles: float = 28.5  # more, to wait for a single slot
    issue_cycles: float = 0.44  # for each issue slot that the epilogue counts
    promotion_cycles: float = 9.74  # from a WGMMA's end to the next one's start, beside the adding
    promotion_slot_cycles: float = 3.02
    third_promoter_cost: float = 0.0728  # more, when three warpgroups apply block scales
    dequant_cycles: float = 683.0  # to wait for a stage's loads, and fence its stores
    dequant_slot_cycles: float = 1.63
    fragment_cycles: float = 528.0  # to dequantise in registers: the first loads, the last WGMMA
    fragment_slot_cycles: float = 1.22
    fragment_wait: float = 0.374  # the share of tensor-core time that dequantising does not overlap
    transposing_cycles: float = 0.0924  # for each sum of a swapped tile
    round_cycles: float = 57.6  # more, for each round of that
    fixup_cycles: float = 2090.0  # for a split tile's parts to publish their sums and be counted
    part_cycles: float = 9.3  # more, for each part that the last one adds
    partial_line_cycles: float = 2.9  # for one SM to write or read a line of sums
    spread_cost: float = 0.433  # of reading them, where each part's SM takes some of the rows
    streaming_cost: float = 0.134  # more, for streamed tiles, which share less in L2
    cluster_sum_cycles: float = 109.0  # for a cluster's parts to signal each other
    sent_sum_cycles: float = 0.192  # for each sum that a CTA sends to another
    added_sum_cycles: float = 4.85  # for each that a thread of the host adds
    # A busy GPU runs at its power limit, so all that it does also slows its clock.
    tensor_us_per_tflop: float = 312.0
    promotion_us_per_tslot: float = 11.1
    smem_us_per_gb: float = 0.604
    l2_us_per_gb: float = 0.33
    hbm_us_per_gb: float = 43.7


CONSTANTS = Constants()
