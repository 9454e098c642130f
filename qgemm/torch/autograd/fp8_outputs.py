"""Has a forward epilogue quantise its result for the FP8 product that follows it.

A backward epilogue does not: it would sweep its `Tile` inputs once more for each form, which on an
H200 took several times as long as storing its results and quantising them in passes.
"""

from dataclasses import replace
from typing import Any

from qgemm.errors import SpecError
from qgemm.frontend.formats.quantizer import check_quantizer
from qgemm.frontend.ir.program import WHOLE, Node, Output, Program, Quantized, shift
from qgemm.frontend.sizes import known
from qgemm.torch.fp8 import ACTIVATIONS, ELEMENT

_QUANTIZER = check_quantizer(ACTIVATIONS, ELEMENT, "ceil", SpecError)
_WIDEST_TILE = 256


def can_quantize(program: Program, output: Output, n: Any) -> bool:
    """Whether a tile holds whole blocks of that output's rows, for an accumulator of width n."""
    columns, folds = output.columns, {block for x in program.widths for block in x.folds}
    step = shift(_QUANTIZER.kind.block, len(columns.folds) - columns.exponent)
    halves_are_whole = not folds or (folds == {WHOLE} and known(n % step == 0))
    return step <= _WIDEST_TILE and halves_are_whole and not program.kept


def quantizing(program: Program, matrix: Output, rounded: str | None) -> Program:
    """With two more outputs: a matrix's values and scales, after any rounding to a dtype."""
    nodes, value = [*program.nodes, Node("constant", (), "float", "1.0")], matrix.node
    how = Quantized(_QUANTIZER, 1, len(nodes) - 1, "values")
    if rounded:
        nodes.append(Node("cast", (value,), "float", rounded, matrix.columns))
        value = len(nodes) - 1
    parts = (how._replace(part=part) for part in ("values", "scales"))
    added = tuple(Output(value, matrix.columns, quantized=part) for part in parts)
    return Program(tuple(nodes), program.outputs + added, returns_tuple=True)


def without(program: Program, position: int) -> Program:
    return replace(program, outputs=program.outputs[:position] + program.outputs[position + 1 :])
