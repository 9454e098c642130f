"""`accelerate`, which converts the modules of a model that it recognises."""

from typing import Any, TypeVar

from torch import nn

from qgemm.environment import log
from qgemm.errors import SpecError
from qgemm.torch.modules import Linear
from qgemm.torch.transformers.attention import Attention
from qgemm.torch.transformers.experts import Experts
from qgemm.torch.transformers.head import CausalLM
from qgemm.torch.transformers.layer import Decoder, DecoderLayer
from qgemm.torch.transformers.mlp import MLP
from qgemm.torch.transformers.norm import RMSNorm
from qgemm.torch.transformers.projection import Stacking
from qgemm.torch.transformers.stock import Converted, convert, mixin_for, objection

Model = TypeVar("Model", bound=nn.Module)

_MIXINS = (RMSNorm, MLP, Attention, Experts, DecoderLayer, Decoder, CausalLM)


def accelerate(model: Model, weights: str | None = None, fp8: bool = False) -> Model:
    """Converts a Hugging Face model in place, and returns it. See docs/transformers.md.

    `weights` names a format of `PackedWeight` to pack the layers' weights in. With `fp8`, the
    layers multiply in block-scaled FP8. What it does not recognise, it leaves alone.
    """
    if not isinstance(model, nn.Module):
        raise SpecError(f"model is a {type(model).__name__}; it needs to be a torch.nn.Module")
    if fp8 not in (False, True):
        raise SpecError(f"fp8 is {fp8!r}; it needs to be True or False")
    if weights is not None:
        raise SpecError(f"weights is {weights!r}, but accelerate cannot pack weights")
    modules = [module for name, module in model.named_modules() if _converts(name, module)]
    if not modules:
        log(f"accelerate recognises nothing in {type(model).__name__}")
    for module in modules:
        if isinstance(module, Experts):
            module.qgemm_fp8 = fp8
        elif isinstance(module, CausalLM):
            _convert_linear(module.lm_head, fp8=False)  # rounding costs the logits most
        elif isinstance(module, Stacking):
            for child in module.children():
                _convert_linear(child, fp8)
            module.stack_weights()
    return model


def _converts(name: str, module: nn.Module) -> bool:
    if mixin := mixin_for(type(module), _MIXINS):
        if reason := objection(mixin, type(module)):
            log(f"accelerate leaves {name or 'the model'} alone: {reason}")
        else:
            convert(module, mixin)
    return isinstance(module, Converted)


def _convert_linear(module: Any, fp8: bool) -> None:
    """An adapter of PEFT's keeps the layer that it wraps as `base_layer`."""
    while hasattr(module, "base_layer"):
        module = module.base_layer
    if type(module) in (nn.Linear, Linear):
        module.__class__, module.fp8 = Linear, fp8
