"""What a tile or a cluster needs, to hold the rows and blocks whose reductions an epilogue uses."""

from qgemm.errors import PlanError
from qgemm.frontend.ir.program import ROW_REDUCTION, Program
from qgemm.frontend.ir.reductions import REDUCTIONS
from qgemm.lowering.blocks import block_multiple
from qgemm.planner.config.kernel import BARRIER_BYTES, STRIP_ROWS, TileConfig

ROW_TOTALS, ROW_BARRIERS = "row totals", "row barriers"  # regions, where a cluster holds a row
ROW_BUFFERS, ROW_PAIRS = 2, STRIP_ROWS // 2  # of a warp; and of top and bottom rows, in a strip
ROW_CLUSTERS = ((1, 2), (1, 4), (1, 8))  # that the planner tries


def check_tile_holds_blocks(program: Program, tile_n: int) -> None:
    if tile_n % (multiple := block_multiple(program)):
        raise PlanError(f"to hold whole blocks, a tile needs an n that is a multiple of {multiple}")


def check_cluster_holds_row(tiling: TileConfig, columns: int) -> None:
    if tiling.tile[1] * tiling.cluster[1] < columns:
        raise PlanError(f"to hold a whole row, a cluster's tiles need to span {columns} columns")


def kept_registers(program: Program, tile_n: int) -> int:
    """Those that hold a strip's results: a state for its top rows and one for its bottom ones."""
    registers = 0
    for node in (program.nodes[index] for index in program.kept):
        results = node.columns.width(tile_n) // node.reduced_block if node.columns else 1
        registers += 2 * results * len(REDUCTIONS[node.reduction].state)
    return registers


def pair_bytes(program: Program) -> int:
    """The room for the states of a top and a bottom row, as CTAs send them to each other."""
    return 8 * max(
        len(REDUCTIONS[x.reduction].state) for x in program.nodes if x.op == ROW_REDUCTION
    )


def exchange_bytes(program: Program, tiling: TileConfig, warps: int) -> tuple[int, int]:
    """The sizes of `ROW_TOTALS` and `ROW_BARRIERS`."""
    across, buffers = tiling.cluster[1], warps * ROW_BUFFERS
    if not program.keeps_rows or across == 1:
        return 0, 0
    if tiling.divides_k:  # any part may be the one to finish its tile
        raise PlanError("CTAs that share a row's reductions cannot split K")
    return buffers * across * ROW_PAIRS * pair_bytes(program), buffers * BARRIER_BYTES
