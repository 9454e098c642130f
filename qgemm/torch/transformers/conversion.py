"""`accelerate`, which converts the modules of a model that it recognises."""

import warnings
from typing import Any, TypeVar

from torch import nn

from qgemm.environment import log
from qgemm.errors import SpecError
from qgemm.torch.modules import Linear
from qgemm.torch.transformers.adapters import base_layer
from qgemm.torch.transformers.angles import RotaryEmbedding
from qgemm.torch.transformers.attention import Attention
from qgemm.torch.transformers.experts import Experts
from qgemm.torch.transformers.head import CausalLM
from qgemm.torch.transformers.latent_attention import LatentAttention
from qgemm.torch.transformers.layer import Decoder, DecoderLayer
from qgemm.torch.transformers.mlp import MLP
from qgemm.torch.transformers.norm import RMSNorm
from qgemm.torch.transformers.packing import check_format, pack
from qgemm.torch.transformers.projection import Stacking
from qgemm.torch.transformers.router import Router
from qgemm.torch.transformers.saving import PreTrained
from qgemm.torch.transformers.stock import Converted, convert, mixin_for, objection

Model = TypeVar("Model", bound=nn.Module)

# A class takes the first that matches its name.
_MIXINS = (
    RMSNorm,
    RotaryEmbedding,
    Router,
    MLP,
    LatentAttention,
    Attention,
    Experts,
    DecoderLayer,
    Decoder,
    CausalLM,
    PreTrained,
)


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
        check_format(weights)
        if fp8:
            raise SpecError(f"fp8=True cannot be combined with weights={weights!r}")
    modules = {name: module for name, module in model.named_modules() if _converts(name, module)}
    if not modules:
        warnings.warn(f"accelerate recognises nothing in {type(model).__name__}", stacklevel=2)
    wrapped = {id(base_layer(x)) for x in model.modules() if hasattr(x, "base_layer")}
    for name, module in modules.items():
        if isinstance(module, Experts):
            module.fp8 = fp8
            if weights is not None and id(module) in wrapped:
                warnings.warn(f"accelerate did not pack {name}: it has an adapter", stacklevel=2)
            elif weights is not None:
                pack(name, module, weights)
        elif isinstance(module, PreTrained) and hasattr(module, "lm_head"):
            _convert_linear(base_layer(module.lm_head), fp8=False)  # rounding costs it the most
        elif isinstance(module, Stacking):
            for child_name, child in module.named_children():
                if _convert_linear(base_layer(child), fp8) and weights is not None:
                    pack(f"{name}.{child_name}", base_layer(child), weights)
            module.stack_weights()
    return model


def _converts(name: str, module: nn.Module) -> bool:
    if mixin := mixin_for(type(module), _MIXINS):
        if reason := objection(mixin, type(module)):
            log(f"accelerate leaves {name or 'the model'} alone: {reason}")
        else:
            convert(module, mixin)
    return isinstance(module, Converted)


def _convert_linear(module: Any, fp8: bool) -> bool:
    if type(module) in (nn.Linear, Linear):
        module.__class__, module.fp8 = Linear, fp8
    return type(module) is Linear
