"""A language model's loss from its hidden states, which never holds all of the logits.

Computing the logits again in the backward pass would cost a fourth product. So where the loss is
one number, the forward pass finds the gradients too, a chunk of tokens at a time, and the backward
pass only scales them. The idea is Liger Kernel's.

Logits and gradients stay in fp32 until that scaling. Only the probabilities are rounded, to be
operands, and the target's term, which is each row's largest, is added apart from them.
"""

import math
from typing import Any

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm import epilogues
from qgemm.errors import SpecError
from qgemm.frontend.call import check_devices
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.formats import dtypes
from qgemm.frontend.shapes import Shapes
from qgemm.frontend.sizes import same_shape
from qgemm.frontend.spec import Spec
from qgemm.frontend.storage import ALIGNMENT
from qgemm.runtime.ahead import compile_ahead
from qgemm.runtime.modes import is_traced
from qgemm.runtime.rehearsal import stand_in
from qgemm.torch.autograd.saved_product import empty_product
from qgemm.torch.products import autocast, product
from qgemm.values import ceil_div, round_up

_LEAST_CHUNK = 1024  # tokens; fewer would leave the products bound by the weight's bytes
_MOST_CHUNKS = 16  # each reads and writes the weight's gradient once more
_PIECES, _LEAST_PIECE = 4, 512  # of a chunk, whose fp32 logits are held one piece at a time
_REDUCTIONS = ("mean", "sum", "none")


@epilogue
def _logits(acc: ql.Value, target: ql.PerRow, bias: ql.PerColumn | None = None) -> Any:
    return epilogues.linear(acc, bias=bias), *epilogues.cross_entropy(acc, target, bias)


@epilogue
def _other_classes(
    acc: ql.Value, logits: ql.Tile, logsumexp: ql.PerRow, target: ql.PerRow, share: ql.PerRow
) -> ql.Value:
    """The gradient of every logit but the target's."""
    return share * ql.where(ql.column_index() == target, 0.0, ql.exp(logits - logsumexp))


_LOSS, _LOGITS, _PLAIN = Spec(epilogue=epilogues.cross_entropy), Spec(epilogue=_logits), Spec()


def _allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, share: Tensor, needs: list[bool]
) -> list[Tensor]:
    """Each token's loss, then the gradients of x, the weight and the bias, or empty tensors."""
    shapes = zip((x.shape, weight.shape, weight.shape[:1]), needs, strict=True)
    gradients = [share.new_empty(shape if need else (0,)) for shape, need in shapes]
    return [share.new_empty(share.shape), *gradients]


def _row_ranges(total: int, most: int, least: int) -> list[slice]:
    """At most `most` ranges of rows, and no more than it takes at `least` rows each."""
    size = round_up(ceil_div(total, min(ceil_div(total, least), most)), 128)
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def _buffer(like: Tensor, rows: int, classes: int) -> Tensor:
    return like.new_empty((rows, round_up(classes, ALIGNMENT)))[:, :classes]


def sweep(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, share: Tensor, needs: list[bool]
) -> list[Tensor]:
    """`share` is the gradient of each token's loss. The results have its dtype."""
    losses, d_x, d_weight, d_bias = results = _allocate(x, weight, bias, target, share, needs)
    tokens, classes = len(x), len(weight)
    if tokens == 0 or classes == 0:
        return [result.zero_() for result in results]
    d_bias.zero_()
    compile_ahead(
        (weight.shape, x.dtype, bias is None, *needs),
        x,
        lambda: _rehearse(needs, *map(stand_in, (x, weight, bias, target, share, d_x, d_weight))),
    )
    for rows, d_logits in _chunks(x, classes):
        chunk = x[rows]
        logsumexps, target_logits = zip(
            *_differentiate(chunk, weight, bias, target[rows], share[rows], d_logits), strict=True
        )
        torch.sub(torch.cat(logsumexps), torch.cat(target_logits), out=losses[rows])
        chosen = target[rows].clamp(0, classes - 1).long()
        at_target = share[rows] * torch.where(chosen == target[rows], losses[rows], 0).neg().expm1()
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


def _rehearse(needs: list[bool], *tensors: Any) -> None:
    """The sweep's products alone, since arithmetic on meta tensors imports Dynamo."""
    x, weight, bias, target, share, d_x, d_weight = tensors
    chunks = _chunks(x, len(weight))
    for rows, d_logits in chunks[:2] + chunks[2:][-1:]:  # those between are like the second
        _differentiate(x[rows], weight, bias, target[rows], share[rows], d_logits)
        _multiply_back(needs, x, weight, rows, d_logits, d_x, d_weight)


def _chunks(x: Tensor, classes: int) -> list[tuple[slice, Tensor]]:
    """Rows, and the place for their `d_logits`, which takes about the weight's memory."""
    chunks = _row_ranges(len(x), _MOST_CHUNKS, max(x.shape[1], _LEAST_CHUNK))
    buffer = _buffer(x, chunks[0].stop, classes)
    return [(rows, buffer[: rows.stop - rows.start]) for rows in chunks]


def _differentiate(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, share: Tensor, d_logits: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Fills a chunk's `d_logits`, with zeros at the targets. Gives each piece's loss terms."""
    pieces, classes = _row_ranges(len(x), _PIECES, _LEAST_PIECE), len(weight)
    buffer, terms = _buffer(share, pieces[0].stop, classes), []
    for rows in pieces:
        logits, piece = buffer[: rows.stop - rows.start], {"target": target[rows]}
        _, logsumexp, target_logit = product(
            _LOGITS,
            piece | {"a": x[rows], "b": weight.mT, "bias": bias, "out": (logits, None, None)},
        )
        terms.append((logsumexp, target_logit))
        piece |= {"logits": logits, "logsumexp": logsumexp, "share": share[rows]}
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


def _sweep(*arguments: Any) -> list[Tensor]:
    """The first call of an operator imports Dynamo, which takes seconds."""
    traced = is_traced(arguments) or torch.compiler.is_compiling() or arguments[0].is_meta
    return (_sweep_operator if traced else sweep)(*arguments)


_sweep_operator = torch.library.custom_op("qgemm::cross_entropy_gradients", sweep, mutates_args=())
_sweep_operator.register_fake(_allocate)


class _WeightedLoss(torch.autograd.Function):
    """The sum of `share` times each token's loss."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor, share: Tensor
    ) -> Any:
        needs = list(ctx.needs_input_grad[:3])
        losses, *gradients = _sweep(x, weight, bias, target, share, needs)
        ctx.save_for_backward(*gradients)
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        return torch.where(share == 0, 0, losses * share).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        _refuse_second_derivative()
        found = zip(ctx.saved_tensors, ctx.dtypes, ctx.needs_input_grad, strict=False)
        scaled = [
            torch.mul(saved, gradient, out=torch.empty_like(saved, dtype=dtype)) if need else None
            for saved, dtype, need in found
        ]
        return *scaled, None, None


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor) -> Any:
        ctx.save_for_backward(x, weight, bias, target)
        tensors = {"a": x, "b": weight.mT, "bias": bias, "target": target}
        logsumexp, target_logit = product(_LOSS, tensors)
        return logsumexp - target_logit

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        _refuse_second_derivative()
        needs = list(ctx.needs_input_grad[:3])
        _, *gradients = _sweep(*ctx.saved_tensors, gradient.contiguous(), needs)
        return *(x if need else None for x, need in zip(gradients, needs, strict=True)), None


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise SpecError(
            "linear_cross_entropy has no second derivative; drop create_graph=True, or use "
            "qgemm.matmul with epilogues.cross_entropy"
        )


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias), target)`, in fp32, with any leading dimensions.

    A target that is neither a class nor `ignore_index` makes its loss and the gradients NaN.
    """
    if torch.compiler.is_dynamo_compiling():
        from qgemm.torch.compiling import call_in_graph

        options = {"ignore_index": ignore_index, "reduction": reduction}
        return call_in_graph(linear_cross_entropy, x, weight, target, bias, **options)
    x, weight = autocast(x), autocast(weight)
    _check(x, weight, target, bias, reduction)
    shape = target.shape
    x = x.reshape(math.prod(target.shape), x.shape[-1])
    target = target.flatten()
    counted = target != ignore_index
    exact = torch.promote_types(x.dtype, torch.float32)
    wrong = counted & ((target < 0) | (target >= weight.shape[0]))
    poison = torch.where(wrong, math.nan, 1.0).to(exact)  # a factor, so gradients take it too
    share = counted.to(exact) / (counted.sum().clamp(min=1) if reduction == "mean" else 1)

    inputs = (x, weight) if bias is None else (x, weight, bias)
    tracked = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
    # In fp16 the gradients would underflow before a loss scale could reach them.
    if tracked and reduction != "none" and x.dtype != torch.float16:
        loss = _WeightedLoss.apply(x, weight, bias, target, share * poison)
    else:
        losses = torch.where(counted, _TokenLosses.apply(x, weight, bias, target), 0) * poison
        if reduction == "none":
            return losses.reshape(shape)
        loss = (losses * share).sum()
    return loss + torch.where(counted.any(), 0, math.nan) if reduction == "mean" else loss


def _check(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, reduction: str) -> None:
    if reduction not in _REDUCTIONS:
        raise SpecError(f"reduction is {reduction!r}; it needs to be one of {_REDUCTIONS}")
    matrix = weight.dim() == 2 and x.dtype == weight.dtype
    if not (matrix and same_shape(x.shape[-1:], weight.shape[1:])):
        raise SpecError(
            f"x is {x.dtype} {tuple(x.shape)} and weight is {weight.dtype} {tuple(weight.shape)}; "
            "they need one dtype, and shapes (..., width) and (classes, width)"
        )
    indices = dtypes.name_of(target.dtype) in dtypes.INDICES
    if not (indices and same_shape(target.shape, x.shape[:-1])):
        raise SpecError(
            f"target is {target.dtype} {tuple(target.shape)}; it needs int32 or int64, and shape "
            f"{tuple(x.shape[:-1])}"
        )
    if bias is not None and not same_shape(bias.shape, weight.shape[:1]):
        raise SpecError(f"bias has shape {tuple(bias.shape)}; it needs ({weight.shape[0]},)")
    check_devices({"weight": weight, "target": target, "bias": bias}, x.device, "x")
