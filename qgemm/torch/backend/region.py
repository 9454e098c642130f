"""Finds all that a product's epilogue could compute: its region of the graph.

The region grows forwards from the product through views, element-wise operations and reductions.
Their other inputs are followed backwards to tensors in memory, which become the arguments.
"""

import heapq
from dataclasses import replace
from enum import IntEnum

from torch.fx import Node

import qgemm.language as ql
from qgemm.torch.backend import nodes
from qgemm.torch.backend.columns import part_taken, sliced, split_of
from qgemm.torch.backend.elementwise import RESULT_DTYPES, is_elementwise
from qgemm.torch.backend.frames import Frame
from qgemm.torch.backend.nodes import Unfusable, argument, is_tensor, op_of, shape_of, value_of
from qgemm.torch.backend.products import Product
from qgemm.torch.backend.reductions import read_reduction
from qgemm.torch.backend.terms import DEEPEST, Inputs, Term

_SCALING = (nodes.CAST, "aten.mul", "aten.div", "aten.tanh")  # a temperature, or a soft cap
_MOST_TERMS = 200


class Stage(IntEnum):
    """When a node can run, beside a product."""

    BEFORE = 0
    AFTER = 1  # it needs the product, and nothing else that is still to come
    LATER = 2  # it waits for another product, attention or the like


class Region(Inputs):
    def __init__(self, product: Product, barrier: Node, binds_columns: bool = True) -> None:
        """Nothing moves across `barrier`, the next node with a side effect."""
        super().__init__(product.node)
        self.product, self._barrier, self._binds_columns = product, barrier, binds_columns
        self._stages = {product.node: Stage.AFTER}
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
        inputs = self.operands([bias] if bias else [], frame, shape_of(node))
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
            if self.stage(node) != Stage.AFTER or not self.is_alike(node):
                continue
            if term := self._view(node) if nodes.is_view(node) else self._operation(node):
                self.members[node] = term
                if total := term.reduction and term.reduction.denominator():
                    self.members[total.node] = replace(term, node=total.node, reduction=total)
                for user in node.users.keys() - seen if not term.is_final else ():
                    seen.add(user)
                    heapq.heappush(queue, user)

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
        split = taken and self._binds_columns and split_of(source.varying, shape, *taken)
        if not split:
            return None
        half = tuple(size // 2 if dim == split.dim else size for dim, size in enumerate(shape))
        frame = source.frame.with_column(split.dim, half[split.dim]).reshaped(half, shape_of(node))
        return frame and Term(node, frame, "view", (source,), split.take, binds_columns=True)

    def _operation(self, node: Node) -> Term | None:
        members = [self.members[x] for x in node.all_input_nodes if x in self.members]
        if not is_tensor(node) or any(x.is_final for x in members):
            return None
        if op_of(node) in ("aten.cat", "aten.slice_scatter"):
            joins = self._binds_columns and value_of(node).dtype in RESULT_DTYPES
            return self._join(node, members[0]) if joins else None
        if nodes.is_reduction(node):
            return self._reduction(node, members[0])
        if not is_elementwise(node):
            return None
        shape = shape_of(node)
        frames = (x.frame.aligned(shape_of(x.node), shape) for x in members)
        frame = next((frame for frame in frames if frame.covers(shape)), None)
        return frame and self.elementwise(node, frame)

    def _reduction(self, node: Node, source: Term) -> Term | None:
        reduction = read_reduction(node, source.varying)
        # Rows that no group owns would be missing from a sum down the columns.
        if reduction is None or (reduction.axis == 0 and self.product.has_ragged_rows):
            return None
        reduction = reduction._replace(spreads=reduction.spreads and self._binds_columns)
        # The gradient of a maximum looks for the very same value, which Inductor's arithmetic
        # would not give again. A softmax needs only values small enough for their logsumexp.
        steps = _SCALING if reduction.denominator() else (nodes.CAST,)
        if reduction.selects and self._origin(source, steps) is not self.root:
            reduction = reduction._replace(returns=False)
        if not (reduction.returns or reduction.spreads):
            return None
        inputs, spreads = (source,), reduction.spreads
        return Term(node, source.frame, "reduction", inputs, reduction.spread, reduction, spreads)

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
        first = self.operand(parts[0], wide if scatters else narrow)
        second = self.operand(parts[1], narrow)
        compute = split.put if scatters else split.join
        return (
            first
            and second
            and Term(node, wide, "operation", (first, second), compute, binds_columns=True)
        )

    def operand(self, node: Node, frame: Frame, depth: int = DEEPEST) -> Term | None:
        if member := self.members.get(node):
            return member if member.varying == frame and not member.is_final else None
        return super().operand(node, frame, depth) if self.stage(node) == Stage.BEFORE else None
