"""A language model's loss from its hidden states, which never holds all of the logits.

Computing the logits again in the backward pass would cost a fourth product. So where the loss is
one number, the forward pass finds the gradients too, a chunk of tokens at a time, and the backward
pass only scales them. The idea is Liger Kernel's.

Logits and gradients stay in fp32 until that scaling. Only the probabilities are rounded, to be
operands, and the target's term, which is each row's largest, is added apart from them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm import epilogues
from qgemm.errors import SpecError
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.shapes import Shapes
from qgemm.frontend.spec import Spec
from qgemm.runtime.ahead import compile_ahead
from qgemm.runtime.rehearsal import stand_in
from qgemm.torch.autograd.operand_gradients import empty_product
from qgemm.torch.heads import (
    as_operator,
    capped_logits,
    check_head,
    check_number,
    check_softcap,
    logits_buffer,
    poison,
    refuse_second_derivative,
    through_cap,
)
from qgemm.torch.products import autocast, product
from qgemm.values import ceil_div, round_up

_LEAST_CHUNK = 1024  # tokens; fewer would leave the products bound by the weight's bytes
_MOST_CHUNKS = 16  # each reads and writes the weight's gradient once more
_PIECES, _LEAST_PIECE = 4, 512  # of a chunk, whose fp32 logits are held one piece at a time
_REDUCTIONS = ("mean", "sum", "none")


class _Objective(NamedTuple):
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


_LOSS, _LOSS_TERMS = Spec(epilogue=epilogues.cross_entropy), Spec(epilogue=_loss_terms)
_LOGITS, _PLAIN = Spec(epilogue=_logits), Spec()


def _allocate(
    x: Tensor, weight: Tensor, bias: Any, target: Tensor, share: Tensor, needs: list[bool], *_: Any
) -> list[Tensor]:
    """Each token's loss, then the gradients of x, the weight and the bias, or empty tensors."""
    shapes = zip((x.shape, weight.shape, weight.shape[:1]), needs, strict=True)
    gradients = [share.new_empty(shape if need else (0,)) for shape, need in shapes]
    return [share.new_empty(share.shape), *gradients]


def _row_ranges(total: int, most: int, least: int) -> list[slice]:
    """At most `most` ranges of rows, and no more than it takes at `least` rows each."""
    size = round_up(ceil_div(total, min(ceil_div(total, least), most)), 128)
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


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
    losses, d_x, d_weight, d_bias = results = _allocate(x, weight, bias, target, share, needs)
    tokens, classes = len(x), len(weight)
    if tokens == 0 or classes == 0:
        return [result.zero_() for result in results]
    d_bias.zero_()
    objective = _Objective(label_smoothing, softcap, z_loss)
    tensors = x, weight, bias, target, share, d_x, d_weight
    compile_ahead(
        (weight.shape, x.dtype, bias is None, *needs, *map(bool, objective)),
        x,
        lambda: _rehearse(objective, needs, *map(stand_in, tensors)),
    )
    for rows, d_logits in _chunks(x, classes):
        chunk = x[rows]
        pieces = _differentiate(objective, chunk, weight, bias, target[rows], share[rows], d_logits)
        terms = [torch.cat(term) for term in zip(*pieces, strict=True)]
        losses[rows] = objective.losses(classes, *terms)
        chosen = target[rows].clamp(0, classes - 1).long()
        slope = objective.target_slope(classes, *terms[:2])
        at_target = share[rows] * torch.where(chosen == target[rows], slope, 0)
        _multiply_back(needs, x, weight, rows, d_logits, d_x, d_weight)
        if needs[0]:
            d_x[rows].addcmul_(weight[chosen], at_target[:, None])
        # On a GPU, index_put_ gives the same bits on every run, and index_add_ does not.
        if needs[1]:
            d_weight.index_put_((chosen,), chunk * at_target[:, None], accumulate=True)
        if needs[2]:
            d_bias += d_logits.sum(0, dtype=d_bias.dtype)
            d_bias.index_put_((chosen,), at_target, accumulate=True)
    return results


def _rehearse(objective: _Objective, needs: list[bool], *tensors: Any) -> None:
    """The sweep's products alone, since arithmetic on meta tensors imports Dynamo."""
    x, weight, bias, target, share, d_x, d_weight = tensors
    chunks = _chunks(x, len(weight))
    for rows, d_logits in chunks[:2] + chunks[2:][-1:]:  # those between are like the second
        _differentiate(objective, x[rows], weight, bias, target[rows], share[rows], d_logits)
        _multiply_back(needs, x, weight, rows, d_logits, d_x, d_weight)


def _chunks(x: Tensor, classes: int) -> list[tuple[slice, Tensor]]:
    """Rows, and the place for their `d_logits`, which takes about the weight's memory."""
    chunks = _row_ranges(len(x), _MOST_CHUNKS, max(x.shape[1], _LEAST_CHUNK))
    buffer = logits_buffer(x, chunks[0].stop, classes)
    return [(rows, buffer[: rows.stop - rows.start]) for rows in chunks]


def _differentiate(
    objective: _Objective,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    share: Tensor,
    d_logits: Tensor,
) -> list[list[Tensor]]:
    """Fills a chunk's `d_logits`, with zeros at the targets. Gives each piece's loss terms."""
    pieces, classes = _row_ranges(len(x), _PIECES, _LEAST_PIECE), len(weight)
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


def _multiply_back(
    needs: list[bool],
    x: Tensor,
    weight: Tensor,
    rows: slice,
    d_logits: Tensor,
    d_x: Tensor,
    d_weight: Tensor,
) -> None:
    if needs[0]:
        product(_PLAIN, {"a": d_logits, "b": weight, "out": d_x[rows]})
    if needs[1]:
        so_far = d_weight if rows.start else None
        product(_PLAIN, {"a": d_logits.mT, "b": x[rows], "c": so_far, "out": d_weight})


_sweep = as_operator("cross_entropy_gradients", sweep, _allocate)


class _WeightedLoss(torch.autograd.Function):
    """The sum of `share` times each token's loss."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Any,
        target: Tensor,
        share: Tensor,
        objective: Any,
    ) -> Any:
        needs = list(ctx.needs_input_grad[:3])
        losses, *gradients = _sweep(x, weight, bias, target, share, needs, *objective)
        ctx.save_for_backward(*gradients)
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        return torch.where(share == 0, 0, losses * share).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        refuse_second_derivative("linear_cross_entropy")
        found = zip(ctx.saved_tensors, ctx.dtypes, ctx.needs_input_grad, strict=False)
        scaled = [
            torch.mul(saved, gradient, out=torch.empty_like(saved, dtype=dtype)) if need else None
            for saved, dtype, need in found
        ]
        return *scaled, None, None, None


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor, objective: Any
    ) -> Any:
        ctx.save_for_backward(x, weight, bias, target)
        ctx.objective = objective
        tensors = {"a": x, "b": weight.mT, "bias": bias, "target": target}
        if objective.softcap or objective.label_smoothing:
            terms = product(_LOSS_TERMS, tensors | objective.term_arguments)
        else:
            terms = product(_LOSS, tensors)
        return objective.losses(weight.shape[0], *terms)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        refuse_second_derivative("linear_cross_entropy")
        needs = list(ctx.needs_input_grad[:3])
        _, *gradients = _sweep(*ctx.saved_tensors, gradient.contiguous(), needs, *ctx.objective)
        found = zip(gradients, needs, strict=True)
        return *(x if need else None for x, need in found), None, None


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias), target)`, in fp32, with any leading dimensions.

    With `softcap`, the logits are `softcap * tanh(logits / softcap)`. `z_loss` adds that multiple
    of its squared logsumexp to each token's loss.

    A target that is neither a class nor `ignore_index` makes its loss and the gradients NaN.
    """
    if torch.compiler.is_dynamo_compiling():
        from qgemm.torch.compiling import call_in_graph

        options = {"ignore_index": ignore_index, "reduction": reduction, "softcap": softcap}
        options |= {"label_smoothing": label_smoothing, "z_loss": z_loss}
        return call_in_graph(linear_cross_entropy, x, weight, target, bias, **options)
    x, weight = autocast(x), autocast(weight)
    if reduction not in _REDUCTIONS:
        raise SpecError(f"reduction is {reduction!r}; it needs to be one of {_REDUCTIONS}")
    check_head("linear_cross_entropy", x, weight, target, bias)
    objective = _Objective(
        check_number("label_smoothing", label_smoothing, "from 0 to 1"),
        check_softcap(softcap),
        check_number("z_loss", z_loss, "0 or more"),
    )
    shape = target.shape
    x = x.reshape(math.prod(target.shape), x.shape[-1])
    target = target.flatten()
    counted = target != ignore_index
    factor = poison(target, weight.shape[0], ignore_index, x)
    share = counted.to(factor.dtype) / (counted.sum().clamp(min=1) if reduction == "mean" else 1)

    inputs = (x, weight) if bias is None else (x, weight, bias)
    tracked = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
    # In fp16 the gradients would underflow before a loss scale could reach them.
    if tracked and reduction != "none" and x.dtype != torch.float16:
        loss = _WeightedLoss.apply(x, weight, bias, target, share * factor, objective)
    else:
        losses = _TokenLosses.apply(x, weight, bias, target, objective)
        losses = torch.where(counted, losses, 0) * factor
        if reduction == "none":
            return losses.reshape(shape)
        loss = (losses * share).sum()
    return loss + torch.where(counted.any(), 0, math.nan) if reduction == "mean" else loss
