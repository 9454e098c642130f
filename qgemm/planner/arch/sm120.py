"""The legal plans on RTX Blackwell, and what each needs of an SM."""

from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.build import (
    ArchConfig,
    TileShapes,
    check_room,
    check_tiling,
    stage_releases,
)
from qgemm.planner.config.kernel import (
    COOPERATIVE,
    K_BLOCKS,
    LINE_BYTES,
    PINGPONG,
    STRIP_ROWS,
    TileConfig,
)
from qgemm.planner.config.loads import line_depth, plan_loads
from qgemm.planner.config.roles import BESIDE_ACCUMULATOR, register_roles
from qgemm.planner.target import Target

SHAPES = {COOPERATIVE: TileShapes((128, 256)), PINGPONG: TileShapes((64, 128))}
CLUSTERS = ((1, 1),)  # there is no multicast
CLUSTER_SPLITS = ()
_SCHEDULERS = ("static", "dynamic", "one_tile")
_MMA_COLUMNS = 8
_SPLIT_SCALE_STATE = 24  # registers that ptxas takes to split K under block scales


def _fragment_registers(desc: GemmDesc, tiling: TileConfig, strips: int) -> int:
    if desc.arithmetic.promotes:  # a stage of A and of 16 columns of B, and sums on their way
        return 4 * K_BLOCKS * (strips + 1) + 16 * strips
    # B's fragments are refilled as they are used, and A's and the scales are held twice.
    n = tiling.tile[1]
    scales = 2 + n // 16 + _SPLIT_SCALE_STATE * tiling.splits
    return n // 4 + 8 * strips + desc.arithmetic.block_scaled * scales


def arch_config(desc: GemmDesc, tiling: TileConfig, target: Target) -> ArchConfig:
    """A warp multiplies its strips by the tile's whole width, as the epilogue wants them."""
    check_tiling(desc, tiling, SHAPES, CLUSTERS, _SCHEDULERS)
    m, n = tiling.tile
    warps = 4 if tiling.layout.pingpong else 8  # to a tile
    strips, tile = m // STRIP_ROWS // warps, (m, n, line_depth(desc))
    held = strips * n // 2 + _fragment_registers(desc, tiling, strips)
    loads = plan_loads(desc, tile, tiling.cluster)
    sharing = "take tiles in turn" if tiling.layout.pingpong else "share each tile"
    roles = register_roles(
        desc, loads, 2, held, f"warp MMA, then the epilogue; 2 warpgroups {sharing}"
    )
    check_room(tiling, held, roles[-1].registers - BESIDE_ACCUMULATOR)
    # ptxas delays each promotion and keeps its sums alive, so leave room for a second set.
    held += desc.arithmetic.promotes * strips * n // 2
    reads = (m + warps * n) * LINE_BYTES
    releases = stage_releases(tiling, loads, warps)
    return ArchConfig(tile, loads, roles, 4, held, _MMA_COLUMNS, reads, ("consumer",), releases)
