"""Appends one token to a static cache of keys and values, in one launch where it can."""

import torch
from torch import Tensor

from qgemm.frontend.storage import ALIGNMENT
from qgemm.runtime.modes import involves_torch
from qgemm.runtime.passes import run_pass

_MOST_BYTES = 64 << 10  # of one token's keys: past this, one CTA is slower than torch's kernels


def append(keys: Tensor, values: Tensor, length: Tensor, k: Tensor, v: Tensor) -> None:
    """All are (batch, heads, tokens, head_dim), but for `length`, which it advances."""
    if not _suits_kernel(keys, values, length, k, v):
        keys.index_copy_(2, length.view(1), k)
        values.index_copy_(2, length.view(1), v)
        length.add_(1)
        return
    tensors = {"k": k[:, :, 0], "v": v[:, :, 0], "keys": keys, "values": values, "length": length}
    run_pass("append", None, tensors)
    torch.autograd.graph.increment_version([keys, values, length])


def _suits_kernel(keys: Tensor, values: Tensor, length: Tensor, k: Tensor, v: Tensor) -> bool:
    lines = keys, values, k, v
    if not (k.is_cuda and 0 < k.nbytes <= _MOST_BYTES) or involves_torch([*lines, length]):
        return False
    batch, heads, _, width = keys.shape
    return (
        k.shape == v.shape == (batch, heads, 1, width)
        and keys.shape == values.shape
        and keys.is_contiguous()
        and values.is_contiguous()
        and (length.device, length.dtype) == (k.device, torch.int64)
        and all((x.device, x.dtype) == (k.device, k.dtype) and _is_vectors(x) for x in lines)
    )


def _is_vectors(x: Tensor) -> bool:
    """Whether each line is contiguous, and whole aligned vectors."""
    counts = x.shape[-1], x.stride(0), x.stride(1)
    aligned = not any(count * x.itemsize % ALIGNMENT for count in counts)
    return aligned and x.stride(-1) == 1 and x.data_ptr() % ALIGNMENT == 0
