"""The reductions of the epilogue IR. The backends' `epilogue/reducers.py` has their device code."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import qgemm.language as ql
from qgemm.frontend.ir.value import Value


class Reduction(NamedTuple):
    meaning: Callable[[torch.Tensor, int], torch.Tensor]  # along an axis that is not empty
    identity: float  # the result of reducing nothing
    state: tuple[float, ...]  # the partial result of nothing: a 32-bit float or integer for each
    cycles: int  # issue slots per warp, for each element
    # An element's gradient, from the result's, the element, and what `backward_reads` names.
    gradient: Callable[..., Value]
    backward_reads: str | None = None  # the result's "value", or which elements were "chosen"
    adds_across_ranks: bool = False  # whether the result is the sum of its shards' results


REDUCTIONS = {
    "sum": Reduction(torch.sum, 0.0, (0.0,), 3, lambda g, x: g, adds_across_ranks=True),
    "max": Reduction(
        torch.amax, -math.inf, (-math.inf,), 4, lambda g, x, top: ql.where(top, g, 0.0), "chosen"
    ),
    "logsumexp": Reduction(
        torch.logsumexp, -math.inf, (-math.inf,), 12, lambda g, x, y: g * ql.exp(x - y), "value"
    ),
}


def backward_reads(reduction: str | None) -> str | None:
    return REDUCTIONS[reduction].backward_reads if reduction else None
