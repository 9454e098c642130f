"""Packs a model's weights in place, and unpacks them for a checkpoint that anyone can load."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qgemm.epilogues import clamped_swiglu
from qgemm.errors import SpecError
from qgemm.frontend.epilogue import Epilogue
from qgemm.frontend.packed.weight import PackedWeight
from qgemm.torch.packed import PackedExperts, PackedLinear
from qgemm.torch.transformers.epilogues import ACTIVATIONS
from qgemm.torch.transformers.experts import read_gate
from qgemm.torch.transformers.stock import is_dense


def check_format(name: Any) -> None:
    try:
        PackedWeight.quantize(torch.ones(1, 32, device="cpu"), name)
    except SpecError as error:
        raise SpecError(f"weights names no packed format: {error}") from None


def _become(module: nn.Module, packed: nn.Module) -> None:
    """It stays the same object, so that its hooks and any adapter round it stay too."""
    state = {k: v for k, v in vars(packed).items() if "hook" not in k and k != "training"}
    module.__class__ = type(packed)
    vars(module).update(state)


def _packed_linear(linear: Any, format: str) -> nn.Module:
    return PackedLinear(PackedWeight.quantize(linear.weight, format), linear.bias)


def _packed_experts(experts: Any, format: str) -> nn.Module:
    gate = read_gate(experts)
    if gate is None:
        raise SpecError("qgemm has no epilogue for its gate")
    constants = gate[1]
    activation: Any
    if "activation" in constants:
        activation = ACTIVATIONS[constants["activation"]]
    else:
        activation = Epilogue(partial(clamped_swiglu, **constants))
    up, down = (
        PackedWeight.quantize(weight.mT if experts.is_transposed else weight, format)
        for weight in (experts.gate_up_proj, experts.down_proj)
    )
    return PackedExperts(
        up,
        down,
        activation,
        gate_up_bias=experts.gate_up_proj_bias if experts.has_bias else None,
        down_bias=experts.down_proj_bias if experts.has_bias else None,
        interleaved=not experts.is_concatenated,
    )


def pack(name: str, module: nn.Module, format: str) -> None:
    """A linear layer, or a layer of experts. One that cannot be packed stays, with a warning."""
    try:
        if "forward" in module.__dict__:
            raise SpecError("it has a forward of its own, as device_map gives a module")
        if not all(is_dense(x) and not x.is_meta for x in module.parameters()):
            raise SpecError("its weights are sharded, quantised or on the meta device")
        make = _packed_linear if isinstance(module, nn.Linear) else _packed_experts
        _become(module, make(module, format))
    except SpecError as error:
        warnings.warn(f"accelerate did not pack {name}: {error}", stacklevel=3)


def _stock_state(module: Any, dtype: torch.dtype) -> dict[str, Any]:
    def values(weight: PackedWeight) -> Tensor:
        plain = weight.dequantize().to("cpu", dtype)
        return (plain.mT if getattr(module, "is_transposed", False) else plain).contiguous()

    if isinstance(module, PackedLinear):
        return {"weight": values(module.weight), "bias": module.bias}
    return {
        "gate_up_proj": values(module.gate_up),
        "gate_up_proj_bias": module.gate_up_bias,
        "down_proj": values(module.down),
        "down_proj_bias": module.down_bias,
    }


def unpacked_state(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The model's state dict under stock's names, with each packed weight's values."""
    state = dict(state)
    for name, module in model.named_modules():
        if isinstance(module, PackedLinear | PackedExperts):
            keys = [key for key in state if key.startswith(f"{name}.")]
            for key in keys:
                del state[key]
            stock = _stock_state(module, model.dtype) if keys else {}
            state |= {f"{name}.{key}": x.detach() for key, x in stock.items() if x is not None}
    return state
