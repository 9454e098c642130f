"""The legal plans on RTX Blackwell, and what each needs of an SM."""

from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.build import (
    ArchConfig,
    SearchLimits,
    TileShapes,
    check_room,
    check_tiling,
    stage_releases,
)
from qgemm.planner.config.kernel import (
    COOPERATIVE,
    K_BLOCKS,
    PINGPONG,
    STRIP_ROWS,
    TileConfig,
)
from qgemm.planner.config.loads import line_depth, plan_loads
from qgemm.planner.config.roles import BESIDE_ACCUMULATOR, register_roles
from qgemm.planner.config.swapped import fetched_blocks, swapped_depth, transposing_bytes
from qgemm.planner.target import Target

_SWAPPED_HEIGHTS = range(16, 65, 16)
SHAPES = {
    COOPERATIVE: TileShapes((128, 256)),
    PINGPONG: TileShapes((64, 128)),
    COOPERATIVE._replace(swap_ab=True): TileShapes(_SWAPPED_HEIGHTS, (128,)),
    PINGPONG._replace(swap_ab=True): TileShapes(_SWAPPED_HEIGHTS, (64,)),
}
CLUSTERS = ((1, 1),)  # there is no multicast
CLUSTER_SPLITS = (2, 3, 4, 8)
LIMITS = SearchLimits(block_scaled_stages=2)  # no more of the best such tile fit
_SCHEDULERS = ("static", "dynamic", "one_tile")
_MMA_COLUMNS = 8
_LARGEST_STAGE = 16 * 128 * 256  # multiply-adds; three such stages fit
_DECODING_REGISTERS = 32  # two groups' codes, at 4 bits, and a fragment of each operand
_SPLIT_SCALE_STATE = 24  # registers that ptxas takes to split K under block scales


def _fragment_registers(desc: GemmDesc, tiling: TileConfig, strips: int) -> int:
    if desc.arithmetic.promotes:  # a stage of A and of 16 columns of B, and sums on their way
        return 4 * K_BLOCKS * (strips + 1) + 16 * strips
    # B's fragments are refilled as they are used, and A's and the scales are held twice.
    n = tiling.tile[not tiling.layout.swap_ab]
    scales = 2 + n // 16 + _SPLIT_SCALE_STATE * tiling.splits
    return n // 4 + 8 * strips + desc.arithmetic.block_scaled * scales


def arch_config(desc: GemmDesc, tiling: TileConfig, target: Target) -> ArchConfig:
    """A warp multiplies its strips by the tile's whole width, as the epilogue wants them.

    In a swapped tile it multiplies one strip of B by the whole height.
    """
    check_tiling(desc, tiling, SHAPES, CLUSTERS, _SCHEDULERS, splits_in_clusters=True)
    swap_ab, warps = tiling.layout.swap_ab, 4 if tiling.layout.pingpong else 8  # to a tile
    rows, columns = tiling.tile[::-1] if swap_ab else tiling.tile
    strips, decodes = rows // STRIP_ROWS // warps, swap_ab and desc.arithmetic.dequantizes("b")
    depth = swapped_depth(desc, tiling, strips, _LARGEST_STAGE) if swap_ab else line_depth(desc)
    held = strips * columns // 2 + _fragment_registers(desc, tiling, strips)
    held += decodes * (_DECODING_REGISTERS + 2 * fetched_blocks(desc, strips, depth))
    tile = (*tiling.tile, depth)
    loads = plan_loads(desc, tile, tiling.cluster, narrow_b=decodes)
    sharing = "take tiles in turn" if tiling.layout.pingpong else "share each tile"
    duty = "dequantises B, then " * decodes + "warp MMA" + " on B by A; transposes" * swap_ab
    roles = register_roles(
        desc, loads, 2, held, f"{duty}, then the epilogue; 2 warpgroups {sharing}"
    )
    check_room(tiling, held, roles[-1].registers - BESIDE_ACCUMULATOR)
    # ptxas delays each promotion and keeps its sums alive, so leave room for a second set.
    held += desc.arithmetic.promotes * strips * columns // 2
    once, by_all = loads.operands[::-1] if swap_ab else loads.operands
    return ArchConfig(
        tile=tile,
        loads=loads,
        roles=roles,
        mma_group_warps=warps if swap_ab else 4,
        held_registers=held,
        mma_columns=_MMA_COLUMNS,
        smem_reads=once.stage_bytes + warps * by_all.stage_bytes,
        stage_readers=("consumer",),
        stage_releases=stage_releases(tiling, loads, warps),
        transposing_bytes=swap_ab * transposing_bytes(tiling.tile[1]),
    )
