"""The two ends of a top-k expert layer. Neither waits for the GPU."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qgemm.compat import in_functorch
from qgemm.frontend.routing import Routing, check_combine, check_route
from qgemm.runtime.modes import involves_torch
from qgemm.runtime.passes import launch_combine
from qgemm.runtime.routing import launch_route

__all__ = ["Routing", "combine", "route"]


def route(expert_ids: Tensor, experts: int) -> Routing:
    """Groups (tokens, top_k) choices by expert. An id out of range, such as -1, is dropped."""
    experts = check_route(expert_ids, experts)
    if is_dynamo_compiling() or involves_torch([expert_ids]) or in_functorch([expert_ids]):
        from qgemm.torch.routing import route_choices

        return route_choices(expert_ids, experts)
    return launch_route(expert_ids, experts)[0]


def combine(y: Tensor, routing: Routing, weights: Tensor | None = None) -> Tensor:
    """Sums each token's rows of `y`, times `weights` (tokens, top_k), in fp32 and a fixed order."""
    check_combine(y, routing, weights)
    given = [x for x in (y, routing.positions, weights) if x is not None]
    if is_dynamo_compiling() or involves_torch(given) or in_functorch(given):
        from qgemm.torch.operators import sum_rows

        return sum_rows(y, routing.positions, weights)
    return launch_combine(y, routing.positions, weights)
