"""From the accumulator's gradient to those of the operands, and of their prologues' tensors."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from qgemm.frontend.ir.gradient import ACCUMULATOR
from qgemm.frontend.spec import Spec, variant
from qgemm.torch.autograd.backward_plan import POSITIONS
from qgemm.torch.autograd.operand_gradients import (
    Like,
    backward_rows,
    cast,
    given_also,
    gradient_of_a,
    gradient_of_b,
)
from qgemm.torch.autograd.saved_product import SavedProduct
from qgemm.torch.operators import sum_rows

Found = dict[str, Tensor]


def add_terms(found: Found, terms: Iterable[tuple[str, Tensor | None]]) -> None:
    for name, term in terms:
        if term is not None:
            found[name] = found[name] + term if name in found else term


def through_operands(
    product: SavedProduct, saved: dict[str, Any], found: dict[str, Any], asked: Collection[str]
) -> None:
    """Replaces the accumulator's gradient in `found` by those that follow from it.

    `asked` holds those of "a" and "b" whose own gradients this backward pass needs.
    """
    a_sources, b_sources = (
        [name for name in product.sources[operand] if name != operand or operand in asked]
        for operand in "ab"
    )
    spec, d_acc = product.spec, found.pop(ACCUMULATOR, None)
    if d_acc is None:
        return
    of_second, second = product.through_second_product(saved, d_acc)
    found |= of_second
    if product.decoded and (a_sources or b_sources):
        terms = _through_values(product, saved, d_acc, a_sources, b_sources, second)
        add_terms(found, terms.items())
        return
    if a_sources:
        found["a"] = _gradient_of_a(product, spec, saved, d_acc, product.wanted["a"], second)
    if b_sources:
        found["b"] = gradient_of_b(spec, saved, d_acc, product.wanted["b"], product.multiply_for_b)


def _gradient_of_a(
    product: SavedProduct, spec: Spec, saved: Found, d_acc: Tensor, like: Like, second: Found
) -> Tensor:
    """`second` holds any a2 and b2 of that product."""
    if POSITIONS in saved and spec.gather:  # a routing knows each token's rows
        return sum_rows(product.multiply(*backward_rows(spec, saved, d_acc)), saved[POSITIONS])
    multiply = given_also(product.multiply, **second) if second else product.multiply
    return gradient_of_a(spec, saved, d_acc, like, multiply)


def _through_values(
    product: SavedProduct,
    saved: dict[str, Any],
    d_acc: Tensor,
    a_sources: list[str],
    b_sources: list[str],
    second: Found,
) -> Found:
    """The gradients of a plain product of the operands' values, and then of the prologues."""
    a, b = product.values
    spec = variant(product.spec, gather=False) if a.gathers else product.spec
    a_leaves = _Leaves(saved, a_sources if a.has_prologue else [])
    found: Found = {}
    a_like = product.wanted.get("a")
    if b_sources or a_leaves.names:
        with a_leaves.recording():
            a_values = a.whole(a_leaves.arguments)
        a_like = Like.of(a_values) if a_leaves.names else a_like
    if not (a_sources or b.has_prologue):  # b is plain, and its values play no part
        given, like = saved | {"a": cast(a_values, d_acc.dtype)}, product.wanted["b"]
        return {"b": gradient_of_b(spec, given, d_acc, like, product.matmul)}

    a_parts, b_leaves = [], _Leaves(b.sliceable(saved), b_sources if b.has_prologue else [])
    for lines in b.slices:
        with b_leaves.recording():
            b_values = b.part(b_leaves.arguments, lines, tracked=bool(b_leaves.names))
        if a_sources:
            assert a_like is not None
            like = a_like if lines is None else _narrowed(a_like, b_values.shape[-2])
            given = saved | {"b": cast(b_values, d_acc.dtype)}
            own = second | {"b2": second["b2"][:, lines]} if second and lines else second
            a_parts.append(_gradient_of_a(product, spec, given, d_acc, like, own))
        if b_sources:
            columns = a_values if lines is None else a_values[..., lines]
            given = saved | {"a": cast(columns, d_acc.dtype)}
            like = Like.of(b_values) if b_leaves.names else product.wanted["b"]
            d_b = gradient_of_b(spec, given, d_acc, like, product.matmul)
            add_terms(found, b_leaves.pull_back(b_values, d_b) if b_leaves.names else [("b", d_b)])
        del b_values, given  # before the next slice is made
    if a_sources:
        d_a = a_parts[0] if len(a_parts) == 1 else torch.cat(a_parts, -1)
        add_terms(found, a_leaves.pull_back(a_values, d_a) if a_leaves.names else [("a", d_a)])
    return found


def _narrowed(like: Like, columns: int) -> Like:
    return like._replace(shape=(*like.shape[:-1], columns))


class _Leaves:
    """Stand-ins for a prologue's tensors, at which a nested backward pass ends."""

    def __init__(self, saved: dict[str, Any], names: list[str]) -> None:
        self.names, self._differentiable = names, torch.is_grad_enabled()
        self.arguments = {name: self._stand_in(x, name in names) for name, x in saved.items()}

    def _stand_in(self, x: Any, tracked: bool) -> Any:
        if not (self.names and isinstance(x, Tensor)):
            return x
        if self._differentiable and x.requires_grad:
            return x.view_as(x)
        return x.detach().requires_grad_(tracked) if tracked or x.requires_grad else x

    def recording(self) -> Any:
        return torch.set_grad_enabled(self._differentiable or bool(self.names))

    def pull_back(self, values: Tensor, gradient: Tensor) -> Iterable[tuple[str, Tensor | None]]:
        if not values.requires_grad:
            return []
        leaves = [self.arguments[name] for name in self.names]
        terms = torch.autograd.grad(
            values, leaves, gradient, create_graph=self._differentiable, allow_unused=True
        )
        return zip(self.names, terms, strict=True)
