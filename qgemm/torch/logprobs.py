"""Each token's log-probability and entropy from its hidden state, as reinforcement learning needs.

The forward pass only reduces. The backward pass computes the logits again, a range of classes at a
time, so each part of the weight's gradient is written once, and only x's is summed in fp32.
"""

import math
from typing import Any

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm import epilogues
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.ir.reducing import reduce
from qgemm.frontend.ir.reductions import NEGLIGIBLE_LOG
from qgemm.frontend.slicing import slices
from qgemm.frontend.spec import Spec
from qgemm.runtime.ahead import compile_ahead
from qgemm.runtime.rehearsal import stand_ins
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


@epilogue
def _logprobs(
    acc: ql.Value,
    target: ql.PerRow,
    temperature: ql.Scalar,
    bias: ql.PerColumn | None = None,
    softcap: ql.Scalar | None = None,
) -> Any:
    logits = capped_logits(acc, bias, softcap) * (1 / temperature)
    return *epilogues.cross_entropy(logits, target), reduce("entropy", logits, axis=1)


@epilogue
def _logprobs_gradient(
    acc: ql.Value,
    target: ql.PerRow,
    logsumexp: ql.PerRow,
    entropy: ql.PerRow,
    d_logprobs: ql.PerRow,
    d_entropy: ql.PerRow,
    first_class: ql.Scalar,
    temperature: ql.Scalar,
    summed: ql.constexpr,
    bias: ql.PerColumn | None = None,
    softcap: ql.Scalar | None = None,
) -> Any:
    capped, scale = capped_logits(acc, bias, softcap), 1 / temperature
    log_p = capped * scale - logsumexp
    spread = d_logprobs + d_entropy * (ql.maximum(log_p, NEGLIGIBLE_LOG) + entropy)
    at_target = ql.where(ql.column_index() == target - first_class, d_logprobs, 0.0)
    gradient = through_cap((at_target - ql.exp(log_p) * spread) * scale, capped, softcap)
    return (gradient, ql.sum(gradient, axis=0)) if summed else gradient


_FORWARD, _BACKWARD, _PLAIN = Spec(epilogue=_logprobs), Spec(epilogue=_logprobs_gradient), Spec()
_PER_TOKEN = ("target", "logsumexp", "entropy", "d_logprobs", "d_entropy")


def _allocate(
    x: Tensor, weight: Tensor, bias: Any, per_token: list[Tensor], needs: list[bool], *_: Any
) -> list[Tensor]:
    """The gradients of x, the weight and the bias, or empty tensors. Two are still fp32."""
    exact = per_token[-1]
    likes = zip(
        (exact, weight, exact), (x.shape, weight.shape, weight.shape[:1]), needs, strict=True
    )
    return [like.new_empty(shape if need else (0,)) for like, shape, need in likes]


def gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    per_token: list[Tensor],
    needs: list[bool],
    temperature: float,
    softcap: float | None,
) -> list[Tensor]:
    results = _allocate(x, weight, bias, per_token, needs)
    if not (len(x) and len(weight)):
        return [result.zero_() for result in results]
    given: dict[str, Any] = dict(zip(_PER_TOKEN, per_token, strict=True))
    given |= {"temperature": temperature, "softcap": softcap, "summed": needs[2]}
    head: dict[str, Any] = {"x": x, "weight": weight, "bias": bias}
    head |= dict(zip(("d_x", "d_weight", "d_bias"), results, strict=True))
    ranges = slices(len(weight), len(x) * x.itemsize)
    telling = ranges[:2] + ranges[2:][-1:]  # those between are like the second
    compile_ahead(
        (_BACKWARD, weight.shape, x.dtype, bias is None, softcap is None, *needs),
        x,
        lambda: _sweep(telling, needs, stand_ins(given), **stand_ins(head)),
    )
    _sweep(ranges, needs, given, **head)
    return results


def _sweep(
    ranges: list[slice],
    needs: list[bool],
    given: dict[str, Any],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    d_x: Tensor,
    d_weight: Tensor,
    d_bias: Tensor,
) -> None:
    buffer = logits_buffer(x, len(x), ranges[0].stop)
    for classes in ranges:
        d_logits, part = buffer[:, : classes.stop - classes.start], weight[classes]
        own: dict[str, Any] = {"a": x, "b": part.mT}
        own["bias"] = None if bias is None else bias[classes]
        own |= {"first_class": classes.start, "out": (d_logits, None) if needs[2] else d_logits}
        results = product(_BACKWARD, given | own)
        if needs[0]:
            so_far = d_x if classes.start else None
            product(_PLAIN, {"a": d_logits, "b": part, "c": so_far, "out": d_x})
        if needs[1]:
            product(_PLAIN, {"a": d_logits.mT, "b": x, "out": d_weight[classes]})
        if needs[2]:
            d_bias[classes] = results[1]


_gradients = as_operator("logprob_gradients", gradients, _allocate)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor, options: dict[str, Any]
    ) -> Any:
        tensors = {"a": x, "b": weight.mT, "bias": bias, "target": target}
        logsumexp, at_target, entropy = product(_FORWARD, tensors | options)
        ctx.save_for_backward(x, weight, bias, target, logsumexp, entropy)
        ctx.options = options
        return at_target - logsumexp, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> Any:
        refuse_second_derivative("linear_logprobs")
        (x, weight, bias, *saved), needs = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
        per_token = [*saved, d_logprobs.contiguous(), d_entropy.contiguous()]
        found = _gradients(x, weight, bias, per_token, needs, *ctx.options.values())
        return *(d if need else None for d, need in zip(found, needs, strict=True)), None, None


def linear_logprobs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    *,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and each token's entropy, in fp32.

    The logits are `F.linear(x, weight, bias)`, capped to `softcap * tanh(logits / softcap)`, and
    then divided by `temperature`. A target of `ignore_index` has a log-probability of 0. Any other
    that is not a class makes its log-probability and the gradients NaN.
    """
    if torch.compiler.is_dynamo_compiling():
        from qgemm.torch.compiling import call_in_graph

        arguments = x, weight, target, bias, temperature, softcap
        return call_in_graph(linear_logprobs, *arguments, ignore_index=ignore_index)
    x, weight = autocast(x), autocast(weight)
    check_head("linear_logprobs", x, weight, target, bias)
    options = {"temperature": check_number("temperature", temperature, "above 0")}
    options["softcap"] = check_softcap(softcap)
    shape = target.shape
    x, target = x.reshape(math.prod(shape), x.shape[-1]), target.flatten()
    logprobs, entropy = _Logprobs.apply(x, weight, bias, target, options)
    factor = poison(target, weight.shape[0], ignore_index, x)
    logprobs = torch.where(target == ignore_index, 0, logprobs) * factor
    return logprobs.reshape(shape), entropy.reshape(shape)
