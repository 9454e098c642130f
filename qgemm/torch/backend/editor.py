"""Adds nodes to a graph, with their fake values, and takes back those that nothing came to use."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import SymInt
from torch.fx import Graph, Node, map_arg

from qgemm.torch.backend.nodes import (
    Size,
    Unfusable,
    is_tensor,
    shape_of,
    size_of,
    value_of,
)

aten = torch.ops.aten

_INHERITED = ("custom", "stack_trace", "nn_module_stack", "source_fn_stack", "from_node")


class Editor:
    """New nodes go just before `anchor`."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._added = graph, list[Node]()

    def move_to(self, anchor: Node) -> None:
        self._anchor, self._mode = anchor, value_of(anchor).fake_mode

    def call(self, target: Any, *arguments: Any, **keywords: Any) -> Node:
        with self._mode:
            value = target(*map_arg(arguments, value_of), **keywords)
        with self._graph.inserting_before(self._anchor):
            node = self._graph.call_function(target, arguments, keywords)
        meta = self._anchor.meta
        node.meta = {key: meta[key] for key in _INHERITED if key in meta} | {"val": value}
        self._added.append(node)
        return node

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        stays = list(order) == sorted(order)
        return node if stays else self.call(aten.permute.default, node, list(order))

    def reshape(self, node: Node, shape: Sequence[Size]) -> Node:
        if shape_of(node) == tuple(shape):
            return node
        return self.call(aten.reshape.default, node, list(map(self.size, shape)))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        cast = torch.ops.prims.convert_element_type.default
        return node if value_of(node).dtype == dtype else self.call(cast, node, dtype)

    def size(self, size: Size) -> Node | int:
        """A size as an argument: from an earlier node that has it, or else from its parts."""
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if source := self._source_of(size):
            node, dim = source
            return node if dim is None else self.call(aten.sym_size.int, node, dim)
        if size.is_Mul or size.is_Add:
            op = operator.mul if size.is_Mul else operator.add
            return reduce(lambda x, y: self.call(op, x, y), map(self.size, size.args))
        raise Unfusable(f"the size {size} is not known before it")

    def _source_of(self, size: Size) -> tuple[Node, int | None] | None:
        for node in self._graph.nodes:
            if node is self._anchor:
                break
            value = value_of(node)
            if isinstance(value, SymInt) and size_of(value) == size:
                return node, None
            if node.op == "placeholder" and is_tensor(node) and size in shape_of(node):
                return node, shape_of(node).index(size)
        return None

    def hoist(self, node: Node) -> None:
        """Moves whatever `node` needs from after it to just before it."""
        late, pending = set[Node](), [node]
        while pending:
            found = {x for x in pending.pop().all_input_nodes if x > node} - late
            late |= found
            pending += found
        for source in sorted(late):
            node.prepend(source)

    def commit(self, replaced: Iterable[Node] = ()) -> None:
        """Erases the new nodes that have no user, with the replaced ones and their dead inputs."""
        pending = [*replaced, *self._added]
        erased = set()
        while pending:
            node = pending.pop()
            if node not in erased and not node.users and not node.is_impure():
                pending += node.all_input_nodes
                self._graph.erase_node(node)
                erased.add(node)
        for node in self._added:
            if node not in erased:
                self.hoist(node)
        self._added.clear()
