"""Moves a norm's row factor past the products that follow it: `(x * r) @ w` is `(x @ w) * r`.

The norm then needs no kernel. The product before it returns `x` times the gain, and the sum of
squares, and those after it apply the factor (CODA, arXiv 2605.19269).
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.fx import Node

from qgemm.torch.backend import nodes
from qgemm.torch.backend.editor import Editor
from qgemm.torch.backend.nodes import Unfusable, is_tensor, op_of, shape_of, value_of
from qgemm.torch.backend.products import Product, is_product, read_product
from qgemm.torch.backend.region import Region

aten = torch.ops.aten

_WIDE_RANGE = (torch.bfloat16, torch.float32)  # fp16 could overflow without the factor


class RowFactor(NamedTuple):
    scaled: Node  # multiplies or divides `source` by `factor`
    source: Node
    factor: Node
    products: list[Product]  # its only readers


def row_factors(region: Region) -> Iterator[RowFactor]:
    """Those that come from a reduction in this region, and scale one of its values."""
    sums = [x.node for x in region.members.values() if x.reduction and x.reduction.axis == 1]
    seen = set(sums)
    while sums:
        factor = sums.pop()
        for user in [x for x in factor.users if is_tensor(x) and x not in seen]:
            seen.add(user)
            if shape_of(user) == shape_of(factor) and nodes.is_generated(user):
                sums.append(user)
            elif user not in region.members and (source := _scaled_source(user, factor, region)):
                with suppress(Unfusable):
                    if products := _only_products(user):
                        yield RowFactor(user, source, factor, products)


def _scaled_source(node: Node, factor: Node, region: Region) -> Node | None:
    divides = node.target is aten.div.Tensor and node.args[1] is factor
    others = [x for x in node.all_input_nodes if x is not factor and x in region.members]
    if not (others and (divides or node.target is aten.mul.Tensor)):
        return None
    source, shape = others[0], shape_of(node)
    same = shape_of(source) == shape and value_of(source).dtype == value_of(node).dtype
    return source if same and shape_of(factor) == (*shape[:-1], 1) else None


def _only_products(scaled: Node) -> list[Product] | None:
    """If all that it becomes, by casts, gains and reshapes, is the `a` of dense products."""
    products, pending, shape = [], [scaled], shape_of(scaled)
    while pending:
        node = pending.pop()
        if value_of(node).dtype not in _WIDE_RANGE or shape_of(node)[-1:] != shape[-1:]:
            return None
        for user in node.users:
            op = op_of(user)
            if user.args.count(node) != 1:
                return None
            if is_product(user) and user.target in (aten.mm.default, aten.addmm.default):
                products.append(product := read_product(user))
                if product.tensors["a"].node is not node or (product.alpha, product.beta) != (1, 1):
                    return None
            elif op in nodes.RESHAPES or op == nodes.CAST or _applies_gain(user, node):
                pending.append(user)
            else:
                return None
    return products


def _applies_gain(user: Node, node: Node) -> bool:
    gains = [x for x in user.all_input_nodes if x is not node]
    vectors = all(is_tensor(x) and len(shape_of(x)) <= 1 for x in gains)
    return user.target is aten.mul.Tensor and vectors and shape_of(user) == shape_of(node)


def delay(editor: Editor, found: RowFactor) -> None:
    for product in found.products:
        node = product.node
        editor.move_to(node)
        y = editor.call(aten.mm.default, *(product.tensors[name].node for name in "ab"))
        y = editor.call(found.scaled.target, y, editor.reshape(found.factor, (shape_of(y)[0], 1)))
        if product.bias:
            y = editor.call(aten.add.Tensor, y, product.bias)
        node.replace_all_uses_with(editor.cast(y, value_of(node).dtype))
    found.scaled.replace_all_uses_with(found.source)
    editor.commit([found.scaled, *(product.node for product in found.products)])
