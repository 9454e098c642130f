"""Products and `combine` as torch operators, for the tracers and modes that need to see them.

A product's operator carries its whole spec as text, so a compiled or exported graph means the same
in any process.
"""

import json
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qgemm.compat import reaches_operator_as_it_is
from qgemm.frontend.call import Call, check_call
from qgemm.frontend.epilogue import PRODUCT_KEYS, TracedEpilogue
from qgemm.frontend.ir.program import Program, output_name
from qgemm.frontend.routing import combine_in_torch
from qgemm.frontend.spec import Spec, waiting_for_b
from qgemm.planner.plan import Plan
from qgemm.runtime.dispatch import execute
from qgemm.runtime.modes import is_traced, is_transformed
from qgemm.runtime.passes import launch_combine
from qgemm.serialization.operator import from_text, to_text


def with_program(spec: Spec, name: str, program: Program) -> Spec:
    return replace(spec, epilogue=TracedEpilogue(name, program, (), (), ()))


def arguments_read(call: Call) -> dict[str, Any]:
    """Without the outputs, the constexprs and whatever else no program takes."""
    read = call.read
    return {name: x for name, x in call.arguments.items() if name in PRODUCT_KEYS or name in read}


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def encode(call: Call, plan: Plan | None = None) -> tuple[str, str, list[Tensor]]:
    """A call as an operator's arguments: its spec, its names and numbers, and its tensors."""
    arguments = arguments_read(call)
    numbers = {name: None if isinstance(x, Tensor) else x for name, x in arguments.items()}
    spec = call.bare_spec
    weights = (arguments[name] for name in ("b", "b_scale") if name in arguments)
    if spec.constant_b and not all(map(reaches_operator_as_it_is, weights)):
        spec = waiting_for_b(spec)
    tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
    return to_text(spec, plan and plan.to_json()), json.dumps(numbers, default=float), tensors


def decode(spec: str, names: str, tensors: list[Tensor]) -> tuple[Spec, dict[str, Any], Any]:
    given = iter(tensors)
    arguments = {name: next(given) if x is None else x for name, x in json.loads(names).items()}
    product, plan = from_text(spec)
    return product, arguments, plan


@torch.library.custom_op("qgemm::matmul", mutates_args=())
def matmul_operator(spec: str, names: str, tensors: list[Tensor]) -> list[Tensor]:
    return list(as_tuple(execute(*decode(spec, names, tensors))))


@matmul_operator.register_fake
def _results(spec: str, names: str, tensors: list[Tensor]) -> list[Tensor]:
    call = check_call(*decode(spec, names, tensors)[:2])
    exact = call.arguments["a"].dtype == torch.float64  # the reference then reduces in float64
    return [
        result._replace(dtype=torch.float64).allocate(call.device)
        if exact and output.reduction and result.dtype.is_floating_point
        else result.allocate(call.device)
        for result, output in zip(call.results, call.program.outputs, strict=True)
    ]


@torch.library.custom_op("qgemm::matmul_into", mutates_args=("out",))
def matmul_into_operator(spec: str, names: str, tensors: list[Tensor], out: list[Tensor]) -> None:
    product, arguments, plan = decode(spec, names, tensors)
    execute(product, arguments | {"out": tuple(out)}, plan)


def run_as_operator(call: Call, plan: Plan | None) -> Any:
    if not any(result.given for result in call.results):
        return call.pack(matmul_operator(*encode(call, plan)))
    out = [
        call.arguments[output_name(i)] if result.given else result.allocate(call.device).zero_()
        for i, result in enumerate(call.results)
    ]
    written = [tensor.resolve_neg() for tensor in out]  # torch cannot, for a list that is written
    matmul_into_operator(*encode(call, plan), written)
    for tensor, copy in zip(out, written, strict=True):
        if tensor.is_neg():
            tensor.copy_(copy)
    return call.pack(out)


def sum_rows(y: Tensor, positions: Tensor, weights: Tensor | None = None) -> Tensor:
    """`combine`, on checked tensors."""
    floats = [y] if weights is None else [y, weights]
    if not torch.compiler.is_dynamo_compiling():
        if is_transformed(floats):
            return combine_in_torch(y, positions, weights)
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in floats)
        if not (tracked or is_traced((*floats, positions))):
            return launch_combine(y, positions, weights)
    return combine_operator(y, positions, weights)


@torch.library.custom_op("qgemm::combine", mutates_args=())
def combine_operator(y: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    return launch_combine(y, positions, weights)


@combine_operator.register_fake
def _tokens(y: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    return y.new_empty((positions.shape[0], y.shape[1]))
