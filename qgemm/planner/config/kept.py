"""What a tile needs in order to hold the rows and blocks whose reductions an epilogue uses."""

from qgemm.errors import PlanError
from qgemm.frontend.ir.program import Program
from qgemm.frontend.ir.reductions import REDUCTIONS
from qgemm.lowering.blocks import block_multiple
from qgemm.lowering.problem import GemmDesc


def check_tile_holds(desc: GemmDesc, tile_n: int) -> None:
    if tile_n < desc.row_width:
        raise PlanError(f"to hold a whole row, a tile needs an n of at least {desc.row_width}")
    if tile_n % (multiple := block_multiple(desc.program)):
        raise PlanError(f"to hold whole blocks, a tile needs an n that is a multiple of {multiple}")


def kept_registers(program: Program, tile_n: int) -> int:
    """Those that hold a strip's results: a state for its top rows and one for its bottom ones."""
    registers = 0
    for node in (program.nodes[index] for index in program.kept):
        results = node.columns.width(tile_n) // node.reduced_block if node.columns else 1
        registers += 2 * results * len(REDUCTIONS[node.reduction].state)
    return registers
