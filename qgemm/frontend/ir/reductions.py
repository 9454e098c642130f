"""The reductions of the epilogue IR. The backends' `epilogue/reducers.py` has their device code."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm.frontend.ir.value import Value

NO_INDEX = 2**31 - 1  # in a state, so that any element's index is lower
NEGLIGIBLE_LOG = -128.0  # of a probability. In place of -inf, it keeps p * log(p) at zero.
_INT64 = torch.iinfo(torch.int64)
_LEAST_WORDS, _MOST_WORDS = (0, -(2**31)), (-1, 2**31 - 1)  # of an int64: low, then high


class Reduction(NamedTuple):
    meaning: Callable[[Tensor, int], Tensor]  # along an axis that is not empty
    identity: float  # an element that changes no result
    state: tuple[float, ...]  # the partial result of nothing: a 32-bit float or integer for each
    cycles: int  # issue slots per warp, for each element
    # An element's gradient, from the result's, the element, and what `backward_reads` names.
    gradient: Callable[..., Value] | None = None
    backward_reads: str | None = None  # its "value", its "indices", or the elements "chosen"
    adds_across_ranks: bool = False  # whether the result is the sum of its shards' results
    averages: bool = False  # whether the result is then divided by the number of elements
    gives_index: bool = False

    @property
    def of_nothing(self) -> float:
        return math.nan if self.averages else -1 if self.gives_index else self.identity

    def along(self, value: Tensor, axis: int, exists: Tensor | None = None) -> Tensor:
        """The result. `exists` marks the elements to count, which must come before the others."""
        if value.shape[axis] == 0:
            return (value.long() if self.gives_index else value).sum(axis) + self.of_nothing
        if exists is None:
            result = self.meaning(value, axis)
            return result / value.shape[axis] if self.averages else result
        result = self.meaning(torch.where(exists, value, self.identity), axis)
        if self.gives_index:
            return torch.where(exists.any(axis), result, self.of_nothing)
        return result / exists.sum(axis) if self.averages else result


def _passed_on(g: Value, x: Value) -> Value:
    return g


def _to_the_chosen(g: Value, x: Value, chosen: Value) -> Value:
    return ql.where(chosen, g, 0.0)


def _entropy(logits: Tensor, axis: int) -> Tensor:
    log_p = logits.log_softmax(axis)
    return (log_p.exp() * -log_p.clamp(min=NEGLIGIBLE_LOG)).sum(axis)


def _variance_sum(x: Tensor, axis: int) -> Tensor:
    return (x - x.mean(axis, keepdim=True)).square().sum(axis)


def _softmax_total(x: Tensor, axis: int) -> Tensor:
    return (x - x.amax(axis, keepdim=True)).exp().sum(axis)


def top_of(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """By a stable sort, since `torch.topk` breaks ties as it likes."""
    indices = x.detach().argsort(dim=-1, descending=True, stable=True)[..., :k]
    return x.gather(-1, indices), indices


def _position(
    meaning: Callable[[Tensor, int], Tensor], identity: float, *best: float, cycles: int
) -> Reduction:
    """On the device the least element is the largest once reversed, so both start as low."""
    return Reduction(meaning, identity, (*best, NO_INDEX), cycles, gives_index=True)


REDUCTIONS = {
    "sum": Reduction(torch.sum, 0.0, (0.0,), 3, _passed_on, adds_across_ranks=True),
    "mean": Reduction(torch.sum, 0.0, (0.0,), 3, _passed_on, averages=True),
    "max": Reduction(torch.amax, -math.inf, (-math.inf,), 4, _to_the_chosen, "chosen"),
    "min": Reduction(torch.amin, math.inf, (math.inf,), 4, _to_the_chosen, "chosen"),
    "logsumexp": Reduction(
        torch.logsumexp, -math.inf, (-math.inf,), 12, lambda g, x, y: g * ql.exp(x - y), "value"
    ),
    # Of the softmax. Its gradient needs the logsumexp too, so only `linear_logprobs` takes it.
    "entropy": Reduction(_entropy, -math.inf, (-math.inf, 0.0, 0.0), 14),
    "argmax": _position(torch.argmax, -math.inf, -math.inf, cycles=8),
    "argmin": _position(torch.argmin, math.inf, -math.inf, cycles=8),
    # Each tile finds a row's largest element, and leaves its others too. See `top_of`.
    "topk": Reduction(torch.amax, -math.inf, (-math.inf, NO_INDEX), 10, _passed_on, "indices"),
    # Two reductions of a row, one after the other, that `sweeps.py` does at once.
    "variance": Reduction(_variance_sum, math.nan, (0.0, 0.0, -0.0), 8, averages=True),
    "softmax_total": Reduction(_softmax_total, -math.inf, (-math.inf, 0.0), 14),
    # Of integers, which fp32 would round above 2**24.
    "exact_sum": Reduction(torch.sum, 0, (0, 0), 8, adds_across_ranks=True),
    "exact_max": Reduction(torch.amax, _INT64.min, _LEAST_WORDS, 12),
    "exact_min": Reduction(torch.amin, _INT64.max, _MOST_WORDS, 12),
    "exact_argmax": _position(torch.argmax, _INT64.min, *_LEAST_WORDS, cycles=24),
    "exact_argmin": _position(torch.argmin, _INT64.max, *_LEAST_WORDS, cycles=24),
}


def backward_reads(reduction: str | None) -> str | None:
    return REDUCTIONS[reduction].backward_reads if reduction else None
