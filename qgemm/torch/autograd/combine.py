"""The gradient of `qgemm.combine`."""

from typing import Any

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm import compat
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.shapes import Shapes
from qgemm.frontend.sizes import at_least
from qgemm.reference import gather_rows
from qgemm.torch.autograd.operand_gradients import empty_product
from qgemm.torch.operators import combine_operator, sum_rows
from qgemm.torch.products import product


@epilogue
def _row_products(acc: ql.Value, x: ql.Tile, y: ql.Tile) -> Any:
    return ql.sum(x * y, axis=1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    y, positions, weights = inputs
    weighs = weights is not None and weights.requires_grad
    ctx.rows = y.shape[0]
    ctx.save_for_backward(y if weighs else None, positions, weights)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
    y, positions, weights = ctx.saved_tensors
    rows, places = ctx.rows, positions.flatten().long()
    places = torch.where((places >= 0) & (places < rows), places, rows)  # a spare row, dropped
    choices = torch.arange(places.shape[0], device=places.device)
    choice = places.new_full((rows + 1,), -1).scatter(0, places, choices)[:rows]
    token = choice // at_least(positions.shape[1], 1)

    def spread(weight: Tensor | None) -> Tensor:
        """Each row takes its token's gradient: a sum of one term, which combine's kernel does."""
        if not torch.is_grad_enabled():
            return sum_rows(gradient, token[:, None], weight)
        taken = gather_rows(gradient, token)  # rows repeat, so a second derivative needs torch's
        return taken if weight is None else (taken * weight).to(taken.dtype)

    d_y = d_weights = None
    if y is not None:
        spec, empty = empty_product(_row_products, None, Shapes(rows, y.shape[1], 0, (), ()), y)
        with compat.autocast_disabled():
            by_row = product(spec, empty | {"x": spread(None), "y": y})
        d_weights = gather_rows(by_row[:, None], places).view(positions.shape).to(weights.dtype)
    if ctx.needs_input_grad[0]:
        d_y = spread(None if weights is None else gather_rows(weights.reshape(-1, 1), choice))
    return d_y, None, d_weights


combine_operator.register_autograd(_backward, setup_context=_save)
