"""Launches `combine` on checked tensors."""

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.routing import combine_in_torch
from qgemm.runtime.passes import in_memory, run_pass

MAX_TOP_K = 64


def launch_combine(y: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    y, positions, weights = in_memory(y=y, positions=positions, weights=weights)
    if not y.is_cuda:
        return combine_in_torch(y, positions, weights)
    tokens, top_k = positions.shape
    if top_k > MAX_TOP_K or y.dtype == torch.float64:
        raise SpecError(
            f"y is {y.dtype} with a top_k of {top_k}; the GPU takes at most float32 and {MAX_TOP_K}"
        )
    out = y.new_empty((tokens, y.shape[1]))
    if y.numel() == 0:
        return out.zero_()
    run_pass("combine", top_k, {"y": y, "positions": positions, "weights": weights, "out": out})
    return out
