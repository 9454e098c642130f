"""The legal plans on Hopper, and what each needs of an SM."""

from qgemm.errors import PlanError
from qgemm.frontend.ir.program import Output
from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.build import (
    TILE_WIDTHS,
    TRIMMED_ROWS,
    ArchConfig,
    SearchLimits,
    TileShapes,
    check_room,
    check_tiling,
    stage_releases,
)
from qgemm.planner.config.kernel import (
    COOPERATIVE,
    LINE_BYTES,
    PINGPONG,
    STRIP_ROWS,
    WARP,
    Role,
    TileConfig,
    stores_transposed,
)
from qgemm.planner.config.loads import StageLoads, line_depth, plan_loads
from qgemm.planner.config.roles import BESIDE_ACCUMULATOR, launch_registers, register_roles
from qgemm.planner.config.swapped import (
    column_shares,
    fetched_blocks,
    stages_beside_l1,
    swapped_depth,
    transposing_bytes,
    useful_stages,
)
from qgemm.planner.target import Target
from qgemm.values import ceil_div

WGMMA_ROWS = 64

CLUSTER_SPLITS = (2, 3, 4, 6, 8)  # of K, that the planner tries
LIMITS = SearchLimits(split_cluster=2)
_SWAPPED_HEIGHTS = range(8, 257, 8)
SHAPES = {
    COOPERATIVE: TileShapes((128, 192, 256)),
    PINGPONG: TileShapes((64, 128, 192)),
    COOPERATIVE._replace(swap_ab=True): TileShapes(_SWAPPED_HEIGHTS, (128, 192, 256)),
    PINGPONG._replace(swap_ab=True): TileShapes(_SWAPPED_HEIGHTS, (64,)),
}
CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))
_PINNABLE_CLUSTERS = (*CLUSTERS, (4, 2), (2, 4), (8, 1), (1, 8))
_SCHEDULERS = ("static", "dynamic", "one_tile")
_FRAGMENT_ADDRESSES = 8  # registers, with those that put a fragment's words in order
_TALLEST_ALONE = 128  # rows of a swapped tile that one warpgroup transposes and multiplies
_LEAST_TRIMMED = 128 * 128  # elements of a tile
_LARGEST_BARE = 192 * 256  # that has three stages beside its output slots
_SCALE_BLOCK = 128
_WIDEST_PROMOTED = 128, 256, _SCALE_BLOCK
_TALLEST_WHOLE = 160  # rows of 8-bit A by 4-bit weights whose sums and totals fit in registers


def arch_config(desc: GemmDesc, tiling: TileConfig, target: Target) -> ArchConfig:
    check_tiling(desc, tiling, SHAPES, _PINNABLE_CLUSTERS, _SCHEDULERS, splits_in_clusters=True)
    config = (_swapped if tiling.layout.swap_ab else _upright)(desc, tiling)
    return _transposing(desc, tiling, config) if desc.transposed_operand else config


def _transposing(desc: GemmDesc, tiling: TileConfig, config: ArchConfig) -> ArchConfig:
    """The operand that gives the instruction its rows goes by registers."""
    swap_ab, name = tiling.layout.swap_ab, desc.transposed_operand
    load = config.loads.operands[swap_ab]
    if load.name != name or load.box.pitch != LINE_BYTES:
        raise PlanError(f"to transpose {name}, WGMMA needs whole lines of it as its rows")
    # A warpgroup waits out each stage. Unless memory is the bound, another must fill the gaps.
    if tiling.layout.pingpong and not (swap_ab and tiling.tile[0] <= _TALLEST_ALONE):
        raise PlanError(f"to transpose {name}, this tile needs the cooperative schedule")
    warps = config.roles[-1].warps // tiling.layout.pingpong_groups
    held = config.held_registers + load.stage_bytes // (4 * warps * WARP) + _FRAGMENT_ADDRESSES
    duty = f"loads {load.name.upper()} across K; {config.roles[-1].duty}"
    roles = register_roles(desc, config.loads, config.roles[-1].warps // 4, held, duty)
    _check_registers(tiling, roles, held, config.mma_columns)
    return config._replace(roles=roles, held_registers=held)


def _check_registers(
    tiling: TileConfig, roles: tuple[Role, ...], held: int, mma_columns: int
) -> None:
    """ptxas also wants each single WGMMA to fit in the registers at launch."""
    at_launch = launch_registers(roles)
    fits_at_launch = mma_columns // 2 + BESIDE_ACCUMULATOR <= at_launch
    registers = roles[-1].registers if fits_at_launch else at_launch
    check_room(tiling, held, registers - BESIDE_ACCUMULATOR)


def _upright(desc: GemmDesc, tiling: TileConfig) -> ArchConfig:
    (m, n), promotes = tiling.tile, desc.arithmetic.promotes
    if desc.arithmetic.decodes_to_bytes:
        raise PlanError("4-bit weights by an 8-bit a need schedule='swapped'")
    pingpong_groups = tiling.layout.pingpong_groups
    warpgroups = 3 if (m, pingpong_groups) == (3 * WGMMA_ROWS, 1) else 2
    # Promotion also holds one instruction's sums, so the widest tile goes in two halves.
    mma_columns = n // 2 if promotes and n == TILE_WIDTHS[-1] else n
    held = m * n * pingpong_groups // (warpgroups * 4 * WARP) + promotes * mma_columns // 2
    tile = (m, n, line_depth(desc))
    loads = plan_loads(desc, tile, tiling.cluster)
    sharing = "take tiles in turn" if pingpong_groups == 2 else "share each tile"
    duty = f"WGMMA, then the epilogue; {warpgroups} warpgroups {sharing}"
    if _consumers_load_scales(tile, loads):
        loads, duty = loads.with_scales_by_consumers(), f"loads scales; {duty}"
    roles = register_roles(desc, loads, warpgroups, held, duty)
    _check_registers(tiling, roles, held, mma_columns)
    reads = m // WGMMA_ROWS * (n // mma_columns * WGMMA_ROWS + n) * LINE_BYTES
    releases = stage_releases(tiling, loads, 4 * warpgroups // pingpong_groups)
    config = ArchConfig(tile, loads, roles, 4, held, mma_columns, reads, ("consumer",), releases)
    # FP8 in blocks took a seventh longer with the stage that leaves L1 its least size.
    needs_l1 = loads.scales and min(m, n) > WGMMA_ROWS
    return config._replace(useful_stages=stages_beside_l1(loads)) if needs_l1 else config


def _consumers_load_scales(tile: tuple[int, int, int], loads: StageLoads) -> bool:
    """A long stage of one whole block hides those loads. 256x128 has one, but loses 3% by them."""
    if tile != _WIDEST_PROMOTED or loads.routes.gather or loads.routes.dequant:
        return False
    return [(load.name, load.run) for load in loads.scales] == [("a", 1), ("b", _SCALE_BLOCK)]


def _swapped(desc: GemmDesc, tiling: TileConfig) -> ArchConfig:
    """B takes the instruction's 64 rows, and A its narrow side. Narrow weights go by registers."""
    (m, n), arithmetic = tiling.tile, desc.arithmetic.swapped
    warpgroups = 3 if n == 3 * WGMMA_ROWS else 2
    warps = 4 * warpgroups // tiling.layout.pingpong_groups  # of one tile
    if warpgroups == 3 and not (_is_plain(desc) and m > WGMMA_ROWS):
        raise PlanError(
            f"a swapped tile with n = {n} needs over {WGMMA_ROWS} rows, a dense, row-major a, "
            "operands that need no dequantising or promotion, and no quantising down columns"
        )
    if m % STRIP_ROWS and any(_works_down_columns(output) for output in desc.program.outputs):
        raise PlanError(
            f"reducing or quantising down columns needs whole strips of {STRIP_ROWS} rows"
        )
    narrow, parts = arithmetic.dequantizes("b"), n // (warps * STRIP_ROWS)
    in_halves = arithmetic.decodes_to_bytes and m > _TALLEST_WHOLE and parts == 1
    mma_columns = m // 2 if in_halves else m
    step = 16 if mma_columns > 32 and arithmetic.a.staged.integer else 8
    if mma_columns % step:
        rule = "past 32 rows, WGMMA takes int8 only in multiples of 16"
        halves = f"past {_TALLEST_WHOLE} rows, this product needs a multiple of {2 * step}"
        raise PlanError(halves if in_halves else rule)
    depth = swapped_depth(desc, tiling, parts)
    tile, layers = (m, n, depth), depth // line_depth(desc)
    loads = plan_loads(desc, tile, tiling.cluster, narrow_b=narrow)
    fragments = narrow * (parts * depth // 4 + 16) + 2 * fetched_blocks(desc, parts, depth)
    fragments *= not in_halves  # those of one stage alone fit below R24
    held = (parts * m + arithmetic.promotes * mma_columns) // 2 + fragments
    duty = "dequantises B, then " * narrow + "WGMMA on B by A; transposes, then the epilogue"
    roles = register_roles(desc, loads, warpgroups, held, duty)
    in_strips = ceil_div(m, warps * STRIP_ROWS) * n // 2
    skips_strips = stores_transposed(desc, tiling) and _is_plain(desc) and m * n <= _LARGEST_BARE
    _check_registers(tiling, roles, held if skips_strips else max(held, in_strips), mma_columns)
    reads = n // WGMMA_ROWS * (WGMMA_ROWS + m) * LINE_BYTES * layers
    releases, shares = stage_releases(tiling, loads, warps), column_shares(desc, tiling, warps)
    trimmed = [plan_loads(desc, (m - x, n, depth), tiling.cluster) for x in _trims(desc, tiling)]
    return ArchConfig(
        tile, loads, roles, warps, held, mma_columns, reads, ("consumer",), releases,
        useful_stages=useful_stages(desc, loads),
        transposing_bytes=transposing_bytes(n),
        column_shares=shares,
        trimmed_loads=tuple(x.operands[0] for x in trimmed),
    )  # fmt: skip


def _is_plain(desc: GemmDesc) -> bool:
    """Whether the shortest kind of mainloop serves, and a tile may start at any strip."""
    arithmetic = desc.arithmetic
    accumulates = not (
        arithmetic.promotes or arithmetic.dequantizes("b") or desc.transposed_operand
    )
    is_dense = not (desc.varlen or desc.gather) and desc.storage["a"].order == "row"
    has_row_blocks = any(x.quantized and x.quantized.axis == 0 for x in desc.program.outputs)
    return accumulates and is_dense and not has_row_blocks


def _trims(desc: GemmDesc, tiling: TileConfig) -> tuple[int, ...]:
    """Each has a mainloop of its own. Small tiles have none: they need every stage that fits."""
    m, n = tiling.tile
    is_large = m * n >= _LEAST_TRIMMED and m > WGMMA_ROWS and not tiling.layout.pingpong
    if m % TRIMMED_ROWS or not (is_large and _is_plain(desc)):
        return ()
    by_strips = desc.arithmetic.a.staged.integer
    by_strips |= any(map(_works_down_columns, desc.program.outputs))
    by_strips |= any(x.order == "col" for x in desc.storages[2:])  # TMA needs 16 bytes of a line
    step = STRIP_ROWS if by_strips else 8
    return tuple(range(step, TRIMMED_ROWS, step))


def _works_down_columns(output: Output) -> bool:
    return output.axis == 0 or (output.quantized is not None and output.quantized.axis == 0)
