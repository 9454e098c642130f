"""Attention: the projections round it, with their rotary.

Its own kernel stays transformers', except in a step of decoding from a static cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qgemm import compat
from qgemm.torch.attending import DTYPES, attend, has_few_heads
from qgemm.torch.transformers import epilogues
from qgemm.torch.transformers.norm import Norm, Residual, as_rows, read_norm
from qgemm.torch.transformers.projection import (
    PROJECTION,
    Projection,
    Rows,
    Specs,
    Stacking,
    read_projections,
    stack,
)
from qgemm.torch.transformers.relay import Relay, append_token, is_static
from qgemm.torch.transformers.stock import is_dense, name_of

_ROTATED = Specs.of(epilogues.rotated_heads)
_WIDEST_HEAD = 256
_SDPA = "transformers.integrations.sdpa_attention.sdpa_attention_forward"
SHARED_VOCABULARY = """ALL_ATTENTION_FUNCTIONS _attn_implementation apply_rotary_pos_emb
    attention_dropout config contiguous dropout eager_attention_forward get_interface kwargs
    layer_idx o_proj q_proj reshape scaling shape training transpose update view"""

Heads = tuple[Tensor, Tensor, Tensor]  # each (batch, heads, sequence, head_dim)


class Rotary(NamedTuple):
    cos: Tensor  # a row for each token of the batch, or of a sequence
    sin: Tensor
    head_dim: int
    norms: tuple[Norm, Norm] | None  # of each head of the queries, and of the keys

    def arguments(self, queries: int, keys: int, values: int) -> dict[str, Any]:
        """Those of `rotated_heads`, for a product with so many columns of each."""
        cos, sin, head_dim, norms = self
        found = {"cos": cos, "sin": sin, "period": cos.shape[0], "head_dim": head_dim}
        found |= {"columns": queries + keys} if values else {}
        if norms is None:
            return found
        query, key = norms
        found |= {"eps": query.eps, "offset": query.offset}
        if not (torch.is_grad_enabled() and (query.gain.requires_grad or key.gain.requires_grad)):
            return found | {"query_gain": query.gain, "key_gain": key.gain, "queries": queries}
        spans = (query.gain, queries), (key.gain, keys + values)
        gains = [gain.expand(width // head_dim, -1) for gain, width in spans if width]
        return found | {"gain": torch.cat(gains).flatten()}


class FusedAttention(NamedTuple):
    module: Any
    inputs: list[Projection]
    output: Projection

    def run(
        self,
        rows: Rows,
        shape: tuple[int, ...],
        keywords: dict[str, Any],
        residual: Residual,
        relay: Relay | None = None,
    ) -> tuple[Tensor, Rows | None, Tensor | None]:
        """`shape` is (batch, sequence). The last result holds the attention's weights, if any."""
        module, keywords = self.module, dict(keywords)
        cos, sin = keywords.pop("position_embeddings")
        mask, cache = keywords.pop("attention_mask"), keywords.pop(module.cache_keyword, None)
        q, k, v = module.heads(self.inputs, rows, shape, cos, sin)
        if cache is not None:
            passed_on = {"kwargs": keywords} if "kwargs" in module.stock_names else {}
            stored = None if relay is None else append_token(cache, module.layer_idx, k, v)
            k, v = cache.update(k, v, module.layer_idx, **passed_on) if stored is None else stored
        k, v = module.keys_and_values(k, v)
        y, weights = _attend(module, q, k, v, mask, keywords, relay, is_static(cache))
        return *residual.after(self.output, y.flatten(2)), weights


def _attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    keywords: Any,
    relay: Relay | None,
    length_stays: bool,
) -> Any:
    file, options = module.stock_file, module.attention_options()
    function = file.ALL_ATTENTION_FUNCTIONS.get_interface(
        compat.attention_implementation(module.config), file.eager_attention_forward
    )
    dropout = module.attention_dropout if module.training else 0.0
    decodes = (
        q.shape[2] == 1 and isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[1] == 1
    )
    special = (keywords.get("position_bias"), options.get("softcap"), options.get("s_aux"))
    if decodes and name_of(function) == _SDPA and not dropout and all(x is None for x in special):
        suits = length_stays and relay is not None and q.dtype == k.dtype == v.dtype in DTYPES
        if suits and has_few_heads(*k.shape[:2]):
            return attend(q, k, v, mask, module.scaling).transpose(1, 2), None
        # Heads that share keys become rows of one query. With a mask, the cache would be copied.
        grouped = q.reshape(q.shape[0], k.shape[1], -1, q.shape[-1])
        mask = mask if relay is None else relay.additive(mask, q.dtype)
        y = F.scaled_dot_product_attention(grouped, k, v, mask, scale=module.scaling)
        return y.reshape(q.shape[0], 1, -1, v.shape[-1]), None
    options |= {"dropout": dropout, "scaling": module.scaling}
    return function(module, q, k, v, mask, **options, **keywords)


class Attention(Stacking):
    replaces = r"\w+Attention"
    vocabulary = f"""{SHARED_VOCABULARY} attn_logit_softcapping getattr head_dim k_norm k_proj
        num_attention_heads num_key_value_heads q_norm qkv_proj s_aux sinks sliding_window softcap
        v_proj"""

    @property
    def input_projections(self) -> tuple[str, ...]:
        return ("qkv_proj",) if "qkv_proj" in self.stock_names else ("q_proj", "k_proj", "v_proj")

    @property
    def cache_keyword(self) -> str:
        return "cache" if "cache" in self.stock_parameters else "past_key_values"

    def attention_options(self: Any) -> dict[str, Any]:
        """What the family passes to its attention function."""
        names, options = self.stock_names, {}
        if "sliding_window" in names:
            owner = self if hasattr(self, "sliding_window") else self.config
            options["sliding_window"] = getattr(owner, "sliding_window", None)
        if "softcap" in names:
            options["softcap"] = self.attn_logit_softcapping
        if "s_aux" in names:
            options["s_aux"] = self.sinks
        return options

    def read(self, x: Tensor, keywords: Any, constant: bool = False) -> FusedAttention | None:
        """None if a child has to be called, or the call is not as a decoder layer makes it."""
        usual = keywords.get("position_embeddings") is not None and "attention_mask" in keywords
        renamed = self.cache_keyword == "cache" and "past_key_values" in keywords
        if not usual or renamed or x.dim() != 3 or not is_dense(x):
            return None
        found = read_projections(self, (*self.input_projections, "o_proj"), constant)
        return FusedAttention(self, found[:-1], found[-1]) if found else None

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        rest = dict(keywords)
        x = arguments[0] if arguments else rest.pop("hidden_states", None)
        fused = self.read(x, rest) if len(arguments) < 2 and x is not None else None
        if fused is None:
            return super().forward(*arguments, **keywords)
        y, _, weights = fused.run(as_rows(x), x.shape[:2], rest, Residual())
        return y.view(*x.shape[:2], y.shape[-1]), weights

    def heads(
        self: Any, inputs: list[Projection], rows: Rows, shape: Any, cos: Tensor, sin: Tensor
    ) -> Heads:
        head_dim, joint = self.head_dim, stack(inputs)
        widths = [x.weight.shape[0] for x in inputs]
        if len(inputs) == 1:
            queries = self.config.num_attention_heads * head_dim
            widths = [queries, *[(widths[0] - queries) // 2] * 2]
        rotary = self._read_rotary(shape, cos, sin)

        def multiply(projection: Projection, widths: Sequence[int]) -> Tensor:
            if rotary is None or not (widths[0] or widths[1]):
                return projection.multiply(PROJECTION, rows)
            return projection.multiply(_ROTATED, rows, **rotary.arguments(*widths))

        if joint is None:
            alone = (widths[0], 0, 0), (0, widths[1], 0), (0, 0, widths[2])
            results = [multiply(*pair) for pair in zip(inputs, alone, strict=True)]
        else:
            results = list(multiply(joint, widths).split(widths, 1))
        q, k, v = (x.view(*shape, x.shape[1] // head_dim, head_dim) for x in results)
        if rotary is None:
            q, k = self._rotate_apart(q, k, cos, sin)
            return q, k, v.transpose(1, 2)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def keys_and_values(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """From the two tensors that a cache holds."""
        return first, second

    def _rotate_apart(self: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        """A hook on a head's norm sees the layout that its family gives it."""
        has_norms, is_gemma = "q_norm" in self.stock_names, "gemma" in self.stock_file.__name__
        if has_norms and not is_gemma:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        if has_norms and is_gemma:
            q, k = self.q_norm(q), self.k_norm(k)
        return self.stock_file.apply_rotary_pos_emb(q, k, cos, sin)

    def _read_rotary(self: Any, shape: Any, cos: Tensor, sin: Tensor) -> Rotary | None:
        """None unless the tables turn whole heads, which a tile can hold."""
        head_dim = self.head_dim
        # gpt-oss gives each angle once, and the others once for each half of a head.
        width = head_dim // 2 if "sinks" in self.stock_names else head_dim
        fits = cos.dim() == 3 and cos.shape[1] == shape[1] and cos.shape[2] == width
        if not fits or head_dim % 16 or head_dim > _WIDEST_HEAD:
            return None
        norms = None
        if "q_norm" in self.stock_names:
            query, key = read_norm(self.q_norm), read_norm(self.k_norm)
            if query is None or key is None or (query.eps, query.offset) != (key.eps, key.offset):
                return None
            norms = query, key
        return Rotary(cos.flatten(0, 1), sin.flatten(0, 1), head_dim, norms)
