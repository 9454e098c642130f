"""A language model's loss from its hidden states, which never holds all of the logits.

Computing the logits again in the backward pass would cost a fourth product. So where the loss is
one number, the forward pass finds the gradients too, a chunk of tokens at a time, and the backward
pass only scales them. The idea is Liger Kernel's. Gradients stay in fp32 until then.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from qgemm import epilogues
from qgemm.errors import SpecError
from qgemm.frontend.spec import Spec
from qgemm.runtime.ahead import backward_pass, compile_ahead
from qgemm.runtime.modes import is_traced
from qgemm.runtime.rehearsal import stand_in
from qgemm.torch.heads import (
    as_operator,
    check_head,
    check_number,
    check_softcap,
    poison,
    refuse_second_derivative,
)
from qgemm.torch.loss_logits import LOSS_TERMS, Objective
from qgemm.torch.loss_sweep import allocate, rehearse_sweep, sweep
from qgemm.torch.products import autocast, product
from qgemm.torch.scaling import scale_rows
from qgemm.torch.siblings import register_head

_REDUCTIONS = ("mean", "sum", "none")
_LOSS = Spec(epilogue=epilogues.cross_entropy)
_sweep = as_operator("cross_entropy_gradients", sweep, allocate)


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
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype

        def rehearse_backward() -> None:
            losses, *gradients = allocate(x, weight, bias, target, stand_in(share), needs)
            with backward_pass():
                _scaled(ctx, gradients, losses.new_empty(()))

        if not is_traced((x, weight)):  # first, so that they compile beside the sweep's kernels
            compile_ahead((_scaled, weight.shape, x.dtype, *needs), x, rehearse_backward)
        losses, *gradients = _sweep(x, weight, bias, target, share, needs, *objective)
        ctx.save_for_backward(*gradients)
        return torch.where(share == 0, 0, losses * share).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        refuse_second_derivative("linear_cross_entropy")
        return *_scaled(ctx, ctx.saved_tensors, gradient), None, None, None


def _scaled(ctx: Any, gradients: Iterable[Tensor], factor: Tensor) -> list[Tensor | None]:
    return [
        scale_rows(torch.atleast_2d(x), factor, dtype).view_as(x) if need else None
        for x, dtype, need in zip(gradients, ctx.dtypes, ctx.needs_input_grad, strict=False)
    ]


def _rehearse_usual_head(x: Tensor, classes: int) -> None:
    """Both passes of `_WeightedLoss`, with no bias and no option."""
    if x.dtype == torch.float16:
        return
    target, share = (x.new_empty(len(x), dtype=dtype) for dtype in (torch.int64, torch.float32))
    given, needs = (x, x.new_empty(classes, x.shape[1]), None, target, share), [True, True, False]
    _, *gradients, _ = allocate(*given, needs)
    rehearse_sweep(Objective(), needs, *given, *gradients)
    for gradient in gradients:
        scale_rows(gradient, share.new_empty(()), x.dtype)


register_head(_rehearse_usual_head)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor, objective: Any
    ) -> Any:
        ctx.save_for_backward(x, weight, bias, target)
        ctx.objective = objective
        tensors = {"a": x, "b": weight.mT, "bias": bias, "target": target}
        if objective.softcap or objective.label_smoothing:
            terms = product(LOSS_TERMS, tensors | objective.term_arguments)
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
    objective = Objective(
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
