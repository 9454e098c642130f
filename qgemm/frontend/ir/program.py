"""The epilogue IR. One program gives the device code, the reference, the cache key and the cost."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from qgemm.frontend.formats.dtypes import Kind
from qgemm.frontend.formats.quantizer import Quantizer

WHOLE = 0  # the block of a fold that halves the whole width
ARGUMENTS = ("scalar", "per_row", "per_column", "tile", "table", "blocks")
RESHAPES = ("split_pairs", "split_halves", "join_pairs", "join_halves")
ROW_REDUCTION, BLOCK_REDUCTION = KEPT = "row_reduction", "block_reduction"  # used further
MAX_TOP = 32  # a warp's lanes


def shift(value: Any, exponent: int) -> Any:
    """value * 2**exponent, for Python and traced integers."""
    if exponent == 0:
        return value
    return value << exponent if exponent > 0 else value >> -exponent


@dataclass(frozen=True)
class Columns:
    """How a value's columns line up with the accumulator's.

    A value that will be split into halves is *folded*: a tile holds a range of each half, called
    a segment, so that partners meet in one thread. `folds` lists the blocks that are halved,
    outermost first, and bit i of a segment's number picks the half of fold i.
    """

    exponent: int = 0  # the value has n * 2**exponent columns
    folds: tuple[int, ...] = ()

    @property
    def segments(self) -> int:
        return 1 << len(self.folds)

    def width(self, n: Any) -> Any:
        return shift(n, self.exponent)

    def per_segment(self, span: Any) -> Any:
        """The columns of each segment that go with `span` columns of the accumulator."""
        return shift(span, self.exponent - len(self.folds))

    def column(self, segment: Any, offset: Any, n: Any) -> Any:
        """The column that lies `offset` into a segment."""
        for depth, block in reversed(list(enumerate(self.folds))):
            side = (segment >> depth) & 1
            if block == WHOLE:
                offset = offset + side * shift(n, self.exponent - depth - 1)
            else:
                offset = offset + (offset // (block // 2) + side) * (block // 2)
        return offset

    def block_run(self, block: int) -> int:
        """The neighbours in one segment that belong to a block of columns; 0 if that varies."""
        return self._block_in_segments(block)[0]

    def block_of(self, block: int, segment: int, offset: int) -> tuple[int, int]:
        """A name for the block of the column that lies `offset` into a segment."""
        run, apart = self._block_in_segments(block)
        return segment & apart, offset // run

    def _block_in_segments(self, block: int) -> tuple[int, int]:
        """The block's run, and the bits of a segment's number that tell blocks apart."""
        run, apart = block, 0
        for depth, fold in enumerate(self.folds):
            if fold != WHOLE and run % fold == 0:  # it has columns in both halves
                run //= 2
            elif fold // 2 % run == 0:
                apart |= 1 << depth
            else:
                return 0, 0
        return run, apart

    def describe(self) -> str:
        factor = 2 ** abs(self.exponent)
        return "n" if factor == 1 else f"{factor}n" if self.exponent > 0 else f"n/{factor}"


@dataclass(frozen=True)
class Node:
    op: str
    inputs: tuple[int, ...]
    kind: Kind
    detail: str = ""  # an argument's name, a constant, a cast's dtype, or a split's side
    columns: Columns | None = None  # None: the same in every column

    @property
    def block(self) -> int:
        """The columns in each block of a value that is split into halves, or `WHOLE`."""
        assert self.columns is not None
        return self.columns.folds[0]

    @property
    def reduction(self) -> str:
        """Of a kept reduction, whose detail reads "sum", or with a block "sum, 128"."""
        return self.detail.partition(", ")[0]

    @property
    def reduced_block(self) -> int:
        """0 for a whole row."""
        return int(self.detail.partition(", ")[2] or 0)

    @property
    def constant(self) -> float | int | bool:
        if self.kind == "float":
            return float(self.detail)
        return int(self.detail) if self.kind == "int" else self.detail == "True"


class Quantized(NamedTuple):
    """One of the two results of `ql.quantize`."""

    quantizer: Quantizer
    axis: int
    global_scale: int  # a node
    part: str  # "values" or "scales"


@dataclass(frozen=True)
class Output:
    node: int
    columns: Columns
    dtype: str | None = None  # None: the spec decides
    reduction: str | None = None
    axis: int | None = None  # of the reduction
    quantized: Quantized | None = None
    k: int = 0  # of `ql.topk`, whose values are float32 and whose indices are int64

    def pairs_with(self, other: "Output") -> bool:
        """Whether both come from one `ql.topk`."""
        return bool(self.k) and replace(other, dtype=self.dtype) == self

    @property
    def role(self) -> str:
        """The kind of argument that has its shape, or "top" for k values in each row."""
        return "top" if self.k else {None: "tile", 1: "per_row", 0: "per_column"}[self.axis]

    @property
    def is_matrix(self) -> bool:
        """Whether the value is stored as it is."""
        return self.reduction is None and self.quantized is None


@dataclass(frozen=True)
class Program:
    """Nodes in SSA order. The first is always the accumulator."""

    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    returns_tuple: bool

    def __hash__(self) -> int:
        """Of the last node and the outputs only: the planner hashes it for every candidate."""
        return hash((len(self.nodes), self.nodes[-1], self.outputs))

    @property
    def accumulator(self) -> Columns:
        return self.nodes[0].columns or Columns()

    @cached_property
    def arguments(self) -> dict[str, Node]:
        return {node.detail: node for node in self.nodes if node.op in ARGUMENTS}

    @cached_property
    def reads_accumulator(self) -> bool:
        return any(0 in x.inputs for x in self.nodes) or any(x.node == 0 for x in self.outputs)

    @cached_property
    def kept(self) -> tuple[int, ...]:
        """The reductions whose results it goes on using."""
        return tuple(index for index, node in enumerate(self.nodes) if node.op in KEPT)

    @cached_property
    def keeps_rows(self) -> bool:
        return any(node.op == ROW_REDUCTION for node in self.nodes)

    @cached_property
    def reduced(self) -> tuple[int, ...]:
        """The outputs that have partial results. Both of a `ql.topk` use those of the first."""
        return tuple(
            position
            for position, output in enumerate(self.outputs)
            if output.reduction and not any(map(output.pairs_with, self.outputs[:position]))
        )

    @cached_property
    def widths(self) -> frozenset[Columns]:
        used = {node.columns for node in self.nodes if node.columns}
        return frozenset(used | {output.columns for output in self.outputs})

    def __str__(self) -> str:
        lines = []
        for number, node in enumerate(self.nodes):
            operands = [node.detail] * bool(node.detail) + [f"%{i}" for i in node.inputs]
            width = f"[{node.columns.describe()}]" if node.columns else ""
            lines.append(f"%{number}: {node.kind}{width} = {node.op}({', '.join(operands)})")
        return "\n".join([*lines, "return " + ", ".join(map(_describe, self.outputs))])


def _describe(output: Output) -> str:
    if how := output.quantized:
        options = f"{how.quantizer}, axis={how.axis}, global_scale=%{how.global_scale}"
        return f"quantize(%{output.node}, {options}).{how.part}"
    if output.k:
        part = "indices" if output.dtype == "int64" else "values"
        return f"topk(%{output.node}, {output.k}).{part}"
    if output.reduction:
        return f"{output.reduction}(%{output.node}, axis={output.axis})"
    return f"%{output.node}" + (f" as {output.dtype}" if output.dtype else "")


def output_name(position: int) -> str:
    """An output's key among a product's tensors. No Python parameter can have this name."""
    return f"out[{position}]"
