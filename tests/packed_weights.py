"""Checkpoints of random codes, packed as docs/packed.md describes, with the weights they mean."""

import torch

from qgemm import PackedWeight


def words(codes, bits):
    """Along the last axis, lowest bits first."""
    each = 32 // bits
    shifts = torch.arange(each) * bits
    return (codes.unflatten(-1, (-1, each)) << shifts).sum(-1).to(torch.int32)


def group_index(order, experts, k, size):
    if order == "unequal":
        places = torch.rand(*experts, k).argsort()
        return places.masked_fill(places == 0, k - 1) // size  # the first group is one short
    if order == "each":
        return torch.stack([torch.randperm(k) // size for _ in range(experts[0])])
    return (torch.randperm(k) if order == "shared" else torch.arange(k)).expand(*experts, k) // size


def gptq(*shape, size=32, bits=4, order="none"):
    """`order` is "none", "shared" by any experts, one for "each", or groups of "unequal" sizes."""
    *experts, n, k = shape
    by_group = (*experts, n, -(-k // size))
    codes, zeros = torch.randint(2**bits, shape), torch.randint(2**bits, by_group)
    scales = ((torch.rand(by_group) + 0.5) * 2.0**-bits * k**-0.5).half()
    index = group_index(order, experts, k, size)
    at = index[..., None, :].expand(shape)
    tensors = {"qweight": words(codes, bits).mT, "qzeros": words(zeros.mT, bits)}
    tensors |= {"scales": scales.mT, "g_idx": index.int()}
    return tensors, (codes - zeros.gather(-1, at)) * scales.gather(-1, at).float()


def weight(kind, *shape, size=None):
    """`kind` is a format, or an order of `gptq`."""
    if kind in ("shared", "each", "unequal"):
        tensors = gptq(*shape, size=size or 32, order=kind)[0]
        return PackedWeight.from_checkpoint("gptq_v2", tensors)
    return PackedWeight.quantize(torch.randn(shape) * shape[-1] ** -0.5, kind, size)
