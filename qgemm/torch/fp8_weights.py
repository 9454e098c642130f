"""Weights that the FP8 modules quantise once, for inference."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qgemm.errors import SpecError
from qgemm.torch.fp8 import WEIGHTS, quantized_operand

M = TypeVar("M", bound=nn.Module)


class Fp8Weights(nn.Module):
    """Nothing tells when a weight has changed: fused optimisers and `.data` leave its version as it
    is. So the FP8 copies are made on request, and follow only the module's own methods."""

    fp8: bool
    weight_names: tuple[str, ...] = ()
    fp8_copies: dict[str, tuple[Tensor, dict[str, Tensor]]] | None = None  # each after its source

    def as_b(self, weight: Tensor) -> Tensor:
        return weight.mT

    def copy_weights_to_fp8(self) -> None:
        """A weight that is sharded, parametrised or of a subclass is left to each call."""
        self.fp8_copies = {}
        for name in self.weight_names:
            weight = getattr(self, name)
            if type(weight) is nn.Parameter and weight.numel():
                narrow = quantized_operand("b", self.as_b(weight.detach()), WEIGHTS)
                self.fp8_copies[name] = weight, narrow

    def train(self, mode: bool = True) -> Any:
        if mode and self.fp8_copies is not None:
            self.fp8_copies = None
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if self.fp8_copies is not None:
            self.copy_weights_to_fp8()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if self.fp8_copies is not None:
            self.copy_weights_to_fp8()


def quantize_once(model: M) -> M:
    """Has the model's `fp8=True` modules keep FP8 copies of their weights, for the calls that need
    no gradient, and returns it. Call it again after changing a weight; `train()` drops the copies.
    """
    modules = [x for x in model.modules() if isinstance(x, Fp8Weights) and x.fp8]
    if not modules:
        raise SpecError(f"{type(model).__name__} holds no module of qgemm's with fp8=True")
    for module in modules:
        module.copy_weights_to_fp8()
    return model


def _copy_of(module: Any, name: str, weight: Tensor) -> dict[str, Tensor]:
    copies = module.fp8_copies if isinstance(module, Fp8Weights) and module.fp8 else None
    if copies and name in copies and copies[name][0] is weight:
        return dict(copies[name][1])
    return {}


def fp8_copy(module: Any, name: str, weight: Tensor) -> dict[str, Tensor]:
    """`b` and `b_scale`, if the module keeps them and gradients are off."""
    return {} if torch.is_grad_enabled() else _copy_of(module, name, weight)


def weight_operand(module: Any, name: str, weight: Tensor, *inputs: Any) -> dict[str, Tensor]:
    """A product's `b`. `inputs` are the call's other tensors that may need a gradient."""
    if found := _copy_of(module, name, weight):
        given = [x for x in (weight, *inputs) if x is not None]
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in given)):
            return found
    return {"b": weight.mT}
