"""What a kernel can know of a prologue: how often each value changes, and whether it is affine."""

from functools import lru_cache
from typing import NamedTuple

from qgemm.frontend.ir.program import Columns, Node, Output, Program

NEVER = 1 << 30  # the step of a value that is the same all along K
LEAST_BLOCK = 16  # along K: shorter blocks are read element by element

# The program of unsigned codes that have no prologue.
IDENTITY = Program((Node("accumulator", (), "int", "", Columns()),), (Output(0, Columns()),), False)

_BY_ROW, _BY_COLUMN = ("row_index", "per_row", "tile"), ("column_index", "per_column", "tile")


class Variation(NamedTuple):
    """A line is a row of A or a column of B."""

    by_element: bool  # whether it depends on the operand's value
    by_line: bool
    step: int  # it is constant over aligned runs of this length along K, a power of two

    @property
    def by_place(self) -> bool:
        return self.by_line or self.step < NEVER


def divisor(program: Program, node: Node) -> int | None:
    """If the node numbers blocks of rows or columns, their size."""
    if node.op != "floordiv":
        return None
    index, size = (program.nodes[i] for i in node.inputs)
    by_constant = index.op in ("row_index", "column_index") and size.op == "constant"
    return int(size.constant) if by_constant and 0 < size.constant < NEVER else None


@lru_cache(maxsize=64)
def variations(program: Program, operand: str) -> tuple[Variation, ...]:
    lines, along_k = (_BY_ROW, _BY_COLUMN) if operand == "a" else (_BY_COLUMN, _BY_ROW)
    found = [Variation(True, False, NEVER)]
    for node in program.nodes[1:]:
        own = Variation(False, node.op in lines, 1 if node.op in along_k else NEVER)
        elements, by_line, steps = zip(own, *(found[i] for i in node.inputs), strict=True)
        step = min(steps)
        if step == 1 and (size := divisor(program, node)):
            step = size & -size
        found.append(Variation(any(elements), any(by_line), step))
    return tuple(found)


def blocks_along_k(program: Program, operand: str) -> dict[int, int]:
    """The `Blocks` that change seldom enough along K to load a stage ahead, with their steps."""
    pairs = enumerate(zip(program.nodes, variations(program, operand), strict=True))
    return {i: v.step for i, (x, v) in pairs if x.op == "blocks" and LEAST_BLOCK <= v.step < NEVER}


def functions_of_the_code(program: Program, operand: str) -> list[int]:
    """The last floats that depend on the element alone. For a few bits, a table can hold each."""
    varies = variations(program, operand)
    alone = [x.by_element and not x.by_place for x in varies]
    needed = {i for x, own in zip(program.nodes, alone, strict=True) if not own for i in x.inputs}
    needed.add(program.outputs[0].node)
    return [i for i in sorted(needed) if alone[i] and program.nodes[i].kind == "float"]


class Affine(NamedTuple):
    """`(codes - zero) * scale`, where both are constant over `step` codes along K."""

    zero: int | None  # a node
    scale: int
    step: int

    def constant_zero(self, program: Program) -> int | None:
        if self.zero is None:
            return 0
        node = program.nodes[self.zero]
        fits = node.op == "constant" and node.constant in range(17)
        return int(node.constant) if fits else None


@lru_cache(maxsize=64)
def affine_form(program: Program, operand: str) -> Affine | None:
    nodes, varies, (output,) = program.nodes, variations(program, operand), program.outputs

    def uncast(index: int) -> int:
        node = nodes[index]
        return node.inputs[0] if (node.op, node.detail) == ("cast", "float32") else index

    if nodes[0].kind != "int" or nodes[output.node].op != "mul" or output.dtype:
        return None
    scale, codes = sorted(nodes[output.node].inputs, key=lambda i: varies[i].by_element)
    codes, zero = uncast(codes), None
    if nodes[codes].op == "sub":
        codes, zero = map(uncast, nodes[codes].inputs)
    factors = [varies[i] for i in (scale, zero) if i is not None]
    step = min(x.step for x in factors)
    if codes or step < LEAST_BLOCK or any(x.by_element for x in factors):
        return None
    return Affine(zero, scale, step) if nodes[scale].kind == "float" else None
