"""Layers and functions for training, made of qgemm products. See docs/pytorch.md."""

from qgemm.torch import flops as _flops  # noqa: F401  (it registers formulas)
from qgemm.torch.autograd import combine as _combine  # noqa: F401  (it registers a gradient)
from qgemm.torch.backend.inductor import register as _register_backend
from qgemm.torch.fp8_weights import quantize_once
from qgemm.torch.functional import grouped_mm, newton_schulz, scaled_mm
from qgemm.torch.logprobs import linear_logprobs
from qgemm.torch.lora import lora
from qgemm.torch.loss import linear_cross_entropy
from qgemm.torch.modules import Experts, GatedMLP, Linear
from qgemm.torch.packed import PackedExperts, PackedLinear
from qgemm.torch.products import chain
from qgemm.torch.sampling import linear_sample
from qgemm.torch.transformers.conversion import accelerate
from qgemm.torch.transformers.registration import register_experts as _register_experts

__all__ = [
    "Experts", "GatedMLP", "Linear", "PackedExperts", "PackedLinear", "accelerate", "chain",
    "grouped_mm", "linear_cross_entropy", "linear_logprobs", "linear_sample", "lora",
    "newton_schulz",
    "quantize_once", "scaled_mm",
]  # fmt: skip

_register_backend()
_register_experts()
