"""Which blocks of columns a tile can hold whole, for the reductions that an epilogue uses."""

import math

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


def blocks_beyond_tiles(program: Program, n: int) -> list[int]:
    """The reductions whose blocks are too fine, too wide, or straddle a split of halves."""
    beyond, multiple = [], TILE_STEP
    for index in program.kept:
        node = program.nodes[index]
        if node.columns is None:
            continue
        run = node.columns.block_run(node.reduced_block)
        is_whole = run and not run % _FRAGMENT_COLUMNS and not node.columns.per_segment(n) % run
        if is_whole and math.lcm(multiple, _period(node)) <= WIDEST_TILE:
            multiple = math.lcm(multiple, _period(node))
        else:
            beyond.append(index)
    return beyond
