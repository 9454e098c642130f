"""The legal plans on data-centre Blackwell, and what each needs of an SM."""

import math

from qgemm.errors import PlanError
from qgemm.frontend.storage import ALIGNMENT
from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.build import (
    ArchConfig,
    SearchLimits,
    TileShapes,
    check_room,
    check_tiling,
)
from qgemm.planner.config.kernel import (
    COOPERATIVE,
    SCHEDULERS,
    Arrivals,
    PipelineConfig,
    Region,
    Role,
    TileConfig,
)
from qgemm.planner.config.loads import StageLoads, line_depth, plan_loads
from qgemm.planner.config.roles import (
    BESIDE_ACCUMULATOR,
    dequant_role,
    helper_role,
    in_order,
    leading_roles,
)
from qgemm.planner.config.smem import MAX_STAGES, lay_out
from qgemm.planner.config.swapped import (
    fetched_blocks,
    swapped_depth,
    transposing_bytes,
    useful_stages,
)
from qgemm.planner.target import Target

LANES, COLUMNS = 128, 512  # of TMEM; each lane has a row of a CTA's tile, or if swapped a column
SCALE_TILE_COLUMNS = 4  # that one tile of scales takes there
PROMOTED_COLUMNS = 32  # that a consumer loads and adds at a time
_ACCUMULATOR_ALIGNMENT = 16  # columns
_DECODED_STAGES = 2  # of a narrow B, in TMEM
_DECODING_REGISTERS = 48  # a group's fragments, and two groups' codes

SHAPES = {
    COOPERATIVE: TileShapes((LANES, 2 * LANES)),  # of one CTA, and of a pair
    COOPERATIVE._replace(swap_ab=True): TileShapes(range(16, LANES + 1, 16), (LANES,)),
}
CLUSTERS = ((1, 1), (2, 1), (1, 2))
CLUSTER_SPLITS = (2, 3, 4, 8)
LIMITS = SearchLimits(split_tile=math.inf)  # a taller tile is two CTAs'
_PINNABLE_CLUSTERS = (*CLUSTERS, (2, 2))
_CONSUMER_WARPS = 8
_WITHOUT_INT8 = "sm_103a"


def arch_config(desc: GemmDesc, tiling: TileConfig, target: Target) -> ArchConfig:
    check_tiling(desc, tiling, SHAPES, _PINNABLE_CLUSTERS, SCHEDULERS, splits_in_clusters=True)
    (m, n), (down, across), arithmetic = tiling.tile, tiling.cluster, desc.arithmetic
    integers, paired = arithmetic.a.staged.integer, m > LANES
    if integers and target.chip == _WITHOUT_INT8:
        raise PlanError(f"{target.name} has no int8 tensor-core instruction; use FP8 or bfloat16")
    if paired and down != 2:
        raise PlanError(f"a tile of {m} rows is a pair of CTAs, so it needs a cluster of 2 along M")
    if paired and integers and n % 32:
        raise PlanError(f"a pair of CTAs multiplies int8 only where n is a multiple of 32, not {n}")
    swap_ab = tiling.layout.swap_ab
    if tiling.cluster != (1, 1) and (swap_ab or tiling.cluster_k > 1):
        raise PlanError("on sm100, a swapped tile and cluster_k each need cluster=(1, 1)")

    tile = (m, n, swapped_depth(desc, tiling, 1)) if swap_ab else (LANES, n, line_depth(desc))
    columns, decodes = m if swap_ab else n, swap_ab and arithmetic.dequantizes("b")
    loads = plan_loads(desc, tile, tiling.cluster, paired, narrow_b=decodes)
    for load in loads.operands:  # for a pair's 8-bit B, the manual's rule that n is in steps of 32
        if load.box.pitch < ALIGNMENT:
            raise PlanError(f"this tile would read {load.name} across K in runs of under 16 bytes")
    roles = _roles(desc, loads, paired, swap_ab)
    held = (columns + arithmetic.promotes * PROMOTED_COLUMNS) // 2
    held += decodes * (_DECODING_REGISTERS + 2 * fetched_blocks(desc, 1, tile[2]))
    check_room(tiling, held, roles[-1].registers - BESIDE_ACCUMULATOR)

    # Beside the accumulators, TMEM holds B once it is decoded, or else one stage of block scales.
    beside = {f"decoded b {i}": tile[2] // 2 for i in range(_DECODED_STAGES * decodes)} or {
        f"{load.name} scale columns": load.row_tiles * load.k_tiles * SCALE_TILE_COLUMNS
        for load in loads.microscales
    }
    accumulators, tmem = _tmem(columns, 4 if arithmetic.promotes else 2, beside)
    drained = Arrivals(1, _CONSUMER_WARPS * (1 + paired))
    pipelines = [PipelineConfig("accumulator", accumulators, ("issuer",), ("consumer",), drained)]
    if decodes:
        decoded = Arrivals(_CONSUMER_WARPS, 1)
        pipelines.append(
            PipelineConfig("decoded b", _DECODED_STAGES, ("consumer",), ("issuer",), decoded)
        )
    regions = [("tensor memory address", ALIGNMENT)]
    if tiling.scheduler == "clc":
        pipelines.append(
            PipelineConfig("launch control", 1, ("scheduler",), ("scheduler",), Arrivals(1, 1))
        )
        regions.append(("launch control", ALIGNMENT))
    if paired:  # a barrier for each stage
        pipelines.append(
            PipelineConfig("peer", MAX_STAGES, ("issuer",), ("issuer",), Arrivals(1, 1))
        )

    # Every issuer that reads what this CTA loads commits once, and consumers read the scales.
    # Consumers that decode B have done with a stage before the issuer starts on it.
    commits = across if paired else down + across - 1
    return ArchConfig(
        tile=tile,
        loads=loads,
        roles=roles,
        mma_group_warps=_CONSUMER_WARPS,
        held_registers=held,
        mma_columns=columns,
        smem_reads=sum(load.stage_bytes for load in loads.operands),
        stage_readers=("issuer", "consumer") if loads.scales or decodes else ("issuer",),
        stage_releases=commits + _CONSUMER_WARPS * bool(loads.scales),
        pipelines=tuple(pipelines),
        regions=tuple(regions),
        tmem=tmem,
        useful_stages=useful_stages(desc, loads) if swap_ab else MAX_STAGES,
        transposing_bytes=swap_ab * transposing_bytes(n),
    )


def _tmem(n: int, most: int, beside: dict[str, int]) -> tuple[int, tuple[Region, ...]]:
    """The accumulators that the issuer may fill ahead, and TMEM's layout.

    Where a second accumulator does not fit, it overlaps the first, as in CUTLASS. The next product
    then waits only for the columns that they share to be read.
    """
    room = (COLUMNS - sum(beside.values())) // _ACCUMULATOR_ALIGNMENT * _ACCUMULATOR_ALIGNMENT
    count = min(room // n, most)
    starts = range(0, count * n, n) if count > 1 else (0, room - n)
    accumulators = (Region(f"accumulator {i}", start, n) for i, start in enumerate(starts))
    beyond = (region._replace(offset=starts[-1] + n + region.offset) for region in lay_out(beside))
    return count, (*accumulators, *beyond)


def _roles(desc: GemmDesc, loads: StageLoads, paired: bool, swap_ab: bool) -> tuple[Role, ...]:
    routes = loads.routes
    copies = routes.gather or routes.copy
    if routes.dequant:
        leader, copier, dequant, consumer = (40, 56, 112, 136) if copies else (40, 0, 120, 176)
    else:
        leader, copier, dequant, consumer = (40, 72, 0, 200) if copies else (56, 0, 0, 224)
    issuing = "issues tcgen05.mma" + ", or in a pair's second CTA reports its stages" * paired
    # A and B each get a loader warp, unless the fourth warp of that warpgroup has rows to zero.
    is_free = copies or not any(storage.zero_unowned for storage in desc.storages)
    loaders = 2 if is_free and all(load.by == "tma" for load in loads.operands) else 1
    if copies:
        helpers = [("spare", 1, leader, "idle")] * (2 - loaders)
        helpers.append(helper_role(desc, routes, 4, copier))
    else:
        helpers = [helper_role(desc, routes, 1, leader)] * (2 - loaders)
    draining = "promotes each stage's sum" if loads.scales else "drains tensor memory"
    if swap_ab:
        decoding = "dequantises B into tensor memory, " * desc.arithmetic.dequantizes("b")
        draining = f"{decoding}{draining}, transposes"
    return in_order(
        [
            ("issuer", 1, leader, f"{issuing}; owns tensor memory"),
            *leading_roles(routes, leader, loaders),
            *helpers,
            *dequant_role(routes, dequant),
            ("consumer", _CONSUMER_WARPS, consumer, f"{draining}, then the epilogue"),
        ]
    )
