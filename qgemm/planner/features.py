"""What the cost model needs of each config: counts of lines, bytes and issue slots."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qgemm.planner.config.footprint import SECOND_PRODUCT_CYCLES, footprint
from qgemm.planner.config.kernel import (
    DEQUANT_CHUNK,
    LINE_BYTES,
    STRIP_ROWS,
    WARP,
    WARPGROUP_ROWS,
    Candidate,
)
from qgemm.planner.config.placement import least_placed_bytes, releases_before_epilogue
from qgemm.planner.config.roles import COPIERS
from qgemm.planner.decoding import decoding_slots, fragment_slots
from qgemm.values import round_up

Array = NDArray[Any]

_SCALE_SLOTS = 12  # to load a scale that many columns share, and multiply it by the rows'
_THREAD_STORE_CYCLES = 12  # an element, where threads store in place of TMA
_COPY_SLOTS = 40  # to copy 32 words of scales: unmeasured, so high enough to favour TMA
_LANES = 4 * WARP  # of an SM's four schedulers


class CostFeatures(NamedTuple):
    """Columns, with a row for each candidate."""

    tile_m: Array
    tile_n: Array
    tile_k: Array
    cluster_m: Array
    cluster_n: Array
    cluster_k: Array
    pingpong_groups: Array
    swap_ab: Array
    overlaps: Array  # whether the tensor cores go on without the consumers
    splits: Array
    split_sums: Array  # that a part stores
    reduce_groups: Array  # that each add up their own rows of a split tile
    portions: Array  # of such a group's rows, that different parts add up
    stages: Array
    extra_stages: Array  # for a single wave
    product_bytes: Array  # a stage's multiply-adds, times the bytes of an element
    smem_bytes: Array  # read and written for one stage
    lines: Array  # that arrive for one stage
    copying_slots: Array  # that copying a stage's block scales takes from the warps that multiply
    fetched_lines: Array  # those of them that this CTA fetches by TMA
    least_placed_bytes: Array
    releases_before_epilogue: Array  # if it is placed
    edge_lines: Array  # of the small boxes that load A at the edge, or 0
    boxes: Array  # that the busier loader warp issues for one stage
    lone_loader: Array  # whether one warp loads both operands by TMA
    scale_copies: Array  # that a thread issues for one stage's scales in blocks of 128
    a_bytes: Array  # of one stage, by any route
    b_bytes: Array
    stored_lines: Array  # of one tile
    epi_buffers: Array
    dequant_slots: Array  # that one thread of the dequantising warps issues for one stage
    fragment_slots: Array  # that one scheduler issues to dequantise a stage in registers
    uses_warp_mma: Array
    decodes_across_stages: Array  # whether that overlaps the stage before
    promotions: Array  # of one warp, for one stage
    promotion_slots: Array  # that one thread issues for them all
    promoted_slots: Array  # that all threads do
    waited_share: Array  # of the tensor cores' time, that a promoting warp waits out
    waits_a_stage_ahead: Array
    double_buffers_sums: Array
    transposed_sums: Array
    transposing_rounds: Array
    held_sums: Array  # of one thread, in the epilogue
    epilogue_cycles: Array  # issue slots of one tile, on one of the SM's four schedulers
    epi_tiles: Array  # of one warp, for one tile

    @staticmethod
    def of(candidates: Sequence[Candidate]) -> "CostFeatures":
        in_order = itemgetter(*CostFeatures._fields)
        rows = [in_order(_loading(x) | _multiplying(x) | _finishing(x)) for x in candidates]
        return CostFeatures(*np.array(rows, float).T.copy()[:, :, None])

    def take(self, rows: slice) -> "CostFeatures":
        return CostFeatures(*(column[rows] for column in self))


def _loading(candidate: Candidate) -> dict[str, float]:
    config, loads = candidate.config, candidate.loads
    arithmetic, is_alone = config.desc.arithmetic, config.role["loader"].warps == 1
    copied_scales = sum(f.extent * f.k_tiles for f in config.microscale_loads if f.by == "copy")
    copiers = WARP * sum(role.warps for role in config.roles if role.name in COPIERS)
    return {
        "scale_copies": sum(math.ceil(load.entries / copiers) for load in config.copied_scales),
        **dict(zip(("cluster_m", "cluster_n"), config.cluster, strict=True)),
        "cluster_k": config.cluster_k,
        "stages": config.stages,
        "extra_stages": config.extra_stages,
        "least_placed_bytes": least_placed_bytes(config),
        "releases_before_epilogue": releases_before_epilogue(config),
        "edge_lines": loads[0].edge_lines,
        "lone_loader": is_alone and all(load.by == "tma" for load in loads),
        "boxes": (sum if is_alone else max)(
            (load.boxes // load.sharers + 1) * (load.by == "tma") for load in loads
        ),
        "lines": sum(load.boxes * load.box.lines for load in loads) + copied_scales / 2,
        "copying_slots": arithmetic.block_scaled * copied_scales / WARP * _COPY_SLOTS,
        "fetched_lines": sum(f.boxes * f.box.lines / f.sharers for f in loads if f.by == "tma"),
        **{f"{load.name}_bytes": load.loaded_bytes for load in loads},
        "dequant_slots": sum(
            math.ceil(load.extent / 64) * DEQUANT_CHUNK * decoding_slots(config.desc, load.name)
            for load in loads
            if load.by == "dequant"
        ),
    }


def _multiplying(candidate: Candidate) -> dict[str, float]:
    config, m = candidate.config, candidate.rows
    (_, n, k), arithmetic = config.tile, config.desc.arithmetic
    warps = config.mma_groups * config.mma_group_warps
    sums = m * n / (warps * WARP) * arithmetic.promotes
    # Only WGMMA makes a warp wait for each part of its sums.
    waits = config.arch == "sm90"
    promotions = 2 * sums / config.mma_columns if waits else arithmetic.promotes
    by_column = arithmetic.b.scale_at == "promotion" and arithmetic.b.scale.along_k
    each_its_own = config.scale_loads if config.swap_ab else by_column
    shared_scales = sum(load.entries for load in config.scale_loads if load.run > 1)
    in_registers = config.dequantizes_in_registers
    fragment = in_registers and n * k / _LANES * fragment_slots(config)
    slots = sums * (2 if each_its_own else 1) + promotions * shared_scales * _SCALE_SLOTS
    if in_bytes := arithmetic.decodes_to_bytes:  # its WGMMAs were seen to hide none of these
        slots, fragment = slots + sums * arithmetic.a.staged.integer + fragment / 2, 0
    reads = config.smem_reads - candidate.trim * LINE_BYTES * n / WARPGROUP_ROWS
    transposes = config.swap_ab and not config.stores_transposed
    return {
        **{"tile_m": m, "tile_n": n, "tile_k": k},
        "pingpong_groups": config.pingpong_groups,
        "swap_ab": config.swap_ab,
        "overlaps": bool(config.tmem) and not (arithmetic.promotes or in_registers),
        "splits": config.splits,
        "split_sums": (round_up(m, STRIP_ROWS) if config.portions > 1 else config.tile[0]) * n,
        "reduce_groups": config.reduce_groups,
        "portions": min(config.portions, math.ceil(m / STRIP_ROWS)),
        "product_bytes": m * n * k * arithmetic.staged_bits / 8,
        "smem_bytes": reads + sum(load.stage_bytes for load in candidate.loads),
        "fragment_slots": fragment,
        "uses_warp_mma": config.uses_warp_mma,
        "decodes_across_stages": config.decodes_across_stages,
        "promotions": promotions,
        "promotion_slots": slots,
        "promoted_slots": sums * warps * WARP * (1 + len(config.scale_loads)),
        "waited_share": 1 if in_bytes else waits * 4 / warps,
        "waits_a_stage_ahead": config.waits_a_stage_ahead,
        "double_buffers_sums": config.double_buffers_sums,
        "transposed_sums": transposes * m * n,
        "transposing_rounds": min(2 * config.strips, m // 8) * transposes
        + math.ceil(m / STRIP_ROWS / config.output_slots) * config.stores_transposed,
        "held_sums": config.strips * config.epilogue_width / (4 if m == 8 else 2),
    }


def _finishing(candidate: Candidate) -> dict[str, float]:
    config, m = candidate.config, candidate.rows
    n, staging = config.epilogue_width, config.staging
    by_threads = sum(
        2.0**p.columns.exponent for p in staging.epi_tiles[0].stores if p.transport == "threads"
    )
    each = footprint(config.desc.program).cycles + by_threads * _THREAD_STORE_CYCLES
    each += config.desc.has_second_product * SECOND_PRODUCT_CYCLES
    warps_a_scheduler = math.ceil(config.epilogue_warps / config.cluster_k / 4)
    lines = sum(
        transfer.nbytes // transfer.box.pitch
        for epi_tile in staging.epi_tiles
        for transfer in epi_tile.stores
    )
    return {
        "stored_lines": m // STRIP_ROWS * lines * config.column_shares,
        "epi_buffers": staging.buffers,
        "epilogue_cycles": each * config.strips * n / 2 * warps_a_scheduler,
        "epi_tiles": config.strips * len(staging.epi_tiles),
    }
