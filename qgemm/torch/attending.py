"""Attention for one new token, as two products.

torch's kernels give each head one CTA, which walks the whole cache. With few heads that leaves most
of the GPU idle. Here the heads that share keys are the rows of one product, which spreads over it.
Each length of the cache is planned anew, so it is for caches whose length stays.
"""

import math

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.spec import Spec
from qgemm.frontend.storage import ALIGNMENT
from qgemm.torch.heads import logits_buffer
from qgemm.torch.products import product

DTYPES = torch.bfloat16, torch.float16  # fp32 would be multiplied as TF32
_FEW_HEADS = 64  # of keys, in the whole batch: at twice as many, torch's kernel tied on an H200


@epilogue
def attention_weights(
    acc: ql.Value,
    scale: ql.Scalar,
    seen: ql.PerColumn | None = None,
    bias: ql.PerColumn | None = None,
) -> ql.Value:
    """As in torch, a row that sees nothing gets zeros."""
    scores = acc * scale if bias is None else acc * scale + bias
    scores = scores if seen is None else ql.where(seen, scores, -math.inf)
    weights = ql.exp(scores - ql.logsumexp(scores, axis=1, keepdim=True))
    return ql.where(scores == -math.inf, 0.0, weights)


_WEIGHTS, _PLAIN = Spec(epilogue=attention_weights), Spec()


def has_few_heads(batch: int, kv_heads: int) -> bool:
    return batch * kv_heads <= _FEW_HEADS


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """`F.scaled_dot_product_attention` with `enable_gqa`, for a mask that all heads share.

    All are (batch, heads, tokens, head_dim), and q has one token.
    """
    batch, kv_heads, length, _ = k.shape
    tensors = {"a": q[:, :, 0].unflatten(1, (kv_heads, -1)), "b": k.mT}
    if mask is not None:
        tensors["seen" if mask.dtype == torch.bool else "bias"] = mask[:, :, 0]
    if length * q.itemsize % ALIGNMENT:
        rows = logits_buffer(q, batch * q.shape[1], length)
        tensors["out"] = rows.unflatten(0, tensors["a"].shape[:3])
    weights = product(_WEIGHTS, tensors | {"scale": scale})
    return product(_PLAIN, {"a": weights, "b": v}).view(*q.shape[:3], v.shape[-1])
