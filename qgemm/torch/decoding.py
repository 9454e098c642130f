"""An expert layer for calls in which torch has no part: four launches, and few checks."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qgemm.compat import in_functorch
from qgemm.frontend.formats import dtypes
from qgemm.frontend.packed.weight import PackedWeight
from qgemm.frontend.routing import Routing
from qgemm.frontend.spec import Spec
from qgemm.runtime.ahead import compile_ahead
from qgemm.runtime.modes import involves_torch
from qgemm.runtime.passes import launch_combine
from qgemm.runtime.rehearsal import stand_in, stand_ins
from qgemm.torch.products import product

BY_EXPERT = Spec(varlen="m")
_FLOATS = tuple(map(dtypes.from_name, dtypes.FLOATS))


def is_decoding(x: Tensor, expert_ids: Tensor, weights: Tensor, *parameters: Any) -> bool:
    """False for what needs autograd or a tracer, and for what the slower path's checks refuse."""
    if is_dynamo_compiling():
        return False
    tensors = [x, expert_ids, weights, *[p for p in parameters if p is not None]]
    sound = x.device == expert_ids.device == weights.device and weights.dtype in _FLOATS
    return sound and not (involves_torch(tensors) or in_functorch(tensors))


def launch_experts(
    first: Spec,
    early: dict[str, Any],
    late: dict[str, Any],
    routing: Routing,
    weights: Tensor | None = None,
    fp8: bool = False,
) -> Tensor:
    """What `chain` does with a routing, and then `weights` as `combine` takes them."""
    early = early | {"cu_seqlens": routing.cu_seqlens, "a_index": routing.a_index}

    def rehearse() -> None:
        on_meta = stand_in(routing.positions), stand_in(weights)
        _launch(first, _stand_ins(early), _stand_ins(late), *on_meta, fp8)

    up = early["b"]
    layer = id(first), up.shape, getattr(up, "format", None), early["a"].dtype, fp8
    compile_ahead(layer, routing.positions, rehearse)
    return _launch(first, early, late, routing.positions, weights, fp8)


def _launch(
    first: Spec, early: Any, late: Any, positions: Tensor, weights: Tensor | None, fp8: bool
) -> Tensor:
    late = late | {"a": product(first, early, fp8=fp8), "cu_seqlens": early["cu_seqlens"]}
    return launch_combine(product(BY_EXPERT, late, fp8=fp8), positions, weights)


def _stand_ins(tensors: dict[str, Any]) -> dict[str, Any]:
    b = tensors["b"]
    return stand_ins(tensors) | ({"b": b.to("meta")} if isinstance(b, PackedWeight) else {})
