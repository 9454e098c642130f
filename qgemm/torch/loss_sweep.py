"""A loss head's forward and backward products together, a chunk of tokens at a time."""

from typing import Any

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.spec import Spec
from qgemm.runtime.ahead import compile_ahead
from qgemm.runtime.rehearsal import stand_in
from qgemm.torch.heads import logits_buffer
from qgemm.torch.loss_logits import (
    Objective,
    fill_gradients,
    fill_odds,
    raised_pivot,
    refill_odds,
    row_ranges,
)
from qgemm.torch.products import product

_LEAST_CHUNK = 1024  # tokens; fewer would leave the products bound by the weight's bytes
_MOST_CHUNKS = 16  # each reads and writes the weight's gradient once more


def allocate(
    x: Tensor, weight: Tensor, bias: Any, target: Tensor, share: Tensor, needs: list[bool], *_: Any
) -> list[Tensor]:
    """Each token's loss, then the gradients of x, the weight and the bias, or empty tensors."""
    shapes = zip((x.shape, weight.shape, weight.shape[:1]), needs, strict=True)
    gradients = [share.new_empty(shape if need else (0,)) for shape, need in shapes]
    return [share.new_empty(share.shape), *gradients]


def sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    share: Tensor,
    needs: list[bool],
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> list[Tensor]:
    """`share` is the gradient of each token's loss. The results have its dtype."""
    losses, d_x, d_weight, d_bias = results = allocate(x, weight, bias, target, share, needs)
    tokens, classes = len(x), len(weight)
    if tokens == 0 or classes == 0:
        return [result.zero_() for result in results]
    d_bias.zero_()
    objective = Objective(label_smoothing, softcap, z_loss)
    # Odds need bf16's range. Smoothing and a bias's gradient need the gradients themselves.
    by_odds = not (x.dtype == torch.float16 or label_smoothing or needs[2])
    tensors = x, weight, bias, target, share, d_x, d_weight
    compile_ahead(
        (weight.shape, x.dtype, bias is None, *needs, *map(bool, objective)),
        x,
        lambda: _rehearse(objective, needs, by_odds, *map(stand_in, tensors)),
    )
    for rows, d_logits in _chunks(x, classes, by_odds):
        chunk, chosen = x[rows], target[rows].clamp(0, classes - 1).long()
        of_target, head = weight[chosen], (objective, chunk, weight, bias, target[rows])
        factor, scaled = None, chunk
        if by_odds:
            pivot = _target_logit(objective, chunk, of_target, bias, chosen).to(share.dtype)
            terms = fill_odds(*head, pivot, d_logits)
            pivot, count = raised_pivot(pivot, terms[0])
            refill_odds(*head, pivot, d_logits, count)
            factor = share[rows] * objective.odds_factor(terms[0], pivot)
            scaled = torch.mul(chunk, factor[:, None], out=torch.empty_like(chunk))
        else:
            pieces = fill_gradients(*head, share[rows], d_logits)
            terms = [torch.cat(term) for term in zip(*pieces, strict=True)]
        losses[rows] = objective.losses(classes, *terms)
        slope = objective.target_slope(classes, *terms[:2])
        at_target = share[rows] * torch.where(chosen == target[rows], slope, 0)
        _multiply_back(needs, scaled, weight, rows, d_logits, factor, d_x, d_weight)
        if needs[0]:
            d_x[rows].addcmul_(of_target, at_target[:, None])
        # On a GPU, index_put_ gives the same bits on every run, and index_add_ does not.
        if needs[1]:
            d_weight.index_put_((chosen,), chunk * at_target[:, None], accumulate=True)
        if needs[2]:
            d_bias += d_logits.sum(0, dtype=d_bias.dtype)
            d_bias.index_put_((chosen,), at_target, accumulate=True)
    return results


def _target_logit(
    objective: Objective, x: Tensor, of_target: Tensor, bias: Tensor | None, chosen: Tensor
) -> Tensor:
    """Roughly. No logit exceeds it by more than the token's loss."""
    logit, cap = (x * of_target).sum(1), objective.softcap
    logit = logit if bias is None else logit + bias[chosen]
    return logit if cap is None else logit.clamp(-cap, cap)


def _rehearse(objective: Objective, needs: list[bool], by_odds: bool, *tensors: Any) -> None:
    """The sweep's products alone, since arithmetic on meta tensors imports Dynamo."""
    x, weight, bias, target, share, d_x, d_weight = tensors
    chunks = _chunks(x, len(weight), by_odds)
    for rows, d_logits in chunks[:2] + chunks[2:][-1:]:  # those between are like the second
        given = objective, x[rows], weight, bias, target[rows], share[rows], d_logits
        (fill_odds if by_odds else fill_gradients)(*given)
        if by_odds:
            refill_odds(*given, target.new_empty(1, dtype=torch.int64))
        factor = share[rows] if by_odds else None
        _multiply_back(needs, x[rows], weight, rows, d_logits, factor, d_x, d_weight)


def _chunks(x: Tensor, classes: int, by_odds: bool) -> list[tuple[slice, Tensor]]:
    """Rows, and the place for their `d_logits`, which takes about the weight's memory. Odds also
    have the room that logits would take."""
    chunks = row_ranges(len(x), _MOST_CHUNKS, max(x.shape[1], _LEAST_CHUNK * (1 + by_odds)))
    buffer = logits_buffer(x, chunks[0].stop, classes)
    return [(rows, buffer[: rows.stop - rows.start]) for rows in chunks]


@epilogue
def _scaled_rows(acc: ql.Value, factor: ql.PerRow) -> ql.Value:
    return acc * factor


_PLAIN, _SCALED_ROWS = Spec(), Spec(epilogue=_scaled_rows)


def _multiply_back(
    needs: list[bool],
    chunk: Tensor,
    weight: Tensor,
    rows: slice,
    d_logits: Tensor,
    factor: Tensor | None,
    d_x: Tensor,
    d_weight: Tensor,
) -> None:
    """With odds for `d_logits`, `chunk` already holds their rows' `factor`."""
    if needs[0]:
        spec, scaling = (_PLAIN, {}) if factor is None else (_SCALED_ROWS, {"factor": factor})
        product(spec, {"a": d_logits, "b": weight, "out": d_x[rows]} | scaling)
    if needs[1]:
        so_far = d_weight if rows.start else None
        product(_PLAIN, {"a": d_logits.mT, "b": chunk, "c": so_far, "out": d_weight})
