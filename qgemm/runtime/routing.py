"""Launches the kernel of `route`."""

import torch
from torch import Tensor

from qgemm.compat import is_capturing
from qgemm.frontend.routing import Routing, route_in_torch
from qgemm.runtime.passes import in_memory, run_pass
from qgemm.runtime.rehearsal import takes_kernels

# Each expert's CTA reads every id, at up to 1 ns each. torch's sort takes the GPU 50 us, and
# outside a CUDA graph its 17 operations take the host over twice that.
_MOST_CHOICES_IN_A_GRAPH, _MOST_CHOICES = 48 << 10, 128 << 10
_EXPERTS_IN_A_WAVE = 128


def launch_route(
    expert_ids: Tensor, experts: int, weights: Tensor | None = None
) -> tuple[Routing, Tensor | None]:
    """`route`, on checked tensors. It also puts any `weights` in the order of the rows."""
    choices = expert_ids.numel()
    most = _MOST_CHOICES_IN_A_GRAPH if expert_ids.is_cuda and is_capturing() else _MOST_CHOICES
    suits = 0 < choices * max(experts, _EXPERTS_IN_A_WAVE) <= most * _EXPERTS_IN_A_WAVE
    if not (suits and takes_kernels(expert_ids)):
        routing = route_in_torch(expert_ids, experts)
        return routing, None if weights is None else weights_by_row(weights, routing)
    expert_ids, weights = in_memory(expert_ids=expert_ids, weights=weights)
    routing = empty_routing(expert_ids, experts)
    tensors = {"expert_ids": expert_ids.contiguous(), **routing._asdict()}
    if weights is not None:
        tensors |= {"weights": weights.contiguous(), "by_row": weights.new_empty(choices)}
    run_pass("route", None, tensors)
    return routing, tensors.get("by_row")


def empty_routing(expert_ids: Tensor, experts: int) -> Routing:
    choices = expert_ids.numel()
    shapes = (experts + 1,), (choices,), expert_ids.shape, (choices,)
    return Routing(*[expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes])


def weights_by_row(weights: Tensor, routing: Routing) -> Tensor:
    return weights.flatten().index_select(0, routing.order)
