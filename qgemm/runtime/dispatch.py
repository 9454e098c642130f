"""Sends a call to the reference or to a kernel, and remembers the launches it has prepared."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from qgemm.compat import any_autocast, dispatch_modes, in_functorch, may_have_tangents
from qgemm.environment import checks_indices
from qgemm.errors import PlanError, SpecError
from qgemm.frontend.call import INDEX_KEYS, Call, check_call
from qgemm.frontend.constants import constant_key
from qgemm.frontend.index_checks import check_index_values
from qgemm.frontend.memory import MAX_OFFSET, lacks_address, needs_materializing, on_plain_memory
from qgemm.frontend.spec import Spec, variant
from qgemm.frontend.storage import STRICTEST_ALIGNMENT
from qgemm.frontend.vectors import has_vectors, through_matrices
from qgemm.planner.plan import Plan
from qgemm.reference import run_reference
from qgemm.runtime.launch import Launch, Shortcut
from qgemm.runtime.planning import check_plan_serves, prepare_launch

_MAX_LAUNCHES = 32_768
# What a bad call raises on its way to the checks, which then name the cause.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RuntimeError)
_SEQUENCES = (tuple, list)  # `tuple | list` would be built at every call
_PLAIN = (Tensor, torch.nn.Parameter)


class _Prepared(NamedTuple):
    launch: Launch
    has_indices: bool
    held: tuple[Spec, Plan | None]  # so that their ids are not reused


_launches: dict[tuple[Any, ...], _Prepared] = {}
_shortcuts: dict[tuple[Any, ...], tuple[Shortcut, _Prepared]] = {}


def forget_launches() -> None:
    _launches.clear()
    _shortcuts.clear()


def fingerprint(spec: Spec, items: Iterable[tuple[Any, Any]], key: list[Any]) -> list[Any]:
    """Adds all that checking and planning depend on. Calls with equal keys share a launch."""
    for name, value in items:
        if isinstance(value, Tensor):
            address = value.data_ptr()
            key += (
                name,
                value.shape,
                value.stride(),
                value.dtype,
                value.get_device(),
                address % STRICTEST_ALIGNMENT,
                value.is_neg() or (address < MAX_OFFSET and lacks_address(value)),
                value.requires_grad,
            )
        elif name == "out" and isinstance(value, _SEQUENCES):
            fingerprint(spec, enumerate(value), key).append(len(value))
        elif name == "expected_rows" or name in spec.epilogue.constexprs:
            key += (name, constant_key(name, value))
        else:
            key += (name, type(value), name in spec.epilogue.gates and value == 0)
    for name, value in spec.epilogue.changing_defaults:
        key.append(constant_key(name, value))
    return key


def run(spec: Spec, tensors: Mapping[str, Any], plan: Plan | None) -> Any:
    """A call as the user means it. One that torch has no part in goes straight to its launch."""
    if is_dynamo_compiling() or involves_torch(tensors):
        from qgemm.torch.products import product

        return product(spec, tensors, plan)
    return execute(spec, tensors, plan)


def involves_torch(tensors: Mapping[Any, Any]) -> bool:
    """Autograd, autocast, a tracer or a tensor subclass. Every plain call pays for this."""
    if any_autocast() or dispatch_modes() or may_have_tangents():
        return True
    try:
        for value in tensors.values():
            if type(value) in _PLAIN:
                if value.requires_grad and torch.is_grad_enabled():
                    return True
            elif isinstance(value, Tensor) or (
                isinstance(value, _SEQUENCES) and involves_torch(dict(enumerate(value)))
            ):
                return True
    except MALFORMED:
        pass
    return False


def is_traced(values: Iterable[Any]) -> bool:
    """Whether a launch on these must be an operator, for a mode or a tensor subclass to see."""
    subclassed = any(isinstance(value, Tensor) and type(value) not in _PLAIN for value in values)
    return subclassed or dispatch_modes() > 0


def is_transformed(values: Iterable[Any]) -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, which only torch's own
    operations follow. It raises for CUDA tensors, whose tangents a kernel would drop."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not in_functorch(tensors) and not (
        may_have_tangents() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    ):
        return False
    if any(tensor.is_cuda for tensor in tensors):
        raise SpecError(
            "qgemm's kernels have no forward-mode gradient and no torch.func transform; use "
            "backward(), torch.autograd.grad or qgemm.reference"
        )
    return True


def execute(spec: Spec, tensors: Mapping[str, Any], plan: Plan | None) -> Any:
    """Tries a shortcut, then a launch with the same fingerprint, and only then checks and plans."""
    try:
        outline = (id(spec), id(plan), tensors["a"].shape, tensors["b"].shape, *tensors)
        shortcut, found = _shortcuts.get(outline) or (None, None)
    except MALFORMED:
        outline, shortcut, found = (), None, None
    if shortcut and found and not (found.has_indices and checks_indices()):
        result = shortcut(tensors)
        if result is not None:
            return result

    try:
        key = tuple(fingerprint(spec, tensors.items(), [id(spec), id(plan)]))
        found = _launches.get(key)
    except MALFORMED:
        key, found = (), None
    if found and not (found.has_indices and checks_indices()):
        return found.launch(tensors)

    if has_vectors(spec, tensors):
        return through_matrices(partial(execute, spec, plan=plan), spec, tensors)
    call = check(spec, tensors, plan)
    on_host = call.device.type in ("cpu", "meta")
    if not on_host and needs_materializing(tensors):  # so no launch is kept for such tensors
        unstated = variant(spec, a_layout=None, b_layout=None)  # a copy has strides of its own
        return on_plain_memory(partial(execute, unstated, plan=plan), tensors)
    _check_indices(call)
    if on_host:
        if plan:
            check_plan_serves(plan, call)
        return run_reference(call)
    if found is None:
        has_indices = any(name in call.arguments for name in INDEX_KEYS)
        found = _Prepared(prepare_launch(call, plan), has_indices, (spec, plan))
        if len(_launches) >= _MAX_LAUNCHES:
            forget_launches()
        if key:
            _launches[key] = found
        if not spec.epilogue.changing_defaults and (shortcut := found.launch.shortcut(tensors)):
            _shortcuts[outline] = shortcut, found
    return found.launch(tensors)


def check(spec: Spec, tensors: Mapping[str, Any], plan: Plan | None) -> Call:
    if not isinstance(plan, Plan | None):
        raise PlanError(f"plan is a {type(plan).__name__}; it needs to come from qgemm.plan")
    return check_call(spec, tensors, frozenset(plan.problem.desc.program.arguments if plan else ()))


def _check_indices(call: Call) -> None:
    if checks_indices() and call.device.type != "meta":
        capturing = call.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if not capturing:  # reading the device would end the capture
            check_index_values(call)
