"""`route` under tracers, and its operator."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qgemm.compat import in_functorch
from qgemm.frontend.routing import Routing, check_route, route_in_torch
from qgemm.runtime.modes import is_traced
from qgemm.runtime.routing import empty_routing, launch_route


def route_choices(expert_ids: Tensor, experts: int) -> Routing:
    """`qgemm.route`, wherever it is called."""
    experts = check_route(expert_ids, experts)
    if not is_dynamo_compiling():
        if in_functorch([expert_ids]):
            return route_in_torch(expert_ids, experts)
        if not is_traced([expert_ids]):
            return launch_route(expert_ids, experts)[0]
    return Routing(*route_operator(expert_ids, experts))


@torch.library.custom_op("qgemm::route", mutates_args=())
def route_operator(expert_ids: Tensor, experts: int) -> list[Tensor]:
    return list(launch_route(expert_ids, experts)[0])


@route_operator.register_fake
def _routing(expert_ids: Tensor, experts: int) -> list[Tensor]:
    return list(empty_routing(expert_ids, experts))
