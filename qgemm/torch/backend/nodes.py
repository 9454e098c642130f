"""What the backend asks of the nodes of an ATen graph. No question adds a guard on a size."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Node

Size = Any  # an int, or a sympy expression
Shape = tuple[Size, ...]

RESHAPES = {"aten.reshape", "aten.view", "aten._unsafe_view", "aten.squeeze", "aten.unsqueeze"}
SPLITS = {"aten.split", "aten.split_with_sizes"}
CAST = "prims.convert_element_type"
FILLS = {"aten.full": 1, "aten.scalar_tensor": 0}  # with the position of the value
_VIEWS = {*RESHAPES, *SPLITS, "aten.permute", "aten.expand", "aten.slice", "aten.select"}
_VIEWS |= {"aten.alias"}
# Inductor generates code for these too, and fuses it with their neighbours'.
_GENERATED = {
    *FILLS, "prims.iota", "aten.cat", "aten.index", "aten.gather", "aten.embedding",
    "aten.slice_scatter", "aten.select_scatter", "aten.constant_pad_nd", "aten.index_put",
    "aten.copy", "aten.sym_size",
}  # fmt: skip
_UNKNOWN_SIZE = 4096  # what a size that depends on data is planned for


class Unfusable(Exception):
    """Its text says why a product is left to Inductor."""


def op_of(node: Node) -> str:
    """Such as "aten.add". One of several results has the name of the operation that made them."""
    if node.target is operator.getitem:
        return op_of(node.all_input_nodes[0])
    return str(getattr(node.target, "overloadpacket", ""))


def label_of(node: Node) -> str:
    return "cast" if op_of(node) == CAST else op_of(node).partition(".")[2]


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def is_tensor(node: Any) -> bool:
    value = value_of(node) if isinstance(node, Node) else None
    return isinstance(value, Tensor) and value.layout == torch.strided


def size_of(size: Any) -> Size:
    expression = size.node.expr if isinstance(size, SymInt) else size
    return expression if getattr(expression, "free_symbols", None) else int(expression)


def shape_of(node: Node) -> Shape:
    return tuple(map(size_of, value_of(node).shape))


def hint_of(size: int | SymInt) -> int:
    """A size as it was in the call that is being compiled."""
    if not isinstance(size, SymInt):
        return size
    return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def is_never_zero(size: int | SymInt) -> bool:
    """A graph is compiled anew for sizes of 0 and 1, unless they depend on data."""
    return size.node.hint is not None if isinstance(size, SymInt) else size > 0


def elements_of(node: Node) -> int:
    return math.prod(map(hint_of, value_of(node).shape))


def bytes_of(node: Node) -> int:
    return elements_of(node) * value_of(node).element_size()


def is_view(node: Node) -> bool:
    return op_of(node) in _VIEWS


def is_reduction(node: Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return torch.Tag.reduction in getattr(source.target, "tags", ())


def is_generated(node: Node) -> bool:
    """Whether Inductor inlines it in a kernel of its own making. Such a node may be moved."""
    if node.op == "get_attr":
        return True
    if node.op != "call_function":
        return False
    if isinstance(value_of(node), SymInt):
        return not node.meta.get("unbacked_bindings")
    tags = getattr(node.target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags or torch.Tag.inplace_view in tags:
        return False
    return (
        is_view(node)
        or is_reduction(node)
        or op_of(node) in _GENERATED
        or (torch.Tag.pointwise in tags and not has_effect(node))
    )


def has_effect(node: Node) -> bool:
    return node.op == "call_function" and node.is_impure(impure_random=False)


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def consumers(node: Node) -> Iterator[Node]:
    """The nodes that read its elements, directly or through views."""
    for user in node.users:
        if is_view(user):
            yield from consumers(user)
        else:
            yield user


def is_in_memory(node: Node) -> bool:
    """Whether Inductor stores it, whatever qgemm does."""
    base = base_of(node)
    stored = base.op == "get_attr" or not is_generated(base) or is_reduction(base)
    return stored or not all(map(is_generated, consumers(base)))
