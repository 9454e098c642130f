"""Sends a call to the reference or to a kernel, and caches the prepared launches."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.environment import checks_indices
from qgemm.errors import PlanError
from qgemm.frontend.call import INDEX_KEYS, Call, check_call
from qgemm.frontend.constants import constant_key
from qgemm.frontend.index_checks import check_index_values
from qgemm.frontend.memory import MAX_OFFSET, lacks_address, needs_materializing, on_plain_memory
from qgemm.frontend.spec import Spec, functions_of, variant
from qgemm.frontend.storage import STRICTEST_ALIGNMENT
from qgemm.frontend.vectors import has_vectors, through_matrices
from qgemm.planner.plan import Plan
from qgemm.reference import run_reference
from qgemm.runtime.launch import Launch, Shortcut
from qgemm.runtime.modes import SEQUENCES
from qgemm.runtime.planning import check_plan_serves, prepare_launch
from qgemm.runtime.rehearsal import current_rehearsal
from qgemm.runtime.row_passes import LaunchWithPasses
from qgemm.values import BoundedCache

# What a bad call raises on its way to the checks, which then name the cause.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RuntimeError)


class _Prepared(NamedTuple):
    launch: Launch | LaunchWithPasses
    has_indices: bool
    held: tuple[Spec, Plan | None]  # so that their ids are not reused


_launches: BoundedCache[_Prepared] = BoundedCache(32_768)  # by fingerprint
_shortcuts: BoundedCache[tuple[Shortcut, _Prepared]] = BoundedCache(32_768)  # by operand shapes


def forget_launches() -> None:
    _launches.clear()
    _shortcuts.clear()


def fingerprint(spec: Spec, items: Iterable[tuple[Any, Any]], key: list[Any]) -> list[Any]:
    """Extends `key` by all that checks and plans read. Equal keys share a launch."""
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
        elif name == "out" and isinstance(value, SEQUENCES):
            fingerprint(spec, enumerate(value), key).append(len(value))
        elif name == "expected_rows" or any(name in x.constexprs for x in functions_of(spec)):
            key += (name, constant_key(name, value))
        else:
            key += (name, type(value), name in spec.epilogue.gates and value == 0)
    for function in functions_of(spec):
        for name, value in function.changing_defaults:
            key.append(constant_key(name, value))
    return key


def execute(spec: Spec, tensors: Mapping[str, Any], plan: Plan | None) -> Any:
    """Tries a shortcut, then a launch with the same fingerprint, and only then checks and plans."""
    try:
        shapes = (id(spec), id(plan), tensors["a"].shape, tensors["b"].shape, *tensors)
        shortcut, found = _shortcuts.get(shapes) or (None, None)
    except MALFORMED:
        shapes, shortcut, found = (), None, None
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
        # A copy has strides of its own, and has only just been written.
        unstated = variant(spec, a_layout=None, b_layout=None, constant_b=False)
        return on_plain_memory(partial(execute, unstated, plan=plan), tensors)
    _check_indices(call)
    if on_host:
        if rehearsal := current_rehearsal():
            return rehearsal.product(call, plan)
        if plan:
            check_plan_serves(plan, call)
        return run_reference(call)
    if found is None:
        has_indices = any(name in call.arguments for name in INDEX_KEYS)
        found = _Prepared(prepare_launch(call, plan), has_indices, (spec, plan))
        if key:
            _launches.keep(key, found)
        if not any(function.changing_defaults for function in functions_of(spec)):
            shortcut = found.launch.shortcut(tensors, lambda items: fingerprint(spec, items, []))
            if shortcut:
                _shortcuts.keep(shapes, (shortcut, found))
    return found.launch(tensors)


def check(spec: Spec, tensors: Mapping[str, Any], plan: Plan | None) -> Call:
    read = () if plan is None else require_plan(plan).problem.program.arguments
    return check_call(spec, tensors, frozenset(read))


def require_plan(plan: object) -> Plan:
    if not isinstance(plan, Plan):
        raise PlanError(f"plan is a {type(plan).__name__}; it needs to come from qgemm.plan")
    return plan


def _check_indices(call: Call) -> None:
    if checks_indices() and call.device.type != "meta":
        capturing = call.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if not capturing:  # reading the device would end the capture
            check_index_values(call)
