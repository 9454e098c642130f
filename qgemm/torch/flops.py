"""Tells torch's FLOP counter, and so `torch.compile`'s partitioner, what the operators cost."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from qgemm.frontend.call import check_call
from qgemm.torch import logprobs, loss  # noqa: F401  (they define their operators)
from qgemm.torch.operators import decode

_OPERATORS = torch.ops.qgemm


@register_flop_formula([_OPERATORS.matmul, _OPERATORS.matmul_into], get_raw=True)
def _of_product(spec: str, names: str, tensors: list[Tensor], out: Any = (), **_: Any) -> int:
    """From the shapes alone, so rows that no group owns count too."""
    product, arguments, _plan = decode(spec, names, tensors)
    call = check_call(product, arguments | {"out": tuple(out) or None})
    m, n, k, batch, _groups = call.shapes
    matrices, rank = math.prod(batch), arguments["a2"].shape[-1] if call.second else 0
    depth = k if product.varlen == "k" else matrices * k  # a ragged K is that of all groups
    return 2 * m * n * (depth + matrices * rank)


def _of_head(x: Tensor, weight: Tensor, needs: list[bool]) -> int:
    """The logits, and a product for each of the two gradients that is needed."""
    return 2 * x.shape[0] * weight.numel() * (1 + needs[0] + needs[1])


@register_flop_formula(_OPERATORS.cross_entropy_gradients, get_raw=True)
def _of_loss(x: Tensor, weight: Tensor, *others: Any, **_: Any) -> int:
    _bias, _target, _share, needs, *_objective = others
    return _of_head(x, weight, needs)


@register_flop_formula(_OPERATORS.logprob_gradients, get_raw=True)
def _of_logprobs(x: Tensor, weight: Tensor, *others: Any, **_: Any) -> int:
    _bias, _per_token, needs, *_options = others
    return _of_head(x, weight, needs)
