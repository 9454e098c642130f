"""A top-k routing, and the checks and the references of `route` and `combine`."""

from typing import NamedTuple

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.call import check_devices
from qgemm.frontend.formats import dtypes
from qgemm.frontend.sizes import at_least, holds, same_shape
from qgemm.values import python_number


class Routing(NamedTuple):
    """Choices sorted by expert, and within an expert by token. All are int32."""

    cu_seqlens: Tensor  # (experts + 1): where each expert's rows start
    a_index: Tensor  # (tokens * top_k): each row's token, or -1 past the last expert's rows
    positions: Tensor  # (tokens, top_k): each choice's row, or -1 if it named no expert
    order: Tensor  # (tokens * top_k): each row's choice, so weights.flatten()[order] is per row


Routing.__module__ = "qgemm.routing"  # the name that pickles use


def check_route(expert_ids: Tensor, experts: int) -> int:
    """The number of experts, as Python's own integer."""
    _require("expert_ids", expert_ids, dtypes.INDICES, "(tokens, top_k)")
    experts = experts if type(experts) is int else python_number(experts)
    if type(experts) is not int or not 0 < experts < 2**31 - 1:
        raise SpecError(f"experts is {experts!r}; it needs a positive integer")
    if not holds(expert_ids.numel() < 2**31):
        raise SpecError(f"expert_ids has {expert_ids.numel()} choices; it needs under 2**31")
    return experts


def route_in_torch(expert_ids: Tensor, experts: int) -> Routing:
    # Launching each operation takes longer than running it, so there are as few as possible.
    device, key_type = expert_ids.device, torch.int16 if experts < 2**15 - 1 else torch.int32
    ids = expert_ids.clamp(-1, experts).remainder_(experts + 1)  # a dropped id becomes `experts`
    keys, order = ids.to(key_type).flatten().sort(stable=True)  # fewer bits sort faster
    every_expert = torch.arange(experts + 1, dtype=key_type, device=device)
    cu_seqlens = torch.searchsorted(keys, every_expert, out_int32=True)
    dropped = keys.eq(experts)
    rows = torch.arange(keys.shape[0], dtype=torch.int32, device=device).masked_fill_(dropped, -1)
    positions = torch.empty_like(rows).scatter_(0, order, rows)
    order = order.int()
    a_index = order.floor_divide(at_least(expert_ids.shape[1], 1)).masked_fill_(dropped, -1)
    return Routing(cu_seqlens, a_index, positions.view(expert_ids.shape), order)


def check_combine(y: Tensor, routing: Routing, weights: Tensor | None) -> None:
    positions = require_routing(routing).positions
    _require("y", y, dtypes.FLOATS, "(tokens * top_k, width)")
    _require("routing.positions", positions, dtypes.INDICES, "(tokens, top_k)")
    if not holds(y.shape[0] == positions.numel()):
        raise SpecError(f"y has shape {tuple(y.shape)}; it needs {positions.numel()} rows")
    if weights is not None:
        _require("weights", weights, dtypes.FLOATS, "(tokens, top_k)")
        if not same_shape(weights.shape, positions.shape):
            raise SpecError(
                f"weights has shape {tuple(weights.shape)}; it needs {tuple(positions.shape)}"
            )
    check_devices({"positions": positions, "weights": weights}, y.device, "y")


def require_routing(routing: object) -> Routing:
    if not isinstance(routing, Routing):
        raise SpecError(f"routing is a {type(routing).__name__}; it needs to come from qgemm.route")
    return routing


def _require(name: str, tensor: object, allowed: tuple[str, ...], shape: str) -> None:
    if not isinstance(tensor, Tensor):
        raise SpecError(f"{name} is a {type(tensor).__name__}; it needs to be a tensor")
    if tensor.dim() != 2:
        raise SpecError(f"{name} has shape {tuple(tensor.shape)}; it needs {shape}")
    if dtypes.name_of(tensor.dtype) not in allowed:
        raise SpecError(f"{name} has dtype {tensor.dtype}; it needs one of {', '.join(allowed)}")


def combine_in_torch(y: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    dtype = torch.promote_types(y.dtype, torch.float32)
    total = y.new_zeros((len(positions), y.shape[1]), dtype=dtype)
    if len(y) == 0:
        return total.to(y.dtype)
    for choice, rows in enumerate(positions.long().unbind(1)):
        routed = ((rows >= 0) & (rows < len(y)))[:, None]
        term = torch.where(routed, y[rows.clamp(0, len(y) - 1)].to(dtype), 0)
        if weights is not None:
            term = term * torch.where(routed, weights[:, choice, None].to(dtype), 0)
        total = total + term
    return total.to(y.dtype)
