"""A language model's loss from its hidden states, which never holds all of the logits.

Computing the logits again in the backward pass would cost a fourth product. So where the loss is
one number, the forward pass finds the gradients too, a chunk of tokens at a time, and the backward
pass only scales them. The idea is Liger Kernel's.
"""

import math
from typing import Any

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm import epilogues
from qgemm.api import matmul
from qgemm.errors import SpecError
from qgemm.frontend import dtypes
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.shapes import Shapes
from qgemm.frontend.spec import Spec
from qgemm.frontend.storage import ALIGNMENT
from qgemm.torch.products import autocast
from qgemm.torch.step import empty_product
from qgemm.values import ceil_div, round_up

_LEAST_CHUNK = 1024  # tokens; fewer would leave the products bound by the weight's bytes
_MOST_CHUNKS = 16  # each rounds the weight's gradient once more
_REDUCTIONS = ("mean", "sum", "none")


@epilogue
def _logits(acc: ql.Value, target: ql.PerRow, bias: ql.PerColumn | None = None) -> Any:
    return epilogues.linear(acc, bias=bias), *epilogues.cross_entropy(acc, target, bias)


@epilogue
def _logit_gradient(
    acc: ql.Value,
    logits: ql.Tile,
    logsumexp: ql.PerRow,
    target: ql.PerRow,
    target_logit: ql.PerRow,
    share: ql.PerRow,
) -> ql.Value:
    # The target's term cancels as the model grows sure, so it takes the unrounded logit.
    at_target = ql.exp(target_logit - logsumexp) - 1.0
    return share * ql.where(ql.column_index() == target, at_target, ql.exp(logits - logsumexp))


_LOSS, _LOGITS, _PLAIN = Spec(epilogue=epilogues.cross_entropy), Spec(epilogue=_logits), Spec()


def _allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, share: Tensor, needs: list[bool]
) -> list[Tensor]:
    """Each token's loss, then the gradients of x, the weight and the bias, or empty tensors."""
    shapes = (x.shape, weight.shape, weight.shape[:1])
    d_x, d_weight, d_bias = (
        shape if need else (0,) for shape, need in zip(shapes, needs, strict=True)
    )
    return [
        share.new_empty(share.shape),
        x.new_empty(d_x),
        x.new_empty(d_weight),
        share.new_zeros(d_bias),
    ]


def sweep(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, share: Tensor, needs: list[bool]
) -> list[Tensor]:
    """`share` is the gradient of each token's loss."""
    losses, d_x, d_weight, d_bias = _allocate(x, weight, bias, target, share, needs)
    (tokens, width), classes = x.shape, len(weight)
    if tokens == 0:
        return [losses, d_x, d_weight.zero_(), d_bias]
    # A chunk's logits take about the memory of the weight.
    chunks = min(ceil_div(tokens, max(width, _LEAST_CHUNK)), _MOST_CHUNKS)
    size = min(round_up(ceil_div(tokens, chunks), 128), tokens)
    buffer = x.new_empty((size, round_up(classes, ALIGNMENT)))[:, :classes]
    for start in range(0, tokens, size):
        rows = slice(start, start + size)
        logits, chunk = buffer[: tokens - start], {"target": target[rows]}
        _, logsumexp, target_logit = matmul(
            _LOGITS, chunk, a=x[rows], b=weight.mT, bias=bias, out=(logits, None, None)
        )
        torch.sub(logsumexp, target_logit, out=losses[rows])
        chunk |= {"logsumexp": logsumexp, "target_logit": target_logit, "share": share[rows]}
        spec, empty = empty_product(
            _logit_gradient, None, Shapes(len(logits), classes, 0, (), ()), x
        )
        d_logits = matmul(spec, empty | chunk, logits=logits, out=logits)
        if needs[0]:
            matmul(_PLAIN, a=d_logits, b=weight, out=d_x[rows])
        if needs[1]:
            matmul(_PLAIN, a=d_logits.mT, b=x[rows], c=d_weight if start else None, out=d_weight)
        if needs[2]:
            d_bias += d_logits.sum(0, dtype=d_bias.dtype)
    return [losses, d_x, d_weight, d_bias]


_sweep_operator = torch.library.custom_op("qgemm::cross_entropy_gradients", sweep, mutates_args=())
_sweep_operator.register_fake(_allocate)


def _losses(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
    logsumexp, target_logit = matmul(_LOSS, a=x, b=weight.mT, bias=bias, target=target)
    return logsumexp - target_logit


class _WeighedLoss(torch.autograd.Function):
    """The sum of `share` times each token's loss."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor, share: Tensor
    ) -> Any:
        needs = list(ctx.needs_input_grad[:3])
        losses, *gradients = _sweep_operator(x, weight, bias, target, share, needs)
        ctx.save_for_backward(*gradients)
        return torch.where(share == 0, 0, losses * share).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        _refuse_second_derivative()
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return *(saved * gradient if need else None for saved, need in pairs), None, None


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor) -> Any:
        ctx.save_for_backward(x, weight, bias, target)
        return _losses(x, weight, bias, target)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        _refuse_second_derivative()
        needs = list(ctx.needs_input_grad[:3])
        _, *gradients = _sweep_operator(*ctx.saved_tensors, gradient.contiguous(), needs)
        return *(
            found if need else None for found, need in zip(gradients, needs, strict=True)
        ), None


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

    A target that is neither a class nor `ignore_index` makes its loss NaN.
    """
    if torch.compiler.is_dynamo_compiling():
        from qgemm.torch.compiling import loss_in_graph

        return loss_in_graph(x, weight, target, bias, ignore_index, reduction)
    x, weight = autocast(x), autocast(weight)
    _check(x, weight, target, bias, reduction)
    shape = target.shape
    x = x.reshape(math.prod(target.shape), x.shape[-1])
    target = target.flatten()
    counted = target != ignore_index
    exact = torch.promote_types(x.dtype, torch.float32)
    wrong = counted & ((target < 0) | (target >= weight.shape[0]))
    poison = torch.where(wrong, math.nan, 0.0).to(exact)
    share = counted.to(exact) / (counted.sum().clamp(min=1) if reduction == "mean" else 1)

    tracked = torch.is_grad_enabled() and any(
        t.requires_grad for t in (x, weight, bias) if t is not None
    )
    # In fp16 the gradients would underflow before a loss scale could reach them.
    if tracked and reduction != "none" and x.dtype != torch.float16:
        loss = _WeighedLoss.apply(x, weight, bias, target, share) + poison.sum()
    else:
        losses = torch.where(counted, _TokenLosses.apply(x, weight, bias, target), 0) + poison
        if reduction == "none":
            return losses.reshape(shape)
        loss = (losses * share).sum()
    return loss + torch.where(counted.any(), 0, math.nan) if reduction == "mean" else loss


def _check(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, reduction: str) -> None:
    if reduction not in _REDUCTIONS:
        raise SpecError(f"reduction is {reduction!r}; it needs to be one of {_REDUCTIONS}")
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or x.dtype != weight.dtype:
        raise SpecError(
            f"x is {x.dtype} {tuple(x.shape)} and weight is {weight.dtype} {tuple(weight.shape)}; "
            "they need one dtype, and shapes (..., width) and (classes, width)"
        )
    if target.shape != x.shape[:-1] or dtypes.name_of(target.dtype) not in dtypes.INDICES:
        raise SpecError(
            f"target is {target.dtype} {tuple(target.shape)}; it needs int32 or int64, and shape "
            f"{tuple(x.shape[:-1])}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise SpecError(f"bias has shape {tuple(bias.shape)}; it needs ({weight.shape[0]},)")
    for name, tensor in {"weight": weight, "target": target, "bias": bias}.items():
        if tensor is not None and tensor.device != x.device:
            raise SpecError(f"{name} is on {tensor.device}; it needs to be on {x.device}, with x")
