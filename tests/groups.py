"""Ragged products for the tests, with poison outside their groups, and a demanding epilogue."""

import torch
from harness import DEVICE, offsets, operands, rand

import qgemm
import qgemm.language as ql

GROUPINGS = [[90, 0, 1300, 217, 0, 41], [1, 6, 123, 129], [0, 0, 0], [640]]


def indices(count, tokens, dtype=torch.int32):
    """Repeats, the usual padding, and entries far out of range."""
    index = torch.randint(tokens, (count,), device=DEVICE, dtype=dtype)
    index[3::17], index[5::29], index[7::31] = -1, tokens, torch.iinfo(dtype).max - 5
    return index


def ragged_m(sizes, n=264, k=136, before=0, after=0, gather=False, **orders):
    total = before + sum(sizes) + after
    tensors = operands(300 if gather else total, n, k, b_batch=(len(sizes),), **orders)
    if gather:
        tensors["a_index"] = indices(total, 300)
    else:
        tensors["a"][:before] = tensors["a"][total - after :] = torch.nan
    return tensors | {"cu_seqlens": offsets(sizes, before)}


def ragged_k(sizes, m=200, n=264, before=0, after=0, gather=False):
    total = before + sum(sizes) + after
    a, b = rand(m, 300 if gather else total, order="col"), rand(total, n, scale=0.1)
    b[:before], b[total - after :] = torch.inf, torch.nan
    if not gather:
        a[:, :before], a[:, total - after :] = torch.nan, torch.inf
    extra = {"a_index": indices(total, 300, torch.int64)} if gather else {}
    return {"a": a, "b": b, "cu_seqlens": offsets(sizes, before), **extra}


@qgemm.epilogue
def everything(acc, bias: ql.PerColumn, weight: ql.PerRow, residual: ql.Tile):
    z = acc + bias + ql.group_index() + ql.row_index() * 0.001
    gate, up = ql.split_halves(z)
    y = gate * up * weight + residual
    return z, y, ql.sum(ql.exp(-abs(z)), axis=0), ql.logsumexp(y * 0.1, axis=1), ql.max(y, axis=0)


def everything_for(tensors, rows, groups, n=256):
    return tensors | {
        "bias": rand(groups, n),
        "weight": rand(*rows),
        "residual": rand(*rows, n // 2),
    }
