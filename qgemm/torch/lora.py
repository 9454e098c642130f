"""A product with a low-rank adapter, which is fused in both passes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qgemm.errors import SpecError
from qgemm.frontend.packed.product import permutes_a
from qgemm.frontend.sizes import same_shape
from qgemm.frontend.spec import Spec
from qgemm.runtime.modes import is_transformed
from qgemm.torch.autograd.adapted_product import DOWN
from qgemm.torch.autograd.backward_plan import adapted_backward_plan
from qgemm.torch.autograd.function import record
from qgemm.torch.autograd.operand_gradients import cast
from qgemm.torch.products import autocast, product, tracked_names, with_autocast, with_plain_b
from qgemm.torch.sharding import is_sharded

_PLAIN = Spec()


def lora(
    spec: Spec,
    tensors: Mapping[str, Any],
    down: Tensor,
    up: Tensor,
    scale: float = 1.0,
    *,
    fp8: bool = False,
) -> Any:
    """`matmul`, whose accumulator is `a @ b + scale * a @ down.mT @ up.mT`.

    `down` is (r, k) and `up` (n, r), as PEFT keeps them. They are cast to a's dtype.
    """
    a = tensors.get("a") if isinstance(tensors, Mapping) else None
    if not (isinstance(spec, Spec) and isinstance(a, Tensor) and a.dim()):
        raise SpecError("lora needs a qgemm.Spec, and a dict of tensors with a and b")
    _check(spec, tensors, down, up)
    dtype = autocast(a).dtype
    down = cast(down if scale == 1 else down * scale, dtype)
    return _adapted(spec, {**tensors, DOWN: down.mT, "b2": cast(up, dtype).mT}, fp8=fp8)


def _check(spec: Spec, tensors: Mapping[str, Any], down: Any, up: Any) -> None:
    a = tensors["a"]
    obstacles = {
        "varlen": spec.varlen,
        "gather=True": spec.gather,
        "a_prologue": spec.a_prologue,
        "a quantised a": spec.a_scale or a.itemsize == 1,
        "a2 or b2": tensors.get("a2") is not None or tensors.get("b2") is not None,
    }
    for text, present in obstacles.items():
        if present:
            raise SpecError(f"lora cannot be combined with {text}; call matmul with a2 and b2")
    for name, x in (("down", down), ("up", up)):
        if not (isinstance(x, Tensor) and x.dim() == 2 and x.is_floating_point()):
            raise SpecError(f"{name} needs to be a floating-point tensor of two dimensions")
    if not same_shape(down.shape, (up.shape[1], a.shape[-1])):
        raise SpecError(
            f"down has shape {tuple(down.shape)}; it needs up's rank and a's K, "
            f"{(up.shape[1], a.shape[-1])}"
        )


def _adapted(spec: Spec, tensors: Mapping[str, Any], plan: None = None, fp8: bool = False) -> Any:
    """`product`, with `DOWN` in place of a2."""
    if is_dynamo_compiling():
        from qgemm.torch.compiling import product_in_graph

        return product_in_graph(_adapted, spec, tensors, plan, fp8)
    a, given = tensors["a"], dict(tensors)
    down = given.pop(DOWN)
    apart = is_sharded(tensors) or is_transformed(tensors.values()) or permutes_a(tensors)
    if "a" in tracked_names(tensors) and a.dim() > 1 and not apart and given.get("out") is None:
        plain, operands = with_autocast(*with_plain_b(spec, given, fp8))
        operands[DOWN] = down
        if bwd := adapted_backward_plan(plain, operands, product, fp8):
            outputs = record(bwd, operands)
            return outputs if bwd.products[0].returns_tuple else outputs[0]
    return product(spec, given | {"a2": product(_PLAIN, {"a": a, "b": down})}, fp8=fp8)
