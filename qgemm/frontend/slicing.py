"""A product as slices of its rows or of its columns, each of which is a product of its own."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

from torch import Tensor

from qgemm.frontend.call import Call
from qgemm.frontend.epilogue import TracedEpilogue
from qgemm.frontend.ir.blocks import blocks_of
from qgemm.frontend.ir.ops import OPS
from qgemm.frontend.ir.program import ARGUMENTS, RESHAPES, WHOLE, Columns, Node, Program, shift
from qgemm.frontend.ir.rewriting import with_nodes
from qgemm.frontend.spec import Spec
from qgemm.values import ceil_div, round_up

ROWS, COLUMNS = 0, 1

_STEP = 256  # slices start at whole tiles, and so stay aligned
_USUAL_SLICES = 16
_MOST_BYTES, _LEAST_LINES = 1 << 30, 1024
_LEAST_BYTES = 32 << 20  # a smaller slice would cost the host more than the GPU
_EFFICIENT_LINES = 4096  # with fewer, adding up the slices' gradients rivals their products
# Along K: a run of packed codes, a line of a stage, and where decoding by a product gets dear.
_LEAST_DEPTH, _LINE_DEPTH, _MOST_DEPTH = 32, 128, 1024
_POSITIONS = "row_index", "column_index"
_LOCAL = {
    "accumulator",
    "constant",
    "group_index",
    "cast",
    *_POSITIONS,
    *ARGUMENTS,
    *RESHAPES,
    *OPS,
}


def slices(lines: int, line_bytes: int, step: int = _STEP) -> list[slice]:
    """Of a matrix that is too large to hold, along an axis of `lines`."""
    efficient, line_bytes = min(_EFFICIENT_LINES, lines // 4), max(line_bytes, 1)
    size = max(ceil_div(lines, _USUAL_SLICES), efficient, _LEAST_BYTES // line_bytes, 1)
    size = round_up(min(size, max(_MOST_BYTES // line_bytes, _LEAST_LINES)), step)
    return [slice(start, min(start + size, lines)) for start in range(0, lines, size)]


class Along(NamedTuple):
    """How a tensor follows the sliced axis."""

    dimension: int
    entries: Fraction = Fraction(1)  # for each row or column

    def of(self, tensor: Tensor, lines: slice) -> Tensor:
        start, stop = (math.ceil(line * self.entries) for line in (lines.start, lines.stop))
        return tensor.narrow(self.dimension, start, stop - start)


@dataclass(frozen=True)
class Slicing:
    axis: int
    spec: Spec  # of every slice. Its functions count positions as in the whole product.
    along: dict[str, Along]  # other tensors go whole to each slice
    firsts: dict[str, int]  # the scalars that say where a slice starts, and their widths' exponents
    step: int

    def arguments(self, whole: Mapping[str, Any], lines: slice) -> dict[str, Any]:
        found = {n: self.along[n].of(x, lines) if n in self.along else x for n, x in whole.items()}
        if self.axis == ROWS and self.spec.varlen in ("m", "masked"):
            for name in found.keys() & {"cu_seqlens", "offs", "counts"}:
                found[name] = found[name].clamp(lines.start, lines.stop) - lines.start
        return found | {name: shift(lines.start, by) for name, by in self.firsts.items()}


def slicing_of(call: Call, axis: int) -> Slicing | None:
    """None if a value or a tensor cannot be cut along that axis. The caller sees to the outputs."""
    operand, widths = call.operands[axis], call.program.widths
    if axis == COLUMNS and any(node.op not in _LOCAL for node in call.program.nodes):
        return None
    folds = [
        shift(block, depth - x.exponent) for x in widths for depth, block in enumerate(x.folds)
    ]
    padded_apart = (
        operand.scale.height > 1 and axis == ROWS and (call.spec.varlen or call.spec.gather)
    )
    if operand.blocked or padded_apart or (axis == COLUMNS and WHOLE in folds):
        return None
    needs = list(_tensors_along(call, axis))
    if len(set(needs)) > len(dict(needs)):  # two functions read one tensor in different ways
        return None
    along = {name: how for name, how in needs if how}
    step = math.lcm(_STEP, *(how.entries.denominator for how in along.values()), *folds * axis)
    firsts: dict[str, int] = {}
    fields: dict[str, Any] = {"epilogue": _counting_on(call.epilogue, axis, firsts)}
    if operand.prologue:
        fields[f"{operand.name}_prologue"] = _counting_on(operand.prologue, axis, firsts)
    return Slicing(axis, replace(call.bare_spec, **fields), along, firsts, step)


def depth_slicing(call: Call) -> Slicing:
    """Of b along K. Its spec is that of a dense product with such a slice, and no epilogue."""
    b, firsts = call.operands[1], dict[str, int]()
    along = {"b": Along(-2, Fraction(b.bits if b.element.packed else 8, 8))}
    if b.scale.block:
        along[b.scale_key] = Along(-2, Fraction(1, b.scale.block))
    if prologue := b.prologue:
        for name, node in prologue.program.arguments.items():
            how = _argument_along(prologue.program, node, ROWS)
            if how and how.entries * int(call.shapes.k) > 1:  # else one block spans K
                along[name] = how
        prologue = _counting_on(prologue, ROWS, firsts, "ql.first_k")
    step = math.lcm(_LEAST_DEPTH, *(how.entries.denominator for how in along.values()))
    spec = Spec(b_dtype=call.spec.b_dtype, b_scale=call.spec.b_scale, b_prologue=prologue)
    return Slicing(ROWS, spec, along, firsts, step)


def depth_slices(k: int, step: int) -> list[slice]:
    """Quarters of K at most, where `step` allows, and if they can be, in whole lines of a stage."""
    size = min(ceil_div(k, 4), _MOST_DEPTH)
    size = round_up(size // _LINE_DEPTH * _LINE_DEPTH or size, step)
    return [slice(start, min(start + size, k)) for start in range(0, k, size)]


def _tensors_along(call: Call, axis: int) -> Iterator[tuple[str, Along | None]]:
    operand, dimension = call.operands[axis], axis - 2
    if axis == ROWS and call.spec.gather and call.spec.varlen != "k":
        yield "a_index", Along(-1)
    else:
        yield operand.name, Along(dimension)
        if operand.scale.height:
            yield operand.scale_key, Along(dimension, Fraction(1, operand.scale.height))
    if call.second:
        yield call.second[axis], Along(dimension)
    for of, function in call.functions.items():
        for name, node in function.program.arguments.items():
            follows = of in ("out", operand.name)
            yield name, _argument_along(function.program, node, axis) if follows else None


def _argument_along(program: Program, node: Node, axis: int) -> Along | None:
    entries = Fraction(2) ** ((node.columns or Columns()).exponent * axis)
    if node.op == "blocks":
        return Along(axis - 2, entries / astuple(blocks_of(program, node))[axis])
    dimension = {"tile": axis - 2, ("per_row", "per_column")[axis]: -1}.get(node.op)
    return None if dimension is None else Along(dimension, entries)


def _counting_on(
    function: TracedEpilogue, axis: int, firsts: dict[str, int], first: str = "ql.first"
) -> TracedEpilogue:
    """Adds a slice's start to each position. `ql.Blocks` are sliced, so theirs stay as they are."""
    program, nodes, number = function.program, list[Node](), dict[int, int]()

    def add(node: Node) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def within_slice(index: int) -> int:
        node = program.nodes[index]
        return add(replace(node, inputs=tuple(map(within_slice, node.inputs))))

    for index, node in enumerate(program.nodes):
        source = within_slice if node.op == "blocks" else number.__getitem__
        number[index] = add(replace(node, inputs=tuple(map(source, node.inputs))))
        if node.op == _POSITIONS[axis]:
            exponent = (node.columns or Columns()).exponent
            firsts[name := f"{first}[{exponent}]"] = exponent
            terms = number[index], add(Node("scalar", (), "int", name))
            number[index] = add(Node("add", terms, "int", columns=node.columns))
    return replace(function.bare(), program=with_nodes(program, nodes, number))
