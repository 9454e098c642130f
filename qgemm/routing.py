"""The two ends of a top-k expert layer. Neither waits for the GPU."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qgemm.compat import in_functorch
from qgemm.frontend.routing import Routing, check_combine, route
from qgemm.runtime.modes import involves_torch
from qgemm.runtime.passes import launch_combine

__all__ = ["Routing", "combine", "route"]


def combine(y: Tensor, routing: Routing, weights: Tensor | None = None) -> Tensor:
    """Sums each token's rows of `y`, times `weights` (tokens, top_k), in fp32 and a fixed order."""
    check_combine(y, routing, weights)
    given = [x for x in (y, routing.positions, weights) if x is not None]
    if is_dynamo_compiling() or involves_torch(given) or in_functorch(given):
        from qgemm.torch.operators import sum_rows

        return sum_rows(y, routing.positions, weights)
    return launch_combine(y, routing.positions, weights)
