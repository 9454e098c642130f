"""Derives an epilogue's backward epilogue, by reverse-mode differentiation of its program."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import qgemm.language as ql
from qgemm.frontend.epilogue import TracedEpilogue
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.dtypes import Kind
from qgemm.frontend.ir.derivatives import RULES
from qgemm.frontend.ir.program import ARGUMENTS, KEPT, Columns, Node, Output, Program
from qgemm.frontend.ir.reducing import keep
from qgemm.frontend.ir.reductions import REDUCTIONS
from qgemm.frontend.ir.trace import Trace, active_trace, live_nodes
from qgemm.frontend.ir.value import Value
from qgemm.frontend.ir.widths import Width

# What a request may want besides an argument's gradient. No Python parameter can have these names.
ACCUMULATOR = "ql.acc"  # the accumulator's gradient
REBUILT = "ql.rebuilt"  # the value of the output that feeds the next product

_SUMMED_AXIS: dict[str, int | None] = {"scalar": 1, "per_row": 1, "per_column": 0}
_SUMMED_AXIS |= dict.fromkeys(("accumulator", "tile", "blocks"))
_PAIR_INVERSES: dict[str, Any] = {"split_pairs": ql.join_pairs, "join_pairs": ql.split_pairs}


class VjpRequest(NamedTuple):
    """What a backward epilogue is given, and what it must find. Outputs go by their positions."""

    program: Program
    wanted: tuple[tuple[str, str], ...]  # each name, with the dtype in which to store a matrix
    seeded: tuple[int, ...]  # outputs whose gradients are arguments
    known: tuple[int, ...]  # outputs whose stored values may stand in for computing them
    ragged: bool  # whether some rows may belong to no group
    feeds: int | None = None  # the output that is the next product's `a`
    fused: bool = False  # whether the backward epilogue's accumulator is that output's gradient


class Part(NamedTuple):
    """A term of a gradient. `source` is an output of the backward epilogue, or an argument's name.

    A term from an argument needs no kernel, and is still to be summed along `axis`.
    """

    name: str
    source: int | str
    axis: int | None = None
    indices: tuple[int, ...] = ()  # the outputs that say where in a table each element goes


class Backward(NamedTuple):
    epilogue: TracedEpilogue | None  # None: no part needs a kernel
    parts: tuple[Part, ...]
    reads: frozenset[str]
    recomputes: bool  # whether its accumulator must be the forward product's


def key_for(program: Program, what: str, position: int) -> str:
    """The argument that holds an output's "value" or "gradient", or where a maximum is "chosen".

    Each further derivative adds a prime, so that it never meets an argument of `program`.
    """
    order = max((name.count("'") for name in program.arguments), default=0) + 1
    return f"{what}[{position}]" + "'" * order


@lru_cache(maxsize=1024)
def derive(request: VjpRequest, name: str) -> Backward:
    derivation = _Derivation(request)
    trace, parts = derivation.trace, tuple(derivation.parts)
    reads = {part.source for part in parts if isinstance(part.source, str)}
    if not derivation.outputs:
        return Backward(None, parts, frozenset(reads), False)
    program = trace.finish(derivation.outputs, returns_tuple=True)
    assert all(node.op != "accumulator" for node in program.nodes[1:])
    read = {i for node in program.nodes for i in node.inputs} | {x.node for x in program.outputs}
    epilogue = TracedEpilogue(f"{name}_gradient", program, (), (), ())
    recomputes = 0 in read and not request.fused
    return Backward(epilogue, parts, frozenset(reads | set(program.arguments)), recomputes)


@lru_cache(maxsize=1024)
def value_to_keep(request: VjpRequest, dtype: str) -> int | None:
    """The smallest value to save so that the backward pass need not repeat the product, if any.

    A tie goes to the latest, such as the sum with its bias, whose sign survives rounding.
    """
    nodes, read = request.program.nodes, _Derivation(request).forward_values_read()
    known = {request.program.outputs[position].node for position in request.known}

    def suffices(kept: set[int]) -> bool:
        needed = set(read)
        for index in reversed(range(len(nodes))):
            if index in needed and index not in kept:
                needed.update(nodes[index].inputs)
        return 0 in kept or 0 not in needed

    def size(index: int) -> int:
        node = nodes[index]
        element = dtypes.BYTES[{"float": dtype, "int": "int64", "bool": "bool"}[node.kind]]
        return (node.columns or Columns()).width(element << 32)

    if suffices(known):
        return None
    enough = [i for i, node in enumerate(nodes) if node.columns and suffices(known | {i})]
    return min(enough, key=lambda index: (size(index), -index))


def _from_accumulator(program: Program) -> set[int]:
    reached = {0}
    for index, node in enumerate(program.nodes):
        if reached.intersection(node.inputs):
            reached.add(index)
    return reached


def _inverse(op: str, wide: Node) -> Callable[..., Any]:
    """Undoes a split or a join, whose wider side is `wide`."""
    if op.endswith("halves"):
        inverse = ql.join_halves if op == "split_halves" else ql.split_halves
        return partial(inverse, block=wide.block or None)
    return _PAIR_INVERSES[op]


class _Derivation:
    """Replays a program into a new trace, and then walks it backwards."""

    def __init__(self, request: VjpRequest) -> None:
        self._request, self._program = request, request.program
        self._wanted = dict(request.wanted)
        fed = None if request.feeds is None else self._program.outputs[request.feeds]
        self._base = fed.columns.exponent if fed and request.fused else 0
        self.trace = Trace("float" if request.fused else self._program.nodes[0].kind)
        self.outputs: list[Output] = []
        self.parts: list[Part] = []
        self._values: list[Value] = []
        # A value without columns can meet several widths, and has a gradient at each.
        self._gradients: dict[int, dict[Hashable, Value]] = defaultdict(dict)
        self._halves: dict[int, dict[str, dict[str, Value]]] = defaultdict(dict)
        token = active_trace.set(self.trace)
        try:
            self._replay()
            self._replayed = len(self.trace.nodes)
            if fed and request.fused:
                self._accumulate(fed.node, Value(self.trace, 0), fed.columns)
            self._seed()
            for index in reversed(range(len(self._program.nodes))):
                self._pull_back(index)
            if fed and REBUILT in self._wanted:
                self._emit(REBUILT, self._broadcast(self._values[fed.node], fed.columns))
        finally:
            active_trace.reset(token)

    def forward_values_read(self) -> set[int]:
        """The forward nodes that the backward arithmetic takes as they are."""
        roots = [output.node for output in self.outputs]
        live = (i for i in live_nodes(self.trace.nodes, roots) if i >= self._replayed)
        read = {*roots, *(source for i in live for source in self.trace.nodes[i].inputs)}
        return {index for index, value in enumerate(self._values) if value.node in read}

    def _width(self, columns: Columns | None) -> Width | None:
        return Width(self.trace.accumulator, columns.exponent - self._base) if columns else None

    def _add(
        self, op: str, inputs: list[Value], kind: Kind, detail: str, columns: Columns | None
    ) -> Value:
        nodes = [value.node for value in inputs]
        return Value(self.trace, self.trace.add(op, nodes, kind, detail, self._width(columns)))

    def _argument(self, what: str, position: int, kind: Kind = "float") -> Value:
        """An argument shaped like an output; for "chosen" and `topk`, like what it reduces."""
        output = self._program.outputs[position]
        kind = "bool" if what == "chosen" else kind
        role = "tile" if what == "chosen" or output.k else output.role
        columns = None if role == "per_row" else output.columns
        return self._add(role, [], kind, key_for(self._program, what, position), columns)

    def _broadcast(self, value: Value, columns: Columns) -> Value:
        """Gives a width to a value that has none, so that sums and stores cover the right one."""
        if self.trace.widths[value.node]:
            return value
        same = "float32" if value.kind == "float" else "int64"
        return self._add("cast", [value], value.kind, same, columns)

    def _replay(self) -> None:
        program, costly = self._program, _from_accumulator(self._program)
        stored = {program.outputs[position].node: position for position in self._request.known}
        for index, node in enumerate(program.nodes):
            if index in stored and index in costly:
                value = self._argument("value", stored[index], node.kind)
            elif index == 0 and not self._request.fused:
                value = Value(self.trace, 0)
            else:  # when fused, the saved values leave the forward accumulator dead
                inputs = [self._values[i] for i in node.inputs]
                value = self._add(node.op, inputs, node.kind, node.detail, node.columns)
                if node.op.endswith("halves"):
                    wide = program.nodes[node.inputs[0]] if node.op == "split_halves" else node
                    self.trace.blocks[value.node] = wide.block
            self._values.append(value)

    def _seed(self) -> None:
        for position in self._request.seeded:
            output = self._program.outputs[position]
            gradient = self._argument("gradient", position)
            if output.reduction and not output.k:
                reduction = REDUCTIONS[output.reduction]
                assert reduction.gradient is not None
                what = reduction.backward_reads
                saved = [self._argument(what, position)] if what else []
                gradient = reduction.gradient(gradient, self._values[output.node], *saved)
            self._accumulate(output.node, self._broadcast(gradient, output.columns), output.columns)

    def _accumulate(self, index: int, gradient: Value | None, where: Hashable) -> None:
        node, terms = self._program.nodes[index], self._gradients[index]
        if gradient is not None and node.kind == "float":
            where = node.columns or where
            terms[where] = terms[where] + gradient if where in terms else gradient

    def _pull_back(self, index: int) -> None:
        node = self._program.nodes[index]
        for op, sides in self._halves[index].items():
            first, second = (sides.get(side, 0.0) for side in "01")
            self._accumulate(index, _inverse(op, node)(first, second), None)
        for where, gradient in self._gradients[index].items():
            if index == 0 or node.op in ARGUMENTS:
                self._reach_leaf(node, gradient)
            elif node.op in KEPT:
                self._accumulate(node.inputs[0], self._through_kept(index, gradient), where)
            elif node.op.startswith("split"):
                self._halves[node.inputs[0]].setdefault(node.op, {})[node.detail] = gradient
            elif node.op.startswith("join"):
                halves = _inverse(node.op, node)(gradient)
                for source, half in zip(node.inputs, halves, strict=True):
                    self._accumulate(source, half, (node.op, where))
            elif node.inputs:
                inputs = [self._values[i] for i in node.inputs]
                terms = RULES[node.op](gradient, self._values[index], *inputs)
                for source, term in zip(node.inputs, terms, strict=True):
                    self._accumulate(source, term, where)

    def _through_kept(self, index: int, terms: Value) -> Value:
        """The result was spread over columns, so its gradient is the sum of their `terms`."""
        node = self._program.nodes[index]
        reduction, block = REDUCTIONS[node.reduction], node.reduced_block
        x, result = self._values[node.inputs[0]], self._values[index]
        columns, width = self._program.nodes[node.inputs[0]].columns, self.trace.widths[terms.node]
        assert columns is not None and width is not None and reduction.gradient is not None
        total, saved = keep("mean" if reduction.averages else "sum", terms, block), []
        wider = width.relative_to(self.trace.accumulator) + self._base - columns.exponent
        if reduction.averages and wider:
            total = total * 2.0**wider
        if reduction.backward_reads == "chosen":
            saved = [x == result]
            total = total / ql.maximum(ql.sum(saved[0], 1, True, block=block or None), 1.0)
        elif reduction.backward_reads == "value":
            saved = [result]
        return self._broadcast(reduction.gradient(total, x, *saved), columns)

    def _reach_leaf(self, node: Node, gradient: Value) -> None:
        name = ACCUMULATOR if node.op == "accumulator" else node.detail
        if name not in self._wanted:
            return
        if node.op != "table":
            self._emit(name, gradient, _SUMMED_AXIS[node.op])
            return
        width = self.trace.widths[gradient.node]
        assert width is not None
        columns = Columns(width.relative_to(self.trace.accumulator) + self._base)
        places = [self._broadcast(self._values[i], columns) for i in node.inputs]
        indices = tuple(self._return(Output(place.node, Columns(), "int64")) for place in places)
        terms = self._return(Output(gradient.node, Columns(), self._wanted[name]))
        self.parts.append(Part(name, terms, None, indices))

    def _emit(self, name: str, value: Value, axis: int | None = None) -> None:
        node = self.trace.nodes[value.node]
        # Products skip the rows that no group owns; an argument's gradient needs them cleared.
        usable = name in (ACCUMULATOR, REBUILT) or not self._request.ragged
        if node.op == "tile" and usable:
            self.parts.append(Part(name, node.detail, axis))
        elif axis is None:
            matrix = Output(value.node, Columns(), self._wanted[name])
            self.parts.append(Part(name, self._return(matrix)))
        else:
            total = Output(value.node, Columns(), "float32", "sum", axis)
            self.parts.append(Part(name, self._return(total)))

    def _return(self, output: Output) -> int:
        self.outputs.append(output)
        return len(self.outputs) - 1
