"""The public functions on products."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from torch.compiler import is_dynamo_compiling

from qgemm.errors import SpecError
from qgemm.frontend.call import Call, check_call
from qgemm.frontend.packed.product import unpacked, with_plain_b
from qgemm.frontend.packed.weight import PackedWeight
from qgemm.frontend.spec import Spec
from qgemm.frontend.vectors import as_matrices
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan
from qgemm.planner.token_counts import MOST_TOKENS
from qgemm.runtime.background import compile_now
from qgemm.runtime.cache import binary_for, launcher_for
from qgemm.runtime.compiler import Recipe
from qgemm.runtime.dispatch import execute, require_plan
from qgemm.runtime.modes import MAPPINGS, involves_torch
from qgemm.runtime.planning import plan_call
from qgemm.runtime.rehearsal import Rehearsal
from qgemm.runtime.resources import Resources, read_resources, read_sass
from qgemm.runtime.warming import check_tokens, kernels_for, warming_target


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
    if not is_dynamo_compiling():
        if not isinstance(tensors, MAPPINGS):
            return execute(spec, tensors, plan)  # whose checks name the fault
        if type(tensors.get("b")) is PackedWeight:
            spec, tensors = unpacked(spec, tensors)
        if not involves_torch(tensors.values()):
            return execute(spec, tensors, plan)
    from qgemm.torch.products import product

    return product(spec, tensors, plan)


def plan(spec: Spec, tensors: Mapping[str, Any], target: str | None = None, **pins: Any) -> Plan:
    """Chooses how a product would run. It needs no GPU and no compiler; meta tensors will do."""
    spec, tensors = with_plain_b(spec, tensors)
    return plan_call(check_call(spec, as_matrices(spec, tensors)), target, Pins.parse(pins))


class Kernel:
    """A compiled plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._binary = binary_for(plan.config)
        self.passes = tuple(map(Kernel, plan.passes))

    def __call__(self, tensors: Mapping[str, Any]) -> Any:
        """As `matmul` with this plan and its spec. The tensors may have other sizes."""
        return matmul(self.plan.problem.spec, tensors, plan=self.plan)

    @property
    def ptx(self) -> str:
        return self._binary.ptx.decode().rstrip("\0")

    @property
    def cubin(self) -> bytes:
        return self._binary.cubin

    @cached_property
    def sass(self) -> str:
        return read_sass(self.cubin)

    @cached_property
    def resources(self) -> Resources:
        return read_resources(self.cubin, self.plan.smem_bytes)

    def __repr__(self) -> str:
        return f"<Kernel {self.plan.tiling} for {self.plan.arch}>"


def compile(plan: Plan) -> Kernel:
    """Builds a plan's kernel, or finds it in the cache. It needs no GPU."""
    return Kernel(require_plan(plan))


def warm(
    spec: Spec,
    tensors: Mapping[str, Any],
    tokens: Iterable[int] | int = range(1, MOST_TOKENS + 1),
    *,
    target: str | None = None,
) -> None:
    """Compiles, in parallel, every kernel that this product takes at those token counts.

    The tensors show the dtypes, layouts and other sizes; meta tensors will do. If any requires a
    gradient, the backward pass's kernels are compiled too.
    """
    from qgemm.torch.products import rehearse_product

    spec, tensors = with_plain_b(spec, tensors)
    counts, tensors = check_tokens(tokens), as_matrices(spec, tensors)
    place = check_call(spec, tensors).device
    gpu = warming_target(place, target)
    calls: list[Call] = []
    passes: list[Recipe] = []
    rehearsal = Rehearsal(gpu, lambda call, _: calls.append(call), passes.append)
    rehearse_product(spec, tensors, rehearsal)
    recipes = list(dict.fromkeys([*kernels_for(calls, gpu, counts), *passes]))
    compile_now(recipes)
    if place.type == "cuda" and target is None:
        for recipe in recipes:
            launcher_for(recipe)
