"""DeepSeek's attention, whose queries, keys and values pass through narrow latents."""

from typing import Any

import torch
from torch import Tensor

from qgemm.torch.transformers.attention import SHARED_VOCABULARY, Attention, Heads
from qgemm.torch.transformers.norm import normed_rows
from qgemm.torch.transformers.projection import PROJECTION, Projection, Rows, read_projection, stack


class LatentAttention(Attention):
    """Its rotary turns a part of each head and reorders it, and stays transformers'."""

    replaces = "DeepseekV3Attention"
    vocabulary = f"""{SHARED_VOCABULARY} apply_rotary_pos_emb_interleave cat dim expand_kv
        kv_a_layernorm kv_a_proj_with_mqa kv_lora_rank q_a_layernorm q_a_proj q_b_proj q_lora_rank
        qk_head_dim qk_nope_head_dim qk_rope_head_dim rope_interleave split torch"""

    @property
    def input_projections(self) -> tuple[str, ...]:
        return "q_proj" if self.q_lora_rank is None else "q_a_proj", "kv_a_proj_with_mqa"

    def heads(
        self: Any, inputs: list[Projection], rows: Rows, shape: Any, cos: Tensor, sin: Tensor
    ) -> Heads:
        """The queries, and what the cache holds: the latents, and the keys' rotated part."""
        if (joint := stack(inputs)) is None:
            q, compressed = (x.multiply(PROJECTION, rows) for x in inputs)
        else:
            widths = [x.weight.shape[0] for x in inputs]
            q, compressed = joint.multiply(PROJECTION, rows).split(widths, 1)
        if self.q_lora_rank is not None:
            q, expansion = q.unflatten(0, shape), read_projection(self.q_b_proj)
            if expansion is None:
                q = self.q_b_proj(self.q_a_layernorm(q))
            else:
                q = expansion.multiply(PROJECTION, normed_rows(self.q_a_layernorm, q))
        q = q.view(*shape, -1, self.qk_head_dim).transpose(1, 2)
        q_plain, q_turned = q.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        sizes = [self.kv_lora_rank, self.qk_rope_head_dim]
        latent, k_turned = compressed.unflatten(0, shape).split(sizes, -1)
        file, interleaved = self.stock_file, self.config.rope_interleave
        rotate = file.apply_rotary_pos_emb_interleave if interleaved else file.apply_rotary_pos_emb
        q_turned, k_turned = rotate(q_turned, k_turned[:, None], cos, sin)
        return torch.cat((q_plain, q_turned), -1), self.kv_a_layernorm(latent)[:, None], k_turned

    def keys_and_values(self: Any, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return self.expand_kv(first, second)
