"""Lays parameters end to end, so that the projections of one input can be one product.

Each parameter keeps a storage of its own, which is a slice of the stack's. As views of one
storage, some savers would take them for tied weights, and drop all but the first.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from qgemm.frontend.packed.joining import concatenate, split
from qgemm.frontend.packed.weight import PackedWeight

# By device and address. The slices keep a stack's storage alive.
_stacks: WeakValueDictionary[tuple[torch.device, int], torch.UntypedStorage] = WeakValueDictionary()
# By the first of the views that layers hold: the whole, and the other views.
_packed_stacks: WeakKeyDictionary[PackedWeight, tuple[PackedWeight, list[PackedWeight]]] = (
    WeakKeyDictionary()
)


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
    shape: Any = sum(len(x) for x in parts), *parts[0].shape[1:]
    return parts[0].new_empty(0).set_(storage).view(shape)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, storage: torch.UntypedStorage, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts)  # so that autograd notices a change in place
        return _whole(storage, parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, *gradient.split([len(x) for x in ctx.saved_tensors])


def join_packed(layers: Sequence[Any]) -> None:
    """Gives `PackedLinear`s views of one weight, unless they would have to share a scale."""
    weights = [layer.weight for layer in layers]
    if len(weights) < 2 or _packed_whole(weights) is not None:
        return
    apart = any(x.parts.keys() - {"codes", "scales", "zeros", "levels"} for x in weights)
    # An unaligned view would be copied whenever it is multiplied alone.
    if apart or any(x.shape[0] % 16 for x in weights) or not (whole := concatenate(weights)):
        return
    views = split(whole, [x.shape[0] for x in weights])
    for layer, view in zip(layers, views, strict=True):
        layer.hold("weight", view)
    _packed_stacks[views[0]] = whole, views[1:]


def _packed_whole(parts: Sequence[Any]) -> PackedWeight | None:
    whole, others = _packed_stacks.get(parts[0], (None, []))
    return whole if list(map(id, others)) == list(map(id, parts[1:])) else None


def stacked(parts: Sequence[Any]) -> Any:
    """`torch.cat(parts)` if that takes no copy, else None. A graph cannot know the addresses."""
    if torch.compiler.is_compiling():
        return None
    if type(parts[0]) is PackedWeight:
        return _packed_whole(parts)
    storage = _storage_of(parts)
    if storage is None or len({x.requires_grad for x in parts}) > 1:
        return None
    if parts[0].requires_grad and torch.is_grad_enabled():
        return _Stack.apply(storage, *parts)
    return _whole(storage, parts)
