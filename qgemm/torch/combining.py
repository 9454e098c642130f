"""`combine` under autograd and tracers, and its operator."""

import torch
from torch import Tensor

from qgemm.frontend.routing import combine_in_torch
from qgemm.runtime.combine import launch_combine
from qgemm.runtime.modes import is_traced, is_transformed


def sum_rows(y: Tensor, positions: Tensor, weights: Tensor | None = None) -> Tensor:
    """`combine`, on checked tensors."""
    floats = [y] if weights is None else [y, weights]
    if not torch.compiler.is_dynamo_compiling():
        if is_transformed(floats):
            return combine_in_torch(y, positions, weights)
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in floats)
        if not (tracked or is_traced((*floats, positions))):
            return launch_combine(y, positions, weights)
    return combine_operator(y, positions, weights)


@torch.library.custom_op("qgemm::combine", mutates_args=())
def combine_operator(y: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    return launch_combine(y, positions, weights)


@combine_operator.register_fake
def _tokens(y: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    return y.new_empty((positions.shape[0], y.shape[1]))
