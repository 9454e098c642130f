"""Finds all that a product's epilogue could compute: its region of the graph.

The region grows forwards from the product through views, element-wise operations and reductions.
Their other inputs are followed backwards to tensors in memory, which become the arguments.
"""

import heapq
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal

import torch
from torch.fx import Node

import qgemm.language as ql
from qgemm.frontend.ir.value import lift
from qgemm.torch.backend import nodes
from qgemm.torch.backend.arguments import role_of
from qgemm.torch.backend.columns import part_taken, sliced, split_of
from qgemm.torch.backend.elementwise import RESULT_DTYPES, evaluate, is_elementwise
from qgemm.torch.backend.frames import Frame
from qgemm.torch.backend.nodes import Unfusable, argument, is_tensor, op_of, shape_of, value_of
from qgemm.torch.backend.products import Product
from qgemm.torch.backend.reductions import Reduction, read_reduction

_SCALING = (nodes.CAST, "aten.mul", "aten.div", "aten.tanh")  # a temperature, or a soft cap
_MOST_TERMS = 200
_DEEPEST_INPUT = 24  # operations, from an argument to the product's values
_MOST_TILES = 3  # that one recomputed input reads


class Stage(IntEnum):
    """When a node can run, beside a product."""

    BEFORE = 0
    AFTER = 1  # it needs the product, and nothing else that is still to come
    LATER = 2  # it waits for another product, attention or the like


@dataclass(eq=False)
class Term:
    """A node, as a value of the epilogue."""

    node: Node
    frame: Frame
    kind: Literal["product", "view", "operation", "reduction", "argument", "constant"]
    inputs: tuple["Term", ...] = ()
    compute: Callable[..., ql.Value] = field(default=lambda x: x)
    reduction: Reduction | None = None
    splits: bool = False  # whether it takes or joins parts of the columns

    @cached_property
    def varying(self) -> Frame:
        return self.frame.varying(shape_of(self.node)) if is_tensor(self.node) else self.frame

    @cached_property
    def tiles(self) -> frozenset["Term"]:
        if self.kind == "argument":
            return frozenset([self] * (role_of(self.varying) == "Tile"))
        return frozenset().union(*(x.tiles for x in self.inputs))

    @property
    def base(self) -> "Term":
        return self.inputs[0].base if self.kind == "view" else self


class Region:
    def __init__(self, product: Product, barrier: Node, may_split: bool = True) -> None:
        """Nothing moves across `barrier`, the next node with a side effect."""
        self.product, self._barrier, self._may_split = product, barrier, may_split
        self._stages = {product.node: Stage.AFTER}
        self._inputs: dict[tuple[Node, Frame], Term | None] = {}
        self.members: dict[Node, Term] = {}  # the terms that depend on the product
        self.root = self.members[product.node] = self._root()
        self._grow()

    def stage(self, node: Node) -> Stage:
        pending = [node]
        while pending:
            last = pending[-1]
            if last in self._stages:
                pending.pop()
            elif last < self.product.node:
                self._stages[last] = Stage.BEFORE
            elif not (last < self._barrier and nodes.is_generated(last)):
                self._stages[last] = Stage.LATER
            elif unknown := [x for x in last.all_input_nodes if x not in self._stages]:
                pending += unknown
            else:
                stages = (self._stages[x] for x in last.all_input_nodes)
                self._stages[last] = max(stages, default=Stage.BEFORE)
        return self._stages[node]

    def _root(self) -> Term:
        node, bias = self.product.node, self.product.bias
        alpha, beta = self.product.alpha, self.product.beta
        frame = Frame.of_result(shape_of(node))
        inputs = self._operands([bias] if bias else [], frame, shape_of(node))
        if inputs is None:
            raise Unfusable("an epilogue cannot read its bias")

        def compute(acc: ql.Value, bias: ql.Value | None = None) -> ql.Value:
            acc = acc if alpha == 1 else acc * alpha
            return acc if bias is None else acc + (bias if beta == 1 else bias * beta)

        return Term(node, frame, "product", inputs, compute)

    def _grow(self) -> None:
        """In the graph's order, so that each node's inputs have been decided."""
        queue, seen = sorted(self.product.node.users), set(self.product.node.users)
        while queue and len(self.members) < _MOST_TERMS:
            node = heapq.heappop(queue)
            if self.stage(node) != Stage.AFTER or not self._is_alike(node):
                continue
            if term := self._view(node) if nodes.is_view(node) else self._operation(node):
                self.members[node] = term
                if total := term.reduction and term.reduction.denominator():
                    self.members[total.node] = replace(term, node=total.node, reduction=total)
                for user in node.users.keys() - seen if term.kind != "reduction" else ():
                    seen.add(user)
                    heapq.heappush(queue, user)

    def _is_alike(self, node: Node) -> bool:
        """Annotations choose a node's stream, or keep it from being compiled."""
        return node.meta.get("custom") == self.product.node.meta.get("custom")

    def _view(self, node: Node) -> Term | None:
        source, op = self.members[node.all_input_nodes[0]], op_of(node)
        if not is_tensor(node):  # the list of a split
            return Term(node, source.frame, "view", (source,))
        source = source if is_tensor(source.node) else source.inputs[0]
        old, new = shape_of(source.node), shape_of(node)
        frame: Frame | None
        if op == "aten.permute":
            frame = source.frame.permuted([dim % len(old) for dim in argument(node, 1, "dims")])
        elif op == "aten.expand":
            frame = source.frame.aligned(old, new)
        elif op in nodes.RESHAPES or old == new:
            frame = source.frame.reshaped(old, new)
        else:
            return self._part(node, source)
        return Term(node, frame, "view", (source,)) if frame and frame.covers(new) else None

    def _part(self, node: Node, source: Term) -> Term | None:
        shape, taken = shape_of(source.node), part_taken(node)
        split = taken and self._may_split and split_of(source.varying, shape, *taken)
        if not split:
            return None
        half = tuple(size // 2 if dim == split.dim else size for dim, size in enumerate(shape))
        frame = source.frame.with_column(split.dim, half[split.dim]).reshaped(half, shape_of(node))
        return frame and Term(node, frame, "view", (source,), split.take, splits=True)

    def _operation(self, node: Node) -> Term | None:
        members = [self.members[x] for x in node.all_input_nodes if x in self.members]
        if not is_tensor(node) or any(x.kind == "reduction" for x in members):
            return None
        if op_of(node) in ("aten.cat", "aten.slice_scatter"):
            joins = self._may_split and value_of(node).dtype in RESULT_DTYPES
            return self._join(node, members[0]) if joins else None
        if nodes.is_reduction(node):
            return self._reduction(node, members[0])
        if not is_elementwise(node):
            return None
        shape = shape_of(node)
        frames = (x.frame.aligned(shape_of(x.node), shape) for x in members)
        frame = next((frame for frame in frames if frame.covers(shape)), None)
        return frame and self._elementwise(node, frame, _DEEPEST_INPUT)

    def _reduction(self, node: Node, source: Term) -> Term | None:
        reduction = read_reduction(node, source.varying)
        # Rows that no group owns would be missing from a sum down the columns.
        if reduction is None or (reduction.axis == 0 and self.product.has_ragged_rows):
            return None
        # The gradient of a maximum looks for the very same value, which Inductor's arithmetic
        # would not give again. A softmax needs only values small enough for their logsumexp.
        steps = _SCALING if reduction.denominator() else (nodes.CAST,)
        if reduction.selects and self._origin(source, steps) is not self.root:
            return None
        return Term(node, source.frame, "reduction", (source,), reduction=reduction)

    def _origin(self, term: Term, steps: tuple[str, ...]) -> Term:
        """What a term is made of by those operations alone, with no other tensor."""
        while op_of((term := term.base).node) in steps and len(term.inputs) == 1:
            term = term.inputs[0]
        return term

    def _join(self, node: Node, member: Term) -> Term | None:
        shape, scatters = shape_of(node), op_of(node) == "aten.slice_scatter"
        dim, part = sliced(node, 2) if scatters else (argument(node, 1, "dim", 0), None)
        dim %= len(shape)
        wide = member.varying.with_column(dim, shape[dim])
        split = split_of(wide, shape, dim, part or slice(shape[dim] // 2))
        parts = [argument(node, i, "") for i in range(2)] if scatters else argument(node, 0, "")
        if split is None or len(parts) != 2:
            return None
        half = tuple(size // 2 if d == dim else size for d, size in enumerate(shape))
        if [shape_of(x) for x in parts] != [shape if scatters else half, half]:
            return None
        if any(value_of(x).dtype != value_of(node).dtype for x in parts):
            return None
        narrow = wide.with_column(dim, half[dim])
        first = self._operand(parts[0], wide if scatters else narrow, _DEEPEST_INPUT)
        second = self._operand(parts[1], narrow, _DEEPEST_INPUT)
        compute = split.put if scatters else split.join
        return (
            first
            and second
            and Term(node, wide, "operation", (first, second), compute, splits=True)
        )

    def _elementwise(self, node: Node, frame: Frame, depth: int) -> Term | None:
        sources = node.all_input_nodes
        inputs = self._operands(sources, frame, shape_of(node), depth)
        if inputs is None:
            return None

        def compute(*values: ql.Value) -> ql.Value:
            return evaluate(node, dict(zip(sources, values, strict=True)))

        return Term(node, frame, "operation", inputs, compute)

    def _operands(
        self, sources: list[Node], frame: Frame, shape: nodes.Shape, depth: int = _DEEPEST_INPUT
    ) -> tuple[Term, ...] | None:
        terms = []
        for source in sources:
            own = shape_of(source) if is_tensor(source) else ()
            term = self._operand(source, frame.aligned(shape, own).varying(own), depth)
            if term is None:
                return None
            terms.append(term)
        return tuple(terms)

    def _operand(self, node: Node, frame: Frame, depth: int) -> Term | None:
        if member := self.members.get(node):
            return member if member.varying == frame and member.kind != "reduction" else None
        if self.stage(node) != Stage.BEFORE:
            return None
        if (node, frame) not in self._inputs:
            term = self._recomputed(node, frame, depth - 1) if depth else None
            if term is None or len(term.tiles) > _MOST_TILES:
                term = self._argument(node, frame)
            self._inputs[node, frame] = term
        return self._inputs[node, frame]

    def _recomputed(self, node: Node, frame: Frame, depth: int) -> Term | None:
        """An input that is not in memory, from those that are."""
        op = op_of(node)
        if op in nodes.FILLS:
            fill: Any = node.args[nodes.FILLS[op]]
            if not isinstance(fill, int | float):
                return None
            number = _stored(fill, value_of(node).dtype)
            return Term(node, frame, "constant", compute=lambda: lift(number))
        if not is_tensor(node) or role_of(frame) == "Table" or not self._is_alike(node):
            return None
        if is_elementwise(node):
            return None if nodes.is_in_memory(node) else self._elementwise(node, frame, depth)
        if not nodes.is_view(node) or node.target is operator.getitem:
            return None
        source, shape = node.all_input_nodes[0], shape_of(node)
        before: Frame | None = None
        if op == "aten.permute":
            before = frame.moved(lambda dim: argument(node, 1, "dims")[dim] % len(shape))
        elif op == "aten.expand":
            before = frame.aligned(shape, shape_of(source)).varying(shape_of(source))
        elif op in nodes.RESHAPES or op == "aten.alias":
            before = frame.reshaped(shape, shape_of(source))
        term = before and self._operand(source, before, depth)
        return Term(node, frame, "view", (term,)) if term else None

    def _argument(self, node: Node, frame: Frame) -> Term | None:
        beside = not is_tensor(node) or value_of(node).device == value_of(self.product.node).device
        return Term(node, frame, "argument") if beside and role_of(frame) else None


def _stored(number: float, dtype: torch.dtype) -> float:
    """A number as a tensor of this dtype holds it."""
    exact = torch.float64 if isinstance(number, float) else torch.int64
    return torch.tensor(number, dtype=exact, device="cpu").to(dtype).item()


def in_order(roots: list[Term]) -> list[Term]:
    """These terms and all that they are computed from, each after its inputs."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for source in term.inputs:
                visit(source)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)
