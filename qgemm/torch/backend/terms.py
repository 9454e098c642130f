"""Nodes as values of an epilogue or a prologue, and how their inputs are traced back to memory."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch.fx import Node

import qgemm.language as ql
from qgemm.frontend.ir.value import lift
from qgemm.torch.backend import nodes
from qgemm.torch.backend.arguments import role_of
from qgemm.torch.backend.elementwise import evaluate, is_elementwise
from qgemm.torch.backend.frames import Frame
from qgemm.torch.backend.nodes import argument, is_tensor, op_of, shape_of, value_of
from qgemm.torch.backend.reductions import Reduction

DEEPEST = 24  # nodes, from an argument to the value that it meets
_MOST_TILES = 3  # that one recomputed input reads


@dataclass(eq=False)
class Term:
    node: Node
    frame: Frame
    kind: Literal["product", "view", "operation", "reduction", "argument", "constant"]
    inputs: tuple["Term", ...] = ()
    compute: Callable[..., ql.Value] = field(default=lambda x: x)
    reduction: Reduction | None = None
    binds_columns: bool = False  # it needs certain columns in one tile, which plans may refuse

    @cached_property
    def varying(self) -> Frame:
        return self.frame.varying(shape_of(self.node)) if is_tensor(self.node) else self.frame

    @cached_property
    def tiles(self) -> frozenset["Term"]:
        if self.kind == "argument":
            return frozenset([self] * (role_of(self.varying) == "Tile"))
        return frozenset().union(*(x.tiles for x in self.inputs))

    @property
    def is_final(self) -> bool:
        """Whether it can only be returned."""
        return self.reduction is not None and not self.reduction.spreads

    @property
    def base(self) -> "Term":
        return self.inputs[0].base if self.kind == "view" else self


def in_order(roots: Iterable[Term]) -> list[Term]:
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


class Inputs:
    """Follows nodes backwards, through work that Inductor would not store, to tensors in memory."""

    def __init__(self, product: Node, recomputes: Node | None = None) -> None:
        """`recomputes` is a node that only the product needs in memory."""
        self._product, self._recomputes = product, recomputes
        self._terms: dict[tuple[Node, Frame], Term | None] = {}

    def is_alike(self, node: Node) -> bool:
        """Annotations choose a node's stream, or keep it from being compiled."""
        return node.meta.get("custom") == self._product.meta.get("custom")

    def operand(self, node: Node, frame: Frame, depth: int = DEEPEST) -> Term | None:
        if (node, frame) not in self._terms:
            term = self._recomputed(node, frame, depth - 1) if depth else None
            if term is None or len(term.tiles) > _MOST_TILES:
                term = self._argument(node, frame)
            self._terms[node, frame] = term
        return self._terms[node, frame]

    def operands(
        self, sources: Sequence[Node], frame: Frame, shape: nodes.Shape, depth: int = DEEPEST
    ) -> tuple[Term, ...] | None:
        """They broadcast to a tensor of this frame and shape."""
        terms = []
        for source in sources:
            own = shape_of(source) if is_tensor(source) else ()
            term = self.operand(source, frame.aligned(shape, own).varying(own), depth)
            if term is None:
                return None
            terms.append(term)
        return tuple(terms)

    def elementwise(self, node: Node, frame: Frame, depth: int = DEEPEST) -> Term | None:
        sources = node.all_input_nodes
        inputs = self.operands(sources, frame, shape_of(node), depth)
        if inputs is None:
            return None

        def compute(*values: ql.Value) -> ql.Value:
            return evaluate(node, dict(zip(sources, values, strict=True)))

        return Term(node, frame, "operation", inputs, compute)

    def _recomputed(self, node: Node, frame: Frame, depth: int) -> Term | None:
        op = op_of(node)
        if op in nodes.FILLS:
            fill: Any = node.args[nodes.FILLS[op]]
            if not isinstance(fill, int | float):
                return None
            number = _stored(fill, value_of(node).dtype)
            return Term(node, frame, "constant", compute=lambda: lift(number))
        if not is_tensor(node) or role_of(frame) == "Table" or not self.is_alike(node):
            return None
        if is_elementwise(node, widens=self._recomputes is not None):
            stored = node is not self._recomputes and nodes.is_in_memory(node)
            return None if stored else self.elementwise(node, frame, depth)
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
        term = self.operand(source, before, depth) if before else None
        return Term(node, frame, "view", (term,)) if term else None

    def _argument(self, node: Node, frame: Frame) -> Term | None:
        beside = not is_tensor(node) or value_of(node).device == value_of(self._product).device
        return Term(node, frame, "argument") if beside and role_of(frame) else None


def _stored(number: float, dtype: torch.dtype) -> float:
    """A number as a tensor of this dtype holds it."""
    exact = torch.float64 if isinstance(number, float) else torch.int64
    return torch.tensor(number, dtype=exact, device="cpu").to(dtype).item()
