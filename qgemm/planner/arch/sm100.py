"""The legal plans on data-centre Blackwell, and what each needs of an SM."""

from qgemm.errors import PlanError
from qgemm.frontend.storage import ALIGNMENT
from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.build import ArchConfig, TileShapes, check_room, check_tiling
from qgemm.planner.config.kernel import (
    COOPERATIVE,
    LINE_BYTES,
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
from qgemm.planner.target import Target

LANES, COLUMNS = 128, 512  # of TMEM; a CTA's tile has a row in each lane
SCALE_TILE_COLUMNS = 4  # that one tile of scales takes there
PROMOTED_COLUMNS = 32  # that a consumer loads and adds at a time
_ACCUMULATOR_ALIGNMENT = 16  # columns

SHAPES = {COOPERATIVE: TileShapes((LANES, 2 * LANES))}  # of one CTA, and of a pair
CLUSTERS = ((1, 1), (2, 1), (1, 2))
CLUSTER_SPLITS = ()
_PINNABLE_CLUSTERS = (*CLUSTERS, (2, 2))
_CONSUMER_WARPS = 8
_WITHOUT_INT8 = "sm_103a"


def arch_config(desc: GemmDesc, tiling: TileConfig, target: Target) -> ArchConfig:
    check_tiling(desc, tiling, SHAPES, _PINNABLE_CLUSTERS, SCHEDULERS)
    (m, n), (down, across), arithmetic = tiling.tile, tiling.cluster, desc.arithmetic
    integers, paired = arithmetic.a.staged.integer, m > LANES
    if integers and target.chip == _WITHOUT_INT8:
        raise PlanError(f"{target.name} has no int8 tensor-core instruction; use FP8 or bfloat16")
    if paired and down != 2:
        raise PlanError(f"a tile of {m} rows is a pair of CTAs, so it needs a cluster of 2 along M")
    if paired and integers and n % 32:
        raise PlanError(f"a pair of CTAs multiplies int8 only where n is a multiple of 32, not {n}")

    tile = (LANES, n, line_depth(desc))
    loads = plan_loads(desc, tile, tiling.cluster, paired)
    roles = _roles(desc, loads, paired)
    held = (n + arithmetic.promotes * PROMOTED_COLUMNS) // 2
    check_room(tiling, held, roles[-1].registers - BESIDE_ACCUMULATOR)

    accumulators, tmem = _tmem(loads, n, 4 if arithmetic.promotes else 2)
    drained = Arrivals(1, _CONSUMER_WARPS * (1 + paired))
    pipelines = [PipelineConfig("accumulator", accumulators, ("issuer",), ("consumer",), drained)]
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
    commits = across if paired else down + across - 1
    return ArchConfig(
        tile=tile,
        loads=loads,
        roles=roles,
        mma_group_warps=_CONSUMER_WARPS,
        held_registers=held,
        mma_columns=n,
        smem_reads=sum(load.extent for load in loads.operands) * LINE_BYTES,
        stage_readers=("issuer", "consumer") if loads.scales else ("issuer",),
        stage_releases=commits + _CONSUMER_WARPS * bool(loads.scales),
        pipelines=tuple(pipelines),
        regions=tuple(regions),
        tmem=tmem,
    )


def _tmem(loads: StageLoads, n: int, most: int) -> tuple[int, tuple[Region, ...]]:
    """The accumulators that the issuer may fill ahead, and TMEM's layout with one stage of scales.

    Where a second accumulator does not fit, it overlaps the first, as in CUTLASS. The next product
    then waits only for the columns that they share to be read.
    """
    scales = {
        f"{load.name} scale columns": load.row_tiles * load.k_tiles * SCALE_TILE_COLUMNS
        for load in loads.microscales
    }
    room = (COLUMNS - sum(scales.values())) // _ACCUMULATOR_ALIGNMENT * _ACCUMULATOR_ALIGNMENT
    count = min(room // n, most)
    starts = range(0, count * n, n) if count > 1 else (0, room - n)
    accumulators = (Region(f"accumulator {i}", start, n) for i, start in enumerate(starts))
    beyond = (region._replace(offset=starts[-1] + n + region.offset) for region in lay_out(scales))
    return count, (*accumulators, *beyond)


def _roles(desc: GemmDesc, loads: StageLoads, paired: bool) -> tuple[Role, ...]:
    copies, dequantizes = loads.names("gather") or loads.names("copy"), loads.names("dequant")
    if dequantizes:
        leader, copier, dequant, consumer = (40, 56, 112, 136) if copies else (40, 0, 120, 176)
    else:
        leader, copier, dequant, consumer = (40, 72, 0, 200) if copies else (56, 0, 0, 224)
    issuing = "issues tcgen05.mma" + ", or in a pair's second CTA reports its stages" * paired
    # A and B each get a loader warp, unless the fourth warp of that warpgroup has rows to zero.
    is_free = copies or not any(storage.zero_unowned for storage in desc.storages)
    loaders = 2 if is_free and all(load.by == "tma" for load in loads.operands) else 1
    if copies:
        helpers = [("spare", 1, leader, "idle")] * (2 - loaders)
        helpers.append(helper_role(desc, loads, 4, copier))
    else:
        helpers = [helper_role(desc, loads, 1, leader)] * (2 - loaders)
    draining = "promotes each stage's sum" if loads.scales else "drains tensor memory"
    return in_order(
        [
            *leading_roles(loads, leader, loaders),
            ("issuer", 1, leader, f"{issuing}; owns tensor memory"),
            *helpers,
            *dequant_role(loads, dequant),
            ("consumer", _CONSUMER_WARPS, consumer, f"{draining}, then the epilogue"),
        ]
    )
