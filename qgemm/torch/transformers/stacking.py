"""Lays parameters end to end, so that the projections of one input can be one product.

Each parameter keeps a storage of its own, which is a slice of the stack's. As views of one
storage, some savers would take them for tied weights, and drop all but the first.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

# By device and address. The slices keep a stack's storage alive.
_stacks: WeakValueDictionary[tuple[torch.device, int], torch.UntypedStorage] = WeakValueDictionary()


def _are_alike(parts: Sequence[Any]) -> bool:
    first = parts[0]
    return all(
        type(x) is nn.Parameter
        and (x.dtype, x.device, x.shape[1:]) == (first.dtype, first.device, first.shape[1:])
        and x.is_contiguous()
        for x in parts
    )


def _storage_of(parts: Sequence[Any]) -> torch.UntypedStorage | None:
    """The stack that these fill, in this order."""
    if not _are_alike(parts):
        return None
    start = address = parts[0].data_ptr()
    for part in parts:
        if part.data_ptr() != address:
            return None
        address += part.nbytes
    storage = _stacks.get((parts[0].device, start))
    return storage if storage is not None and storage.nbytes() == address - start else None


def lay_end_to_end(parts: Sequence[Any]) -> None:
    """Moves the parameters' memory. It leaves alone any that other processes share."""
    if len(parts) < 2 or not _are_alike(parts) or _storage_of(parts) is not None:
        return
    movable = (x.numel() and (x.is_cuda or (x.is_cpu and not x.is_shared())) for x in parts)
    if not all(movable) or any(x.nbytes % 16 for x in parts):
        return
    with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
        storage = torch.cat(list(parts)).untyped_storage()
        for part, end in zip(parts, accumulate(x.nbytes for x in parts), strict=True):
            part.data = part.new_empty(0).set_(storage[end - part.nbytes : end], 0, part.shape)
    _stacks[parts[0].device, storage.data_ptr()] = storage


def _whole(storage: torch.UntypedStorage, parts: Sequence[Tensor]) -> Tensor:
    shape = sum(len(x) for x in parts), *parts[0].shape[1:]
    return parts[0].new_empty(0).set_(storage, 0, shape)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, storage: torch.UntypedStorage, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts)  # so that autograd notices a change in place
        return _whole(storage, parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, *gradient.split([len(x) for x in ctx.saved_tensors])


def stacked(parts: Sequence[Any]) -> Tensor | None:
    """`torch.cat(parts)`, if that takes no copy. A compiled graph cannot know the addresses."""
    storage = None if torch.compiler.is_compiling() else _storage_of(parts)
    if storage is None or len({x.requires_grad for x in parts}) > 1:
        return None
    if parts[0].requires_grad and torch.is_grad_enabled():
        return _Stack.apply(storage, *parts)
    return _whole(storage, parts)
