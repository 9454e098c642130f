"""The tables of a model's rotary, in three launches and not nine."""

from typing import Any

import torch
from torch import Tensor

from qgemm.torch.transformers.stock import Converted, is_dense

_FIXED_RATES = ("default", "linear", "llama3", "yarn")  # the others change with the length


class RotaryEmbedding(Converted):
    replaces = r"(?!Gemma3|GptOss)\w+RotaryEmbedding"  # those two lay their tables out otherwise
    vocabulary = """attention_scaling cat cos device dim dtype enabled expand float inv_freq
        isinstance maybe_autocast shape sin str to torch transpose type device_type"""

    def forward(self: Any, x: Tensor, position_ids: Tensor, *others: Any, **keywords: Any) -> Any:
        if position_ids.is_cpu and x.is_cuda:  # as a `Decoder` may pass them
            position_ids = position_ids.to(x.device, non_blocking=True)
        rates, fixed = self.inv_freq, self.rope_type in _FIXED_RATES and self.attention_scaling == 1
        usual = fixed and not (others or keywords or torch.compiler.is_compiling())
        plain = is_dense(x) and not (rates.requires_grad or position_ids.is_floating_point())
        if not (usual and plain and rates.device == x.device):
            return super().forward(x, position_ids, *others, **keywords)
        angles = (position_ids[..., None, None] * rates.float().expand(2, -1)).flatten(-2)
        cos, sin = x.new_empty(angles.shape), x.new_empty(angles.shape)
        return torch.cos(angles, out=cos), torch.sin(angles, out=sin)
