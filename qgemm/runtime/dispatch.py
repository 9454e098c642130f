"""Sends a call to the reference or to a kernel, and remembers the launches it has prepared."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.environment import checks_indices
from qgemm.errors import Error, PlanError, SpecError
from qgemm.frontend.call import INDEX_KEYS, Call, check_call
from qgemm.frontend.epilogue import constant_key
from qgemm.frontend.index_checks import check_index_values
from qgemm.frontend.spec import Spec
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.plan import Plan
from qgemm.reference import run_reference
from qgemm.runtime.launch import Launch, Shortcut
from qgemm.runtime.planning import check_plan_serves, prepare_launch

_MAX_LAUNCHES = 32_768
# What a bad call raises on its way to the checks, which then name the cause.
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RuntimeError)


class _Prepared(NamedTuple):
    launch: Callable[[Mapping[str, Any]], Any]
    has_indices: bool
    held: tuple[Spec, Plan | None]  # so that their ids are not reused


_launches: dict[tuple[Any, ...], _Prepared] = {}
_shortcuts: dict[tuple[Any, ...], tuple[Shortcut, _Prepared]] = {}


def forget_launches() -> None:
    _launches.clear()
    _shortcuts.clear()


def _fingerprint(spec: Spec, items: Iterable[tuple[Any, Any]], key: list[Any]) -> list[Any]:
    """Adds all that checking and planning depend on. Calls with equal keys share a launch."""
    for name, value in items:
        if isinstance(value, Tensor):
            key += (
                name,
                value.shape,
                value.stride(),
                value.dtype,
                value.get_device(),
                value.data_ptr() % ALIGNMENT,
                value.requires_grad,
            )
        elif name == "out" and isinstance(value, tuple | list):
            _fingerprint(spec, enumerate(value), key).append(len(value))
        elif name == "expected_rows" or name in spec.epilogue.constexprs:
            key += (name, constant_key(name, value))
        else:
            key += (name, type(value), name in spec.epilogue.gates and value == 0)
    return key


def run(spec: Spec, tensors: Mapping[str, Any], plan: Plan | None) -> Any:
    """Tries a shortcut, then a launch with the same fingerprint, and only then checks and plans."""
    try:
        outline = (id(spec), id(plan), tensors["a"].shape, tensors["b"].shape, *tensors)
        shortcut, found = _shortcuts.get(outline) or (None, None)
    except _MALFORMED:
        outline, shortcut, found = (), None, None
    if shortcut and found and not (found.has_indices and checks_indices()):
        result = shortcut(tensors)
        if result is not None:
            return result

    try:
        key = tuple(_fingerprint(spec, tensors.items(), [id(spec), id(plan)]))
        found = _launches.get(key)
    except _MALFORMED:
        key, found = (), None
    if found and not (found.has_indices and checks_indices()):
        return found.launch(tensors)

    call = _check(spec, tensors, plan)
    if call.device.type in ("cpu", "meta"):
        return _run_without_gpu(call, plan)
    if found is None:
        has_indices = any(name in call.arguments for name in INDEX_KEYS)
        found = _Prepared(_prepare(call, plan), has_indices, (spec, plan))
        if len(_launches) >= _MAX_LAUNCHES:
            forget_launches()
        if key:
            _launches[key] = found
        if isinstance(found.launch, Launch) and (shortcut := found.launch.shortcut(tensors)):
            _shortcuts[outline] = shortcut, found
    return found.launch(tensors)


def _run_without_gpu(call: Call, plan: Plan | None) -> Any:
    if plan:
        check_plan_serves(plan, call)
    if any(result.given for result in call.results):
        _refuse_gradient_with_out(_tracked(call))
    return run_reference(call)


def _check(spec: Spec, tensors: Mapping[str, Any], plan: Plan | None) -> Call:
    if not isinstance(plan, Plan | None):
        raise PlanError(f"plan is a {type(plan).__name__}; it needs to come from qgemm.plan")
    call = check_call(spec, tensors, frozenset(plan.problem.form.program.arguments if plan else ()))
    if checks_indices() and call.device.type != "meta":
        capturing = call.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if not capturing:  # reading the device would end the capture
            check_index_values(call)
    return call


def _prepare(call: Call, plan: Plan | None) -> Callable[[Mapping[str, Any]], Any]:
    launch = prepare_launch(call, plan)
    return partial(_launch_tracked, launch, names) if (names := _tracked(call)) else launch


def _tracked(call: Call) -> list[str]:
    return [name for name, v in call.arguments.items() if isinstance(v, Tensor) and v.requires_grad]


def _refuse_gradient_with_out(tracked: list[str]) -> None:
    if tracked and torch.is_grad_enabled():
        raise SpecError(
            f"{tracked[0]} requires a gradient, but a product with out has none; drop out, or "
            "call it under torch.no_grad()"
        )


class _NoGradient(torch.autograd.Function):
    """Ties results to their inputs, so that a backward pass fails instead of missing them."""

    @staticmethod
    def forward(context: Any, launch: Callable[[], Any], *inputs: Tensor) -> Any:
        return launch()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise Error(
            "qgemm.matmul has no gradient on the GPU yet; write the backward pass as products, "
            "as examples/expert_layer.py does, or detach its inputs"
        )


def without_gradient(launch: Callable[[], Any], inputs: list[Tensor]) -> Any:
    tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    return _NoGradient.apply(launch, *inputs) if tracked else launch()


def _launch_tracked(launch: Launch, names: list[str], tensors: Mapping[str, Any]) -> Any:
    if tensors.get("out") is not None:
        _refuse_gradient_with_out(names)
        return launch(tensors)
    return without_gradient(partial(launch, tensors), [tensors[name] for name in names])
