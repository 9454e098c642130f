"""Gradients that do not exist. The forward pass runs, and a backward pass that needs one raises."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qgemm import compat
from qgemm.errors import SpecError


@torch.library.custom_op("qgemm::refuse_gradient", mutates_args=())
def refuse_gradient(
    reason: str, arriving: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """An operator, since `torch.compile` traces backward passes that may never run. Reading the
    `arriving` gradient keeps it out of the forward graph."""
    raise SpecError(reason)


@refuse_gradient.register_fake
def _gradient(reason: str, arriving: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return arriving.new_empty(shape, dtype=dtype)


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(reason: str, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The first `count` are results. Detaching lets the caller change them in place."""
        return tuple(result.detach() for result in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.reason, ctx.count, *tensors = inputs
        ctx.sources = [(source.shape, source.dtype) for source in tensors[ctx.count :]]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        arriving = next((gradient for gradient in gradients if gradient is not None), None)
        refused = [
            None if arriving is None else refuse_gradient(ctx.reason, arriving, *source)
            for source in ctx.sources
        ]
        return None, None, *[None] * ctx.count, *refused

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        raise SpecError(ctx.reason)


def without_gradient(
    results: Sequence[Tensor], sources: Sequence[Tensor], reason: str
) -> tuple[Tensor, ...]:
    """Ties results to their sources, so that a backward pass raises instead of missing them."""
    return _Refusal.apply(reason, len(results), *(result.detach() for result in results), *sources)


def has_gradient(tensor: Tensor) -> bool:
    """Whether a backward pass from a tracked tensor reaches any leaf without being refused."""
    pending, seen = [tensor.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or not node.next_functions:
            return True
        if node not in seen and compat.function_of(node) is not _Refusal:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return False
