"""The public functions on products."""

from collections.abc import Mapping
from typing import Any

from qgemm.errors import PlanError, SpecError
from qgemm.frontend.call import check_call
from qgemm.frontend.spec import Spec
from qgemm.frontend.vectors import as_matrices
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan
from qgemm.runtime.dispatch import run
from qgemm.runtime.kernel import Kernel
from qgemm.runtime.planning import plan_call


def matmul(
    spec: Spec, tensors: Mapping[str, Any] | None = None, *, plan: Plan | None = None, **named: Any
) -> Any:
    """Computes a product, and returns what its epilogue returns: a tensor or a flat tuple.

    CUDA tensors run a qgemm kernel on the current stream, CPU tensors run the reference, and meta
    tensors give shapes. Tensors come in a dict, as keywords, or both.
    """
    if tensors is None:
        tensors = named
    elif named and isinstance(tensors, Mapping):
        if twice := named.keys() & tensors.keys():
            raise SpecError(f"{min(twice)} was given twice, in tensors and as a keyword")
        tensors = {**tensors, **named}
    return run(spec, tensors, plan)


def plan(spec: Spec, tensors: Mapping[str, Any], target: str | None = None, **pins: Any) -> Plan:
    """Chooses how a product would run. It needs no GPU and no compiler; meta tensors will do."""
    return plan_call(check_call(spec, as_matrices(spec, tensors)), target, Pins.parse(pins))


def compile(plan: Plan) -> Kernel:
    """Builds a plan's kernel, or finds it in the cache. It needs no GPU."""
    if not isinstance(plan, Plan):
        raise PlanError(f"plan is a {type(plan).__name__}; it needs to come from qgemm.plan")
    return Kernel(plan)
