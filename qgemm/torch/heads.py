"""What the functions on a language model's last layer share: its logits, and their checks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm import epilogues
from qgemm.errors import SpecError
from qgemm.frontend.call import check_devices
from qgemm.frontend.formats import dtypes
from qgemm.frontend.sizes import same_shape
from qgemm.frontend.storage import ALIGNMENT
from qgemm.runtime.modes import is_traced
from qgemm.values import python_number, round_up

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_RANGES: dict[str, Callable[[Any], Any]] = {
    "above 0": lambda x: 0 < x < math.inf,
    "0 or more": lambda x: 0 <= x < math.inf,
    "from 0 to 1": lambda x: 0 <= x <= 1,
}


def capped_logits(acc: ql.Value, bias: ql.Value | None, softcap: ql.Value | None) -> ql.Value:
    logits = epilogues.linear(acc, bias=bias)
    return logits if softcap is None else softcap * ql.tanh(logits * (1 / softcap))


def through_cap(gradient: Any, capped: Any, softcap: Any) -> Any:
    """From the gradient of the capped logits to that of the plain ones, traced or in torch."""
    return gradient if softcap is None else gradient * (1 - (capped * (1 / softcap)) ** 2)


def logits_buffer(like: Tensor, rows: int, classes: int) -> Tensor:
    """Its rows are aligned, so that products take it without a copy."""
    return like.new_empty((rows, round_up(classes, ALIGNMENT)))[:, :classes]


def as_operator(
    name: str, function: Callable[..., list[Tensor]], allocate: Callable[..., list[Tensor]]
) -> Callable[..., list[Tensor]]:
    """An operator only where one is needed: the first call of one imports Dynamo, for seconds."""
    operator = torch.library.custom_op(f"qgemm::{name}", function, mutates_args=())
    operator.register_fake(allocate)

    def call(*arguments: Any) -> list[Tensor]:
        traced = is_traced(arguments) or torch.compiler.is_compiling() or arguments[0].is_meta
        return (operator if traced else function)(*arguments)

    return call


def refuse_second_derivative(function: str) -> None:
    if torch.is_grad_enabled():
        raise SpecError(
            f"{function} has no second derivative; drop create_graph=True, or use "
            "qgemm.matmul with epilogues.cross_entropy"
        )


def poison(target: Tensor, classes: int, ignore_index: int, like: Tensor) -> Tensor:
    """NaN where a target is out of range, and else 1. It is a factor, so gradients take it too."""
    wrong = (target != ignore_index) & ((target < 0) | (target >= classes))
    return torch.where(wrong, math.nan, 1.0).to(torch.promote_types(like.dtype, torch.float32))


def check_number(name: str, value: Any, within: str) -> Any:
    value = python_number(value)
    if isinstance(value, bool) or not (isinstance(value, _NUMBERS) and _RANGES[within](value)):
        raise SpecError(f"{name} is {value!r}; it needs a finite Python number, {within}")
    return float(value)


def check_softcap(softcap: Any) -> Any:
    return None if softcap is None else check_number("softcap", softcap, "above 0")


def check_head(function: str, x: Tensor, weight: Tensor, target: Tensor, bias: Any) -> None:
    tensors = {"x": x, "weight": weight, "target": target} | (
        {} if bias is None else {"bias": bias}
    )
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise SpecError(f"{name} is a {type(value).__name__}; {function} needs a tensor")
    matrix = weight.dim() == 2 and x.dtype == weight.dtype
    if not (matrix and same_shape(x.shape[-1:], weight.shape[1:])):
        raise SpecError(
            f"x is {x.dtype} {tuple(x.shape)} and weight is {weight.dtype} {tuple(weight.shape)}; "
            "they need one dtype, and shapes (..., width) and (classes, width)"
        )
    indices = dtypes.name_of(target.dtype) in dtypes.INDICES
    if not (indices and same_shape(target.shape, x.shape[:-1])):
        raise SpecError(
            f"target is {target.dtype} {tuple(target.shape)}; it needs int32 or int64, and shape "
            f"{tuple(x.shape[:-1])}"
        )
    if bias is not None and not same_shape(bias.shape, weight.shape[:1]):
        raise SpecError(f"bias has shape {tuple(bias.shape)}; it needs ({weight.shape[0]},)")
    check_devices({"weight": weight, "target": target, "bias": bias}, x.device, "x")
