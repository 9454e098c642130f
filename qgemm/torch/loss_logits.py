"""From a chunk of tokens to the terms of its loss, and the gradient of its logits.

Only probabilities are rounded, to be operands. The target's term, which is each row's largest, is
left out of them, to be added in fp32.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm import epilogues
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.shapes import Shapes
from qgemm.frontend.spec import Spec
from qgemm.torch.autograd.operand_gradients import empty_product
from qgemm.torch.heads import capped_logits, logits_buffer, through_cap
from qgemm.torch.products import product
from qgemm.values import ceil_div, round_up

_PIECES, _LEAST_PIECE = 4, 512  # of a chunk, whose fp32 logits are held one piece at a time
_LARGEST_GAP = 45.0  # of a logsumexp over its pivot: its exponential leaves room in bf16's range


class Objective(NamedTuple):
    """The loss as a function of a token's terms: its logsumexp, its target's logit and, with
    smoothing, the sum of its logits."""

    label_smoothing: float = 0.0
    softcap: float | None = None
    z_loss: float = 0.0

    @property
    def term_arguments(self) -> dict[str, Any]:
        return {"softcap": self.softcap, "summed": self.label_smoothing > 0}

    def losses(self, classes: int, logsumexp: Tensor, at_target: Tensor, *total: Tensor) -> Tensor:
        losses = logsumexp - at_target
        if smoothing := self.label_smoothing:
            losses = (1 - smoothing) * losses + smoothing * (logsumexp - total[0] / classes)
        return losses + self.z_loss * logsumexp.square() if self.z_loss else losses

    def odds_factor(self, logsumexp: Tensor, pivot: Tensor) -> Tensor:
        """From a row's odds to the gradients of its logits."""
        factor = (pivot - logsumexp).exp()
        return factor * (1 + 2 * self.z_loss * logsumexp) if self.z_loss else factor

    def target_slope(self, classes: int, logsumexp: Tensor, at_target: Tensor) -> Tensor:
        """The gradient of the target's logit."""
        slope = (at_target - logsumexp).expm1()
        if self.z_loss:
            slope = slope + 2 * self.z_loss * logsumexp * (at_target - logsumexp).exp()
        if self.label_smoothing:
            slope = slope + self.label_smoothing * (1 - 1 / classes)
        return through_cap(slope, at_target, self.softcap)


@epilogue
def _loss_terms(
    acc: ql.Value,
    target: ql.PerRow,
    summed: ql.constexpr,
    bias: ql.PerColumn | None = None,
    softcap: ql.Scalar | None = None,
) -> Any:
    logits = capped_logits(acc, bias, softcap)
    return *epilogues.cross_entropy(logits, target), *([ql.sum(logits, axis=1)] if summed else [])


@epilogue
def _logits(
    acc: ql.Value,
    target: ql.PerRow,
    summed: ql.constexpr,
    bias: ql.PerColumn | None = None,
    softcap: ql.Scalar | None = None,
) -> Any:
    return capped_logits(acc, bias, softcap), *_loss_terms(acc, target, summed, bias, softcap)


@epilogue
def _other_classes(
    acc: ql.Value,
    logits: ql.Tile,
    logsumexp: ql.PerRow,
    target: ql.PerRow,
    share: ql.PerRow,
    smoothed: ql.Scalar | None = None,
    softcap: ql.Scalar | None = None,
    z_loss: ql.Scalar | None = None,
) -> ql.Value:
    """The gradient of every logit but the target's. `smoothed` is each class's part of a label."""
    is_target, slope = ql.column_index() == target, ql.exp(logits - logsumexp)
    if z_loss is not None:
        slope = slope * (1 + 2 * z_loss * logsumexp)
    if smoothed is not None:
        slope = slope - smoothed
    return share * ql.where(is_target, 0.0, through_cap(slope, logits, softcap))


@epilogue
def _odds(
    acc: ql.Value,
    target: ql.PerRow,
    pivot: ql.PerRow,
    with_terms: ql.constexpr,
    bias: ql.PerColumn | None = None,
    softcap: ql.Scalar | None = None,
) -> Any:
    """The same, but for a factor in each row."""
    logits = capped_logits(acc, bias, softcap)
    odds = through_cap(ql.exp(logits - pivot), logits, softcap)
    odds = ql.where(ql.column_index() == target, 0.0, odds)
    return (odds, *epilogues.cross_entropy(logits, target)) if with_terms else odds


LOSS_TERMS, _LOGITS = Spec(epilogue=_loss_terms), Spec(epilogue=_logits)
_ODDS, _ODDS_AGAIN = Spec(epilogue=_odds), Spec(epilogue=_odds, varlen="masked")


def row_ranges(total: int, most: int, least: int) -> list[slice]:
    """At most `most` ranges of rows, and no more than it takes at `least` rows each."""
    size = round_up(ceil_div(total, min(ceil_div(total, least), most)), 128)
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def fill_gradients(
    objective: Objective,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    share: Tensor,
    d_logits: Tensor,
) -> list[list[Tensor]]:
    """Fills a chunk's `d_logits`, with zeros at the targets. Gives each piece's loss terms."""
    pieces, classes = row_ranges(len(x), _PIECES, _LEAST_PIECE), len(weight)
    buffer, terms = logits_buffer(share, pieces[0].stop, classes), []
    out = [None] * (3 if objective.label_smoothing else 2)
    options = {"smoothed": objective.label_smoothing / classes or None}
    options |= {"softcap": objective.softcap, "z_loss": objective.z_loss or None}
    for rows in pieces:
        logits = buffer[: rows.stop - rows.start]
        piece: dict[str, Any] = {"target": target[rows]}
        head = {"a": x[rows], "b": weight.mT, "bias": bias, "out": (logits, *out)}
        _, *found = product(_LOGITS, piece | head | objective.term_arguments)
        terms.append(found)
        piece |= {"logits": logits, "logsumexp": found[0], "share": share[rows]} | options
        shapes = Shapes(len(logits), classes, 0, (), ())
        spec, empty = empty_product(_other_classes, None, shapes, x)
        product(spec, empty | piece | {"out": d_logits[rows]})
    return terms


def fill_odds(
    objective: Objective,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    pivot: Tensor,
    odds: Tensor,
) -> list[Tensor]:
    """Fills a chunk's `odds`, exp(logit - pivot), and stores no logits. Gives the loss terms."""
    head = {"a": x, "b": weight.mT, "bias": bias, "softcap": objective.softcap, "with_terms": True}
    return product(_ODDS, head | {"target": target, "pivot": pivot, "out": (odds, None, None)})[1:]


def raised_pivot(pivot: Tensor, logsumexp: Tensor) -> tuple[Tensor, Tensor]:
    """A pivot under which no odds overflow, and the count of rows to fill again: none, or all."""
    fits = torch.dist(logsumexp, pivot, math.inf) < _LARGEST_GAP
    return torch.where(fits, pivot, logsumexp), (~fits * len(pivot)).view(1)


def refill_odds(
    objective: Objective,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    pivot: Tensor,
    odds: Tensor,
    count: Tensor,
) -> None:
    """As a masked product, so that the host need not wait to learn the count."""
    tensors = {"a": x, "b": weight.mT, "target": target, "pivot": pivot, "out": odds}
    group = {name: tensor[None] for name, tensor in tensors.items()} | {"counts": count}
    product(_ODDS_AGAIN, group | {"bias": bias, "softcap": objective.softcap, "with_terms": False})
