"""A small decoder, in plain torch and with qgemm's modules and epilogues, on the same weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import qgemm
import qgemm.torch as qt
from qgemm.bench.cases import gate_halves

_LINEAR, _ROTARY = qgemm.Spec(), qgemm.Spec(epilogue=qgemm.epilogues.rotary)


class Block(nn.Module):
    def __init__(self, hidden: int, inner: int, heads: int, kv_heads: int, **like: Any) -> None:
        super().__init__()
        self.head_dim, self.heads = hidden // heads, [heads, kv_heads]
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(hidden, 1e-5, **like) for _ in range(2))
        widths = (heads + kv_heads) * self.head_dim, kv_heads * self.head_dim, hidden
        self.qk, self.v, self.o = (qt.Linear(hidden, width, False, **like) for width in widths)
        self.mlp = qt.GatedMLP(hidden, inner, **like)

    def _attend(self, qk: Tensor, v: Tensor, sequence: int) -> Tensor:
        qk, v = (x.view(len(x) // sequence, sequence, -1, self.head_dim) for x in (qk, v))
        q, k, v = (x.transpose(1, 2) for x in (*qk.split(self.heads, 2), v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2).flatten(2).flatten(0, 1)

    def plain(self, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
        h, c, s = self.attention_norm(x), cos[positions, None], sin[positions, None]
        low, high = F.linear(h, self.qk.weight).unflatten(-1, (-1, self.head_dim)).chunk(2, -1)
        qk = torch.cat([low * c - high * s, high * c + low * s], -1).to(x.dtype)
        x = x + F.linear(self._attend(qk, F.linear(h, self.v.weight), len(cos)), self.o.weight)
        z = F.linear(self.mlp_norm(x), self.mlp.gate_up_proj.weight)
        return x + F.linear(gate_halves(z), self.mlp.down_proj.weight)

    def fused(self, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
        h, angles = self.attention_norm(x), {"cos": cos, "sin": sin, "positions": positions}
        qk = qgemm.matmul(
            _ROTARY, angles, a=h, b=self.qk.weight.mT, head_dim=self.head_dim, halves=True
        )
        x = qgemm.matmul(_LINEAR, a=self._attend(qk, self.v(h), len(cos)), b=self.o.weight.mT, c=x)
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    """Both of its forms take flat tokens and their targets, and return the loss."""

    def __init__(
        self, layers: int, vocabulary: int, sequence: int, device: str, **sizes: int
    ) -> None:
        super().__init__()
        like: dict[str, Any] = {"device": device, "dtype": torch.bfloat16}
        hidden, pairs = sizes["hidden"], sizes["hidden"] // sizes["heads"] // 2
        self.embedding = nn.Embedding(vocabulary, hidden, **like)
        self.blocks: Any = nn.ModuleList(Block(**sizes, **like) for _ in range(layers))
        self.norm = nn.RMSNorm(hidden, 1e-5, **like)
        self.head = nn.Linear(hidden, vocabulary, False, **like)
        rates = 1e4 ** -(torch.arange(pairs, device=device) / pairs)
        angles = torch.arange(sequence, device=device)[:, None] * rates
        self.cos, self.sin = angles.cos(), angles.sin()

    def _hidden_states(self, tokens: Tensor, fused: bool) -> Tensor:
        x = self.embedding(tokens)
        positions = torch.arange(len(tokens), device=tokens.device) % len(self.cos)
        for block in self.blocks:
            x = (block.fused if fused else block.plain)(x, self.cos, self.sin, positions)
        return self.norm(x)

    def plain(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self._hidden_states(tokens, False)).float(), targets)

    def fused(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return qt.linear_cross_entropy(self._hidden_states(tokens, True), self.head.weight, targets)
