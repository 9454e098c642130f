"""A decoder layer, which fuses its norms and residuals into its children's products."""

from typing import Any

import torch
from torch import Tensor, nn

from qgemm import compat
from qgemm.torch.transformers.angles import RotaryEmbedding
from qgemm.torch.transformers.attention import Attention
from qgemm.torch.transformers.mlp import MLP
from qgemm.torch.transformers.norm import Residual, normed_rows, operand_dtype, read_norm
from qgemm.torch.transformers.relay import Relay
from qgemm.torch.transformers.saving import PreTrained
from qgemm.torch.transformers.stock import Converted, is_dense, is_plain, is_untouched

_RELAY = "qgemm_relay"
_SETTLE_POSITIONS = "position_ids", "attention_mask", "past_key_values", "cache"


class DecoderLayer(Converted):
    replaces = r"\w+DecoderLayer"
    vocabulary = """attention_mask cache hidden_states input_layernorm mlp past_key_values
        position_embeddings position_ids post_attention_layernorm post_feedforward_layernorm
        pre_feedforward_layernorm resid_attn_dropout resid_mlp_dropout self_attn use_cache"""

    def _drops_out(self) -> bool:
        if "resid_attn_dropout" not in self.stock_names:
            return False
        dropouts = self.resid_attn_dropout, self.resid_mlp_dropout
        return not all(
            type(x) is nn.Dropout and is_untouched(x) and not (x.training and x.p) for x in dropouts
        )

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Tensor:
        relay: Relay | None = keywords.pop(_RELAY, None)
        rows, following = (None, None) if relay is None else (relay.rows, relay.next_norm())
        if relay is not None:
            relay.rows = None
        if len(arguments) != 1 or not is_dense(x := arguments[0]) or self._drops_out():
            return super().forward(*arguments, **keywords)
        dtype, constant = operand_dtype(x), relay is not None
        after_attention, before_mlp, after_mlp = None, self.post_attention_layernorm, None
        if "pre_feedforward_layernorm" in self.stock_names:
            after_attention, before_mlp = before_mlp, self.pre_feedforward_layernorm
            after_mlp = self.post_feedforward_layernorm

        keywords = {"attention_mask": None} | keywords
        attention = mlp = None
        if is_plain(self.self_attn, Attention) and _fuses(after_attention, dtype):
            attention = self.self_attn.read(x, keywords, constant)
        if is_plain(self.mlp, MLP) and _fuses(after_mlp, dtype):
            mlp = self.mlp.read(constant)

        if attention is None:
            y = self.self_attn(hidden_states=self.input_layernorm(x), **keywords)[0]
            x, rows = x + (y if after_attention is None else after_attention(y)), None
        else:
            rows = normed_rows(self.input_layernorm, x) if rows is None else rows
            residual = _residual(x, after_attention, None if mlp is None else before_mlp, dtype)
            stream, rows, _ = attention.run(rows, x.shape[:2], keywords, residual, relay)
            x = stream.view(x.shape)

        if mlp is None:
            y = self.mlp(before_mlp(x))
            y = y[0] if isinstance(y, tuple) else y  # gpt-oss adds its router's scores
            return x + (y if after_mlp is None else after_mlp(y))
        rows = normed_rows(before_mlp, x) if rows is None else rows
        stream, rows = mlp.run(rows, _residual(x, after_mlp, following, dtype))
        if relay is not None:
            relay.rows = rows
        return stream.view(x.shape)


def _fuses(branch_norm: nn.Module | None, dtype: torch.dtype) -> bool:
    return branch_norm is None or read_norm(branch_norm, dtype) is not None


def _residual(x: Tensor, branch_norm: Any, next_norm: Any, dtype: torch.dtype) -> Residual:
    return Residual(x.flatten(0, -2), read_norm(branch_norm, dtype), read_norm(next_norm, dtype))


class Decoder(PreTrained):
    """The stack of layers. Training has no relay: a product would have to save its accumulator."""

    replaces = r"(?!Gemma3Model)\w+(?<!PreTrained)Model"  # Gemma3Model adds a vision tower
    shows_signature = True
    vocabulary = """BaseModelOutputWithPast DynamicCache MoeModelOutputWithPast ValueError
        _bidirectional_window_overlay arange attention_mask cache config copy
        create_bidirectional_mask create_bidirectional_sliding_window_mask create_causal_mask
        create_sliding_window_causal_mask device dict embed_tokens enumerate full_attention
        get_seq_length has_sliding_layers inputs_embeds isinstance last_hidden_state layer_types
        layers norm num_hidden_layers past_key_values position_embeddings position_ids rotary_emb
        set shape sliding_attention sliding_window torch unsqueeze use_bidirectional_attention
        use_cache"""

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled() and not (self.training and self.gradient_checkpointing):
            if self._has_plain_layers():
                keywords[_RELAY] = Relay(list(self.layers))
        elif (positions := self._positions_on_the_host(arguments, keywords)) is not None:
            keywords["position_ids"] = positions
        return super().forward(*arguments, **keywords)

    def _has_plain_layers(self: Any) -> bool:
        return all(is_plain(x, DecoderLayer) and not compat.is_compiled(x) for x in self.layers)

    def _positions_on_the_host(self: Any, arguments: Any, keywords: Any) -> Tensor | None:
        """Given no positions, transformers makes them on the GPU, and then waits to learn whether
        they are packed sequences. That empties the GPU's queue at every training step."""
        ids = arguments[0] if len(arguments) == 1 else keywords.get("input_ids")
        if torch.compiler.is_compiling() or len(arguments) > 1 or not isinstance(ids, Tensor):
            return None
        if any(keywords.get(name) is not None for name in _SETTLE_POSITIONS):
            return None
        usual = ids.is_cuda and ids.dim() == 2 and not compat.is_capturing()
        only_ours_read_them = (
            compat.attention_implementation(self.config) == "sdpa"
            and is_plain(self.rotary_emb, RotaryEmbedding)
            and self._has_plain_layers()
            and all(is_plain(x.self_attn, Attention) for x in self.layers)
        )
        if not (usual and only_ours_read_them):
            return None
        return torch.arange(ids.shape[1], device="cpu", pin_memory=True)[None]
