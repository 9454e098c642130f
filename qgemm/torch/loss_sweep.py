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
from qgemm.torch.scaling import scale_rows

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
    by_odds = _takes_odds(objective, x.dtype, needs)
    tensors = x, weight, bias, target, share, d_x, d_weight
    compile_ahead(
        (weight.shape, x.dtype, bias is None, *needs, *map(bool, objective)),
        x,
        lambda: rehearse_sweep(objective, needs, *map(stand_in, tensors)),
    )
    chosen, at_targets = target.clamp(0, classes - 1).long(), torch.empty_like(share)
    is_class, zero = chosen == target, share.new_zeros(())
    for rows, d_logits in _chunks(x, classes, by_odds):
        chunk, of_target = x[rows], weight[chosen[rows]]
        head, factor = (objective, chunk, weight, bias, target[rows]), None
        if by_odds:
            pivot = _target_logit(objective, chunk, of_target, bias, chosen[rows]).to(share.dtype)
            terms = fill_odds(*head, pivot, d_logits)
            pivot, count = raised_pivot(pivot, terms[0])
            refill_odds(*head, pivot, d_logits, count)
            factor = share[rows] * objective.odds_factor(terms[0], pivot)
        else:
            pieces = fill_gradients(*head, share[rows], d_logits)
            terms = [torch.cat(term) for term in zip(*pieces, strict=True)]
        losses[rows] = objective.losses(classes, *terms)
        slope = torch.where(is_class[rows], objective.target_slope(classes, *terms[:2]), zero)
        at_target = torch.mul(share[rows], slope, out=at_targets[rows])
        if needs[0]:
            _input_gradient(d_logits, weight, factor, of_target, at_target, d_x[rows])
        if needs[1]:
            _add_weight_gradient(d_logits, chunk, factor, d_weight, is_first=not rows.start)
        if needs[2]:
            d_bias += d_logits.sum(0, dtype=d_bias.dtype)
    del d_logits  # the targets' terms take its memory
    # On a GPU, index_put_ gives the same bits on every run, and index_add_ does not.
    if needs[1]:
        d_weight.index_put_((chosen,), scale_rows(x, at_targets, share.dtype), accumulate=True)
    if needs[2]:
        d_bias.index_put_((chosen,), at_targets, accumulate=True)
    return results


def _takes_odds(objective: Objective, dtype: torch.dtype, needs: list[bool]) -> bool:
    """Odds need bf16's range. Smoothing and a bias's gradient need the gradients themselves."""
    return not (dtype == torch.float16 or objective.label_smoothing or needs[2])


def _target_logit(
    objective: Objective, x: Tensor, of_target: Tensor, bias: Tensor | None, chosen: Tensor
) -> Tensor:
    """Roughly. No logit exceeds it by more than the token's loss."""
    logit, cap = (x * of_target).sum(1), objective.softcap
    logit = logit if bias is None else logit + bias[chosen]
    return logit if cap is None else logit.clamp(-cap, cap)


def rehearse_sweep(objective: Objective, needs: list[bool], *tensors: Any) -> None:
    """The sweep's products alone, since arithmetic on meta tensors imports Dynamo."""
    x, weight, bias, target, share, d_x, d_weight = tensors
    by_odds = _takes_odds(objective, x.dtype, needs)
    chunks = _chunks(x, len(weight), by_odds)
    for rows, d_logits in chunks[:2] + chunks[2:][-1:]:  # those between are like the second
        given = objective, x[rows], weight, bias, target[rows], share[rows], d_logits
        (fill_odds if by_odds else fill_gradients)(*given)
        if by_odds:
            refill_odds(*given, target.new_empty(1, dtype=torch.int64))
        factor = share[rows] if by_odds else None
        if needs[0]:
            _input_gradient(d_logits, weight, factor, x[rows].clone(), share[rows], d_x[rows])
        if needs[1]:
            _add_weight_gradient(d_logits, x[rows], factor, d_weight, is_first=not rows.start)
    if needs[1]:
        scale_rows(x, share, share.dtype)


def _chunks(x: Tensor, classes: int, by_odds: bool) -> list[tuple[slice, Tensor]]:
    """Rows, and the place for their `d_logits`, which takes about the weight's memory. Odds also
    have the room that logits would take."""
    chunks = row_ranges(len(x), _MOST_CHUNKS, max(x.shape[1], _LEAST_CHUNK * (1 + by_odds)))
    buffer = logits_buffer(x, chunks[0].stop, classes)
    return [(rows, buffer[: rows.stop - rows.start]) for rows in chunks]


@epilogue
def _with_target(
    acc: ql.Value, of_target: ql.Tile, at_target: ql.PerRow, factor: ql.PerRow | None = None
) -> ql.Value:
    return (acc if factor is None else acc * factor) + of_target * at_target


_PLAIN, _WITH_TARGET = Spec(), Spec(epilogue=_with_target)


def _input_gradient(
    d_logits: Tensor,
    weight: Tensor,
    factor: Tensor | None,
    of_target: Tensor,
    at_target: Tensor,
    d_x: Tensor,
) -> None:
    """Odds come with a `factor` for each row. `of_target` holds the targets' rows of the weight."""
    terms = {"factor": factor, "of_target": of_target, "at_target": at_target}
    product(_WITH_TARGET, {"a": d_logits, "b": weight, "out": d_x} | terms)


def _add_weight_gradient(
    d_logits: Tensor, chunk: Tensor, factor: Tensor | None, d_weight: Tensor, is_first: bool
) -> None:
    scaled = chunk if factor is None else scale_rows(chunk, factor, chunk.dtype)
    so_far = None if is_first else d_weight
    product(_PLAIN, {"a": d_logits.mT, "b": scaled, "c": so_far, "out": d_weight})
