"""The cost model's constants, each with its meaning."""

from typing import NamedTuple

from qgemm.planner.target import TARGETS

FITTED = TARGETS["h200"]  # the constants that follow a GPU's size are this one's


class Constants(NamedTuple):
    """Fitted by benchmarks/fit.py, to sweeps on an H200."""

    # Launching.
    launch_us: float = 0.335  # from launch to the first stage's arrival
    turnover_us: float = 0.0376  # more, if it needs SMs that the last such launch still holds
    cluster_us: float = 0.281  # more, to start a cluster
    late_start_us: float = 0.0488  # more, if it needs the SMs that are the last to fall free
    relaunch_us: float = 1.89  # between two waves of a grid that is not persistent

    # One SM's loads.
    load_latency: float = 1160.0  # cycles from releasing a stage to finding it full again
    multicast_latency: float = 716.0  # more cycles to refill a stage that a cluster shares
    latency_drag: float = 0.0312  # the share of the loads' latency that slows a stage even so
    miss_latency: float = 812.0  # the same at the start of a tile, whose lines may be in HBM
    box_cycles: float = 52.5  # for a loader warp to issue a box, or to open a stage
    lone_loader_cycles: float = 286.0  # more, where one warp loads both operands
    scale_copy_cycles: float = 75.2  # for a fetcher warp to issue one copy of scales
    load_line_cycles: float = 0.335  # for one SM to fetch a line from L2
    cold_line_cycles: float = 1.03  # more, for a line that is still on its way from HBM
    cold_readers: float = 3.38  # about this many of a line's readers find it so
    crowding_cost: float = 1.3  # more for each line, when both SMs of a TPC are fetching
    clustered_crowding: float = 0.354  # how far a cluster's CTAs share TPCs in a half-empty GPU
    gather_line_cycles: float = 1.2  # to fetch a line with cp.async
    arrival_line_cycles: float = 1.26  # for a line to land in shared memory, multicast or not

    # L2 and HBM.
    l2_bytes_per_us: float = 8.56e6  # to all SMs together
    merging_groups: float = 5.66  # of SMs, whose requests for one line merge on the way to L2
    l2_drag: float = 0.0124  # the share of L2's time that slows a stage even so
    crossing_drag: float = 0.0424  # the same for lines that each of L2's two halves must fetch
    hot_line_cycles: float = 1.38  # for L2 to serve one line to each of its readers
    sm_hbm_bytes_per_cycle: float = 33.9  # that one SM can draw from HBM
    hbm_crowding_cost: float = 0.439  # more for each of those bytes, when both SMs of a TPC draw
    rereading_cost: float = 0.189  # more from HBM, when both halves of L2 want a line

    # More for each of those, where an operand's lines straddle two of L2's.
    straddling_line_cost: float = 1.05
    straddling_l2_cost: float = 0.119
    straddling_hot_cost: float = 1.24
    straddling_hbm_cost: float = 0.00979

    # Multiplying.
    stage_cycles: float = 186.0  # at least, since each WGMMA of a stage waits for the last
    smem_bytes_per_cycle: float = 215.0  # operand reads and TMA writes together
    promotion_cycles: float = 20.5  # from a WGMMA's end to the next one's start, beside the adding
    promotion_slot_cycles: float = 2.99
    stage_wait_cycles: float = 60.0  # fewer, where a WGMMA hides the wait for the next stage
    double_buffered_share: float = 0.8  # of the rest, that the next stage's WGMMAs do not hide
    promoting_multicast_cost: float = 0.045  # more, when promoting warps also wait for a peer
    dequant_cycles: float = 683.0  # to wait for a stage's loads, and fence its stores
    dequant_slot_cycles: float = 1.63
    fragment_cycles: float = 497.0  # to dequantise in registers: the first loads, the last WGMMA
    fragment_slot_cycles: float = 1.14
    fragment_wait: float = 0.329  # the share of tensor-core time that dequantising does not overlap
    ahead_fragment_wait: float = 0.126  # the same, when it runs a stage ahead
    warp_mma_cycles: float = 348.0  # `fragment_cycles` and `fragment_wait`, for warp MMA
    warp_mma_wait: float = 0.5

    # The epilogue.
    tile_cycles: float = 2040.0  # to drain the tensor cores and take the next tile
    step_cycles: float = 177.0  # to fence and send one sub-tile
    slot_cycles: float = 21.3  # more, to wait for a single buffer
    issue_cycles: float = 0.758  # for each issue slot that the epilogue counts
    store_line_cycles: float = 0.0714  # for one SM to write a line to L2
    transposing_cycles: float = 0.0739  # for each sum of a swapped tile
    round_cycles: float = 108.0  # more, for each round of that

    # Splitting K.
    splitting_cost: float = 0.012  # more, for a kernel that can split K through global memory
    fixup_cycles: float = 1710.0  # for a split tile's parts to publish their sums and be counted
    part_cycles: float = 14.3  # more, for each part that the last one adds
    partial_line_cycles: float = 3.87  # for one SM to write or read a line of sums
    spread_cost: float = 0.444  # of reading them, where each part's SM takes some of the rows
    portions_cost: float = 0.8  # of reading one part's, where all the parts' warps share that
    streaming_cost: float = 0.25  # more, for streamed tiles, which share less in L2
    cluster_sum_cycles: float = 67.6  # for a cluster's parts to signal each other
    sent_sum_cycles: float = 0.238  # for each sum that a CTA sends to another
    added_sum_cycles: float = 3.51  # for each that a thread of the host adds

    # A busy GPU runs at its power limit, so all that it does also slows its clock.
    tensor_us_per_tflop: float = 251.0
    promotion_us_per_tslot: float = 11.1
    smem_us_per_gb: float = 2.25
    l2_us_per_gb: float = 0.162
    hbm_us_per_gb: float = 44.9


CONSTANTS = Constants()
