"""Joins packed weights along n, so that layers with one input run as one product."""

from collections.abc import Sequence

import torch

from qgemm.frontend.packed.weight import PackedWeight, settled

_ALONG_N = ("codes", "scales", "zeros")  # n is their last axis; the others serve every row


def concatenate(weights: Sequence[PackedWeight]) -> PackedWeight | None:
    """None if they differ in format, K, device, activation order or global scale."""
    first = weights[0]
    if not all(_fit_together(first, other) for other in weights[1:]):
        return None
    tensors = dict(first.parts)
    for name in tensors.keys() & _ALONG_N:
        parts = [weight.parts[name] for weight in weights]
        k_major = name == "codes" or first.layout.format.micro
        tensors[name] = torch.cat([x.mT for x in parts], -2).mT if k_major else torch.cat(parts, -1)
    return settled(first.layout, tensors)


def split(weight: PackedWeight, sizes: Sequence[int]) -> list[PackedWeight]:
    """Views of its rows, which share its memory."""
    parts = {
        name: x.split(list(sizes), -1) if name in _ALONG_N else [x] * len(sizes)
        for name, x in weight.parts.items()
    }
    by_weight = zip(*parts.values(), strict=True)
    return [PackedWeight(weight.layout, dict(zip(parts, x, strict=True))) for x in by_weight]


def _fit_together(first: PackedWeight, second: PackedWeight) -> bool:
    if first.layout is not second.layout or first.parts.keys() != second.parts.keys():
        return False
    for name, x in first.parts.items():
        y = second.parts[name]
        if (x.shape[:-1], x.dtype, x.device) != (y.shape[:-1], y.dtype, y.device):
            return False
        if name not in _ALONG_N and not (x.is_meta or torch.equal(x, y)):
            return False
    return True
