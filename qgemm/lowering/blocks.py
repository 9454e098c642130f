"""Which blocks of columns a tile can hold whole, for the reductions that an epilogue uses."""

import math

from qgemm.errors import SpecError
from qgemm.frontend.ir.program import BLOCK_REDUCTION, Node, Program, shift

TILE_STEP, WIDEST_TILE = 16, 256  # in columns
_FRAGMENT_COLUMNS = 8  # that the four lanes of a row hold together


def _period(node: Node) -> int:
    """The accumulator columns after which a reduction's blocks repeat."""
    assert node.columns is not None
    run = node.columns.block_run(node.reduced_block)
    return shift(run, len(node.columns.folds) - node.columns.exponent)


def block_multiple(program: Program) -> int:
    """The least width of a tile that has only whole blocks."""
    return math.lcm(TILE_STEP, *(_period(x) for x in program.nodes if x.op == BLOCK_REDUCTION))


def check_blocks(program: Program, n: int) -> None:
    for node in (x for x in program.nodes if x.op == BLOCK_REDUCTION):
        assert node.columns is not None
        run = node.columns.block_run(node.reduced_block)
        if not run or run % _FRAGMENT_COLUMNS or node.columns.per_segment(n) % run:
            raise SpecError(
                f"block={node.reduced_block} is too fine for a kernel, or straddles a split of "
                f"halves: each part of a block needs a multiple of {_FRAGMENT_COLUMNS} columns"
            )
    if (multiple := block_multiple(program)) > WIDEST_TILE:
        raise SpecError(
            f"the epilogue's reductions with block= need a tile of {multiple} columns, and the "
            f"widest has {WIDEST_TILE}"
        )
