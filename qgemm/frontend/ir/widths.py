"""Infers how wide each traced value is, and which of its columns a tile must hold together."""

from collections.abc import Iterator, Sequence

from qgemm.errors import SpecError
from qgemm.frontend.ir.program import RESHAPES, WHOLE, Node, Program, shift
from qgemm.frontend.sizes import holds

MAX_FOLDS = 3


class Width:
    """A number of columns, known relative to others: a union-find whose edges are powers of two."""

    def __init__(self, base: "Width | None" = None, exponent: int = 0) -> None:
        self._base, self._exponent = base, exponent

    def resolve(self) -> tuple["Width", int]:
        root, exponent = self, 0
        while root._base is not None:
            root, exponent = root._base, exponent + root._exponent
        return root, exponent

    def relative_to(self, accumulator: "Width") -> int:
        """A width that never met the accumulator's starts out equal to it."""
        (root, exponent), (anchor, offset) = self.resolve(), accumulator.resolve()
        return exponent - offset if root is anchor else exponent

    def unite(self, other: "Width") -> bool:
        """Records that two widths are equal. False if they are known to differ."""
        (root, exponent), (other_root, other_exponent) = self.resolve(), other.resolve()
        if root is other_root:
            return exponent == other_exponent
        other_root._base, other_root._exponent = root, exponent - other_exponent
        return True


def infer_folds(
    nodes: Sequence[Node], live: Sequence[int], blocks: dict[int, int], places: Sequence[str]
) -> dict[int, tuple[int, ...]]:
    """Propagates the folds that splits and joins need through the program, to a fixed point."""
    folds: dict[int, tuple[int, ...]] = {i: () for i in live if nodes[i].columns}
    changed = True
    while changed:
        changed = False
        for index in folds:
            for target, needed in _needs(nodes, index, blocks, folds):
                if needed is None or len(needed) > MAX_FOLDS or _clash(folds[target], needed):
                    raise SpecError(
                        f"{places[index]}: this combines columns that no tile holds together; "
                        "values that meet must come from the same splits and joins, with the "
                        f"same block, and halves nest at most {MAX_FOLDS} deep"
                    )
                if len(needed) > len(folds[target]):
                    folds[target], changed = needed, True
    return folds


def _clash(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return any(x != y for x, y in zip(first, second, strict=False))


def _needs(
    nodes: Sequence[Node], index: int, blocks: dict[int, int], folds: dict[int, tuple[int, ...]]
) -> Iterator[tuple[int, tuple[int, ...] | None]]:
    op = nodes[index].op
    inputs = [i for i in nodes[index].inputs if i in folds]
    if op == "join_halves":
        yield index, (blocks[index],)
    for source in inputs:
        wide, narrow = (source, index) if op.startswith("split") else (index, source)
        if op not in RESHAPES:
            yield wide, folds[narrow]
            yield narrow, folds[wide]
        elif op.endswith("halves"):
            yield wide, (blocks[index], *folds[narrow])
            yield narrow, folds[wide][1:]
        else:
            assert op.endswith("pairs"), op
            yield wide, tuple(2 * block for block in folds[narrow])
            splits_a_pair = any(block % 4 for block in folds[wide])
            yield narrow, None if splits_a_pair else tuple(block // 2 for block in folds[wide])


def check_divisibility(program: Program, n: int) -> None:
    """Every split must come out even, and so must the blocks of every reduction."""
    for columns in sorted(program.widths, key=lambda c: (c.exponent, c.folds)):
        multiples = [shift(1, -columns.exponent)]
        for depth, block in enumerate(columns.folds):
            multiples.append(shift(2 if block == WHOLE else block, depth - columns.exponent))
        for multiple in multiples:
            if multiple > 1 and not holds(n % multiple == 0):
                raise SpecError(
                    f"b has n = {n} columns, but the epilogue's splits need a multiple of "
                    f"{multiple}"
                )
    for node in (program.nodes[index] for index in program.kept):
        if node.columns and not holds(node.columns.width(n) % node.reduced_block == 0):
            raise SpecError(
                f"the epilogue reduces {node.columns.width(n)} columns with "
                f"block={node.reduced_block}; they need to be whole blocks"
            )
