"""RMSNorm and the residual stream, in the epilogues of the products round them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qgemm.torch.products import autocast, product
from qgemm.torch.transformers import epilogues
from qgemm.torch.transformers.projection import Projection, Rows, Specs
from qgemm.torch.transformers.stock import Converted, is_dense, is_plain

RESIDUAL_NORM = Specs.of(epilogues.residual_norm)


class Norm(NamedTuple):
    gain: Tensor
    eps: float
    offset: int  # which Gemma adds to the gain

    def arguments(self) -> dict[str, Any]:
        return self._asdict() | {"inverse_width": 1 / self.gain.shape[0]}


class RMSNorm(Converted):
    """On its own, it is torch's fused kernel in place of a handful."""

    replaces = r"\w+RMSNorm"
    vocabulary = """_norm dtype float float32 keepdim mean pow rsqrt to torch type_as
        variance_epsilon weight"""

    def read(self: Any) -> Norm:
        if "variance_epsilon" in self.stock_names:
            return Norm(self.weight, self.variance_epsilon, 0)
        return Norm(self.weight, self.eps, 1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, (gain, eps, offset) = hidden_states, self.read()
        if not (is_dense(x) and is_dense(gain)) or x.dtype != gain.dtype:
            return super().forward(x)
        if not offset:
            return F.rms_norm(x, gain.shape, gain, eps).to(x.dtype)
        exact = torch.promote_types(x.dtype, torch.float32)  # 16 bits would round 1 + gain
        return F.rms_norm(x.to(exact), gain.shape, gain.to(exact) + offset, eps).to(x.dtype)


def operand_dtype(x: Tensor) -> torch.dtype:
    casts = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return autocast(x.new_empty(0)).dtype if casts else x.dtype


def read_norm(module: Any, dtype: torch.dtype | None = None) -> Norm | None:
    """None where epilogues cannot do its work. Rows of `dtype` fp16 could overflow undivided."""
    if dtype == torch.float16 or not is_plain(module, RMSNorm):
        return None
    norm = module.read()
    return norm if is_dense(norm.gain) else None


def as_rows(x: Tensor) -> Rows:
    """Cast once, however many products read them."""
    return Rows(autocast(x.reshape(-1, x.shape[-1])))


def normed_rows(module: nn.Module, x: Tensor) -> Rows:
    """For a norm with no product before it."""
    norm = read_norm(module, operand_dtype(x))
    if norm is None or not norm.offset:
        return as_rows(module(x))
    return Rows(*_pass(norm.arguments() | {"returns_sum": False}, residual=x.flatten(0, -2)))


def _pass(arguments: dict[str, Any], residual: Tensor) -> Any:
    """The epilogue alone, as a product with an empty K."""
    rows, width = residual.shape
    empty = {"a": residual.new_empty((rows, 0)), "b": residual.new_empty((0, width))}
    return product(RESIDUAL_NORM.waiting, empty | arguments | {"residual": residual})


class Residual(NamedTuple):
    """What follows the last product of a branch. With no stream, nothing does."""

    stream: Tensor | None = None  # (tokens, width)
    branch_norm: Norm | None = None  # of the branch's result, before it joins the stream
    next_norm: Norm | None = None

    def arguments(self) -> dict[str, Any]:
        """Those of the product's epilogue, `residual_norm`."""
        if self.branch_norm is not None:
            return self.branch_norm.arguments() | {"returns_sum": False}
        return {} if self.stream is None else self._joining(self.stream) | {"residual": self.stream}

    def _joining(self, stream: Tensor) -> dict[str, Any]:
        """Under autocast, the stream stays wider than the operands."""
        wider = {} if operand_dtype(stream) == stream.dtype else {"dtype": stream.dtype}
        return wider if self.next_norm is None else wider | self.next_norm.arguments()

    def finish(self, results: Any) -> tuple[Tensor, Rows | None]:
        """From the product's results, the new stream, and the next norm's rows if it has one."""
        if self.branch_norm is not None and self.stream is not None:
            branch = {"branch": results[0], "mean_square": results[1]}
            results = _pass(self._joining(self.stream) | branch, self.stream)
        return (results, None) if self.next_norm is None else (results[0], Rows(*results[1:]))

    def after(self, projection: Projection, x: Tensor) -> tuple[Tensor, Rows | None]:
        return self.finish(projection.multiply(RESIDUAL_NORM, as_rows(x), **self.arguments()))
