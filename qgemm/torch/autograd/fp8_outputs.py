"""Has an epilogue quantise its results for the FP8 products that follow it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.epilogue import TracedEpilogue
from qgemm.frontend.formats.quantizer import check_quantizer
from qgemm.frontend.ir.gradient import ACCUMULATOR, REBUILT, Backward
from qgemm.frontend.ir.program import WHOLE, Node, Output, Program, Quantized, shift
from qgemm.frontend.sizes import known
from qgemm.torch.fp8 import ACTIVATIONS, ELEMENT

ALONG_TOKENS, ALONG_WIDTH = 0, 1  # the K of a weight's gradient, and that of the other products

_QUANTIZER = check_quantizer(ACTIVATIONS, ELEMENT, "ceil", SpecError)
_WIDEST_TILE = 256


class Fp8Matrix(NamedTuple):
    values: Tensor
    scales: Tensor


def form_key(name: str, axis: int) -> str:
    """Among a backward pass's findings, that of a matrix which is quantised along an axis."""
    return f"{name} in FP8 along {axis}"


def can_quantize(program: Program, output: Output, n: Any) -> bool:
    """Whether a tile holds whole blocks of that output's rows, for an accumulator of width n."""
    columns, folds = output.columns, {block for x in program.widths for block in x.folds}
    step = shift(_QUANTIZER.kind.block, len(columns.folds) - columns.exponent)
    halves_are_whole = not folds or (folds == {WHOLE} and known(n % step == 0))
    return step <= _WIDEST_TILE and halves_are_whole and not program.kept


def quantizing(program: Program, matrix: Output, axis: int, rounded: str | None = None) -> Program:
    """With two more outputs: a matrix's values and scales, after any rounding to a dtype."""
    nodes, value = [*program.nodes, Node("constant", (), "float", "1.0")], matrix.node
    how = Quantized(_QUANTIZER, axis, len(nodes) - 1, "values")
    if rounded:
        nodes.append(Node("cast", (value,), "float", rounded, matrix.columns))
        value = len(nodes) - 1
    parts = (how._replace(part=part) for part in ("values", "scales"))
    added = tuple(Output(value, matrix.columns, quantized=part) for part in parts)
    return Program(tuple(nodes), program.outputs + added, returns_tuple=True)


def without(program: Program, positions: Sequence[int]) -> Program:
    kept = (output for i, output in enumerate(program.outputs) if i not in positions)
    return replace(program, outputs=tuple(kept))


class QuantizingBackward(NamedTuple):
    """A backward epilogue that stores some matrices only in FP8, in the forms that are needed."""

    epilogue: TracedEpilogue
    dropped: tuple[int, ...]  # the positions that those matrices had among its outputs
    forms: tuple[str, ...]

    def sort(self, results: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """The results at their old positions, and the forms by their keys."""
        count = len(results) - 2 * len(self.forms)
        plain: list[Any] = list(results[:count])
        for position in self.dropped:
            plain.insert(position, None)
        pairs = map(Fp8Matrix, results[count::2], results[count + 1 :: 2])
        return plain, dict(zip(self.forms, pairs, strict=True))


def quantizing_backward(
    backward: Backward, axes: tuple[int, ...], n: Any
) -> QuantizingBackward | None:
    """`axes` are those that the accumulator's gradient is needed along. None if nothing gains."""
    if backward.epilogue is None:
        return None
    program, needs = backward.epilogue.program, {ACCUMULATOR: axes, REBUILT: (ALONG_TOKENS,)}
    chosen = tuple(
        (part.name, part.source, needs[part.name])
        for part in backward.parts
        if needs.get(part.name)
        and isinstance(part.source, int)
        and can_quantize(program, program.outputs[part.source], n)
    )
    return _rewritten(backward.epilogue, chosen) if chosen else None


@lru_cache(maxsize=256)
def _rewritten(
    epilogue: TracedEpilogue, chosen: tuple[tuple[str, int, tuple[int, ...]], ...]
) -> QuantizingBackward:
    program, forms = epilogue.program, []
    for name, position, axes in chosen:
        for axis in axes:
            program = quantizing(program, program.outputs[position], axis)
            forms.append(form_key(name, axis))
    dropped = tuple(sorted(position for _, position, _ in chosen))
    return QuantizingBackward(
        replace(epilogue, program=without(program, dropped)), dropped, tuple(forms)
    )
