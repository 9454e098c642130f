"""What autograd records for a product, or for two in a row. Equal calls share one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.frontend.call import Call, check_call
from qgemm.frontend.sizes import known_shape
from qgemm.frontend.spec import Spec
from qgemm.planner.plan import Plan
from qgemm.runtime.dispatch import MALFORMED, check, fingerprint
from qgemm.runtime.modes import is_traced
from qgemm.torch.autograd.adapted_product import DOWN, AdaptedProduct
from qgemm.torch.autograd.operand_gradients import Matmul
from qgemm.torch.autograd.saved_product import SavedProduct
from qgemm.torch.autograd.sliced_product import find_slices, saved_product
from qgemm.values import BoundedCache

Key = tuple[int, str]  # a product's position, and a tensor's name in it
POSITIONS = "routing.positions"

_plans: BoundedCache[tuple[Any, Any]] = BoundedCache()


class BackwardPlan(NamedTuple):
    products: tuple[SavedProduct, ...]
    inputs: tuple[Key, ...]
    plan: Plan | None = None
    rebuilds: bool = False  # whether the second product's `a` is made again instead of saved
    combines: bool = False  # whether the second product's rows are summed back to tokens

    @staticmethod
    def of(product: SavedProduct, plan: Plan | None = None) -> "BackwardPlan":
        return BackwardPlan((product,), tuple((0, name) for name in product.names), plan)


def requiring_gradients(arguments: Mapping[str, Any]) -> list[str]:
    return [name for name, x in arguments.items() if isinstance(x, Tensor) and x.requires_grad]


def _remembered(
    products: Sequence[tuple[Spec, Mapping[str, Any]]], key: list[Any], make: Callable[[], Any]
) -> Any:
    """Checking a call and deriving its gradient cost the host far more than its launch."""
    if any(is_traced(tensors.values()) for _, tensors in products):
        return make()
    try:
        for spec, tensors in products:
            fingerprint(spec, tensors.items(), key).append(id(spec))
        found = _plans.get(tuple(key))
    except MALFORMED:
        return make()
    return (found or _plans.keep(tuple(key), (make(), [spec for spec, _ in products])))[0]


def product_backward_plan(
    spec: Spec, tensors: Mapping[str, Any], plan: Plan | None, matmul: Matmul, fp8: bool
) -> BackwardPlan:
    def make() -> BackwardPlan:
        call = check(spec, tensors, plan)
        # A plan is made for one program, which therefore cannot gain an output.
        saved = saved_product(call, requiring_gradients(tensors), matmul, fp8=fp8, extends=not plan)
        return BackwardPlan.of(saved, plan)

    return _remembered([(spec, tensors)], [id(plan), fp8], make)


def adapted_backward_plan(
    spec: Spec, tensors: dict[str, Any], matmul: Matmul, fp8: bool
) -> BackwardPlan | None:
    """For tensors with `DOWN` in place of a2. None where a's gradient is not one plain product."""

    def make() -> BackwardPlan | None:
        given = dict(tensors)
        a, down = given["a"], given.pop(DOWN)
        call = check_call(spec, given | {"a2": a.new_empty((*a.shape[:-1], down.shape[-1]))})
        if find_slices(call) or not known_shape(call.shapes.batch, a.shape[:-2]):
            return None
        product = AdaptedProduct(call, requiring_gradients(tensors), down, matmul, fp8)
        return None if product.quantized_wanted else BackwardPlan.of(product)

    return _remembered([(spec, tensors)], [DOWN, fp8], make)


def chain_backward_plan(
    first: Spec,
    early: dict[str, Any],
    second: Spec,
    late: dict[str, Any],
    routed: bool,
    matmul: Matmul,
    fp8: bool,
) -> BackwardPlan | None:
    """None where no kernel of the second product can take the first's backward epilogue."""
    device = early["a"].device.type if isinstance(early.get("a"), Tensor) else "meta"
    cast = device != "meta" and torch.is_autocast_enabled(device)

    def make() -> BackwardPlan | None:
        if first.symmetric or second.a_scale:  # the gradient is mirrored, or scaled, in between
            return None
        call = check_call(first, early)
        hidden = call.results[-1]
        if not call.program.outputs[-1].is_matrix or not hidden.dtype.is_floating_point:
            return None
        if cast and hidden.dtype != early["a"].dtype:
            return None
        following = check_call(second, late | {"a": hidden.allocate(call.device)})
        if not known_shape(following.shapes.batch, call.shapes.batch):
            return None
        if find_slices(following):  # fused, its gradient would be held whole
            return None
        down = SavedProduct(following, ["a", *requiring_gradients(late)], matmul, fp8=fp8)
        if down.decoded:  # its input's gradient takes more than one product
            return None
        rebuilds = "b" in down.wanted and not down.repeats_product
        up = SavedProduct(
            call, requiring_gradients(early), matmul, fp8=fp8, feeds=True, rebuilds=rebuilds
        )
        up.quantize_fed(call, stored=down.repeats_product)
        inputs = [(0, name) for name in (*up.names, *[POSITIONS] * routed)]
        inputs += [(1, name) for name in down.names if name != "a"]
        combines = routed and _returns_accumulator(following)
        return BackwardPlan((up, down), tuple(inputs), None, rebuilds, combines)

    return _remembered([(first, early), (second, late)], [routed, fp8, cast], make)


def _returns_accumulator(call: Call) -> bool:
    (output, *others), dtype = call.program.outputs, call.arguments["a"].dtype
    plain = output.node == 0 and output.is_matrix and call.results[0].dtype == dtype
    return plain and not (others or call.second)
