"""Logits that are computed only if they are used.

A training step returns logits beside its loss, and most callers never read them.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from qgemm import compat
from qgemm.frontend.spec import Spec
from qgemm.torch.products import product

_PLAIN = Spec()


class DeferredLogits(Tensor):
    """It lies below autograd, so that gradients and hooks work as on any tensor."""

    compute: Callable[[], Tensor]

    @staticmethod
    def __new__(cls: Any, like: Tensor, shape: Any, dtype: Any, compute: Any) -> Any:
        logits = compat.wrapper_subclass(cls, shape, dtype=dtype, device=like.device)
        logits.compute = cache(compute)
        return logits

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        x, keywords = arguments[0], keywords or {}
        if str(operator) == "aten._to_copy.default" and keywords.keys() == {"dtype"}:
            # Mixed precision casts every output of a model to fp32.
            dtype = keywords["dtype"]
            return cls(x, x.shape, dtype, lambda: x.compute().to(dtype))
        return operator(*_values(arguments), **{k: _values(v) for k, v in keywords.items()})

    def tolist(self) -> Any:
        return self.compute().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.compute())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)


def _values(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(map(_values, x))
    return x.compute() if isinstance(x, DeferredLogits) else x


def _logits(softcap: float | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        z = product(_PLAIN, {"a": x.flatten(0, -2), "b": weight.mT, "bias": bias})
    z = z if softcap is None else torch.tanh(z / softcap) * softcap
    return z.view(*x.shape[:-1], -1)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, softcap: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # The optimiser may have stepped, or FSDP freed the weight, by the time that they are read.
        copies = [None if t is None else t.detach().clone() for t in (weight, bias)]
        ctx.inputs, ctx.softcap = (x.detach(), *copies), softcap
        ctx.set_materialize_grads(False)
        shape, compute = (*x.shape[:-1], weight.shape[0]), partial(_logits, softcap, *ctx.inputs)
        return DeferredLogits(x, shape, x.dtype, compute) if compat.wrapper_subclass else compute()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None, None
        pairs = list(zip(ctx.inputs, ctx.needs_input_grad[1:], strict=True))
        inputs = [x.detach().requires_grad_() if need else x for x, need in pairs]
        with torch.enable_grad():
            logits = _logits(ctx.softcap, *inputs)
        wanted = [x for x in inputs if x is not None and x.requires_grad]
        found = iter(torch.autograd.grad(logits, wanted, gradient))
        return None, *(next(found) if need else None for _, need in pairs)


def deferred_logits(x: Tensor, weight: Tensor, bias: Tensor | None, softcap: Any) -> Tensor:
    return _Deferred.apply(softcap, x, weight, bias)
