"""Copies of tensors that a kernel cannot tell from the originals."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.compat import reach_of
from qgemm.tuning.timing import MAX_CALLS

_L2_MULTIPLE = 3  # inputs rotate through this many times L2, so that each call reads from HBM
_KEPT_ALIGNMENT = 64  # bytes; what both of torch's allocators give


class _Span(NamedTuple):
    """Tensors whose memory overlaps, and the addresses that they span."""

    tensors: list[Tensor]
    start: int
    end: int


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Mapping | tuple | list):
        parts = nest.values() if isinstance(nest, Mapping) else nest
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [nest] if isinstance(nest, Tensor) else []


def _replaced(nest: Any, copies: Mapping[int, Tensor]) -> Any:
    if isinstance(nest, Mapping):
        return {name: _replaced(part, copies) for name, part in nest.items()}
    if isinstance(nest, tuple | list) and tensors_in(nest):
        make = getattr(nest, "_make", type(nest))  # a named tuple, such as a Routing
        return make(_replaced(part, copies) for part in nest)
    return copies[id(nest)] if isinstance(nest, Tensor) else nest


def memory_of(tensor: Tensor) -> Tensor:
    """All the bytes of the allocation that a tensor lies in."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _spans(tensors: Sequence[Tensor]) -> list[_Span]:
    found: list[_Span] = []
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        span = _Span([tensor], tensor.data_ptr(), tensor.data_ptr() + reach_of(tensor))
        if found and span.start < found[-1].end:
            members, start, end = found.pop()
            span = _Span([*members, tensor], start, max(end, span.end))
        found.append(span)
    return found


def spanned_bytes(nest: Any) -> int:
    return sum(span.end - span.start for span in _spans(tensors_in(nest)))


def replicate(
    tensors: Mapping[str, Any], device: torch.device | str, only: Sequence[Tensor] | None = None
) -> dict[str, Any]:
    """Copies with the same strides, alignment and overlaps, and no gradients.

    With `only`, tensors that share no memory with those are passed on as they are.
    """
    copies: dict[int, Tensor] = {}
    for members, start, end in _spans(tensors_in(dict(tensors))):
        if only is not None and not {id(t) for t in only} & {id(t) for t in members}:
            copies |= {id(tensor): tensor.detach() for tensor in members}
            continue
        origin = start - start % _KEPT_ALIGNMENT
        memory = torch.empty(end - origin, dtype=torch.uint8, device=device)
        for tensor in members:
            at, length = tensor.data_ptr() - origin, reach_of(tensor)
            first = tensor.storage_offset() * tensor.element_size()
            memory[at : at + length].copy_(memory_of(tensor)[first : first + length])
            copies[id(tensor)] = torch.empty(0, dtype=tensor.dtype, device=device).set_(
                memory.untyped_storage(), at // tensor.element_size(), tensor.shape, tensor.stride()
            )
    return _replaced(tensors, copies)


def input_sets(tensors: Mapping[str, Any], l2_bytes: int) -> list[dict[str, Any]]:
    """Enough copies to exceed L2. None of them writes the user's memory."""
    device, nbytes = tensors["a"].device, max(spanned_bytes(dict(tensors)), 1)
    count = min(math.ceil(_L2_MULTIPLE * l2_bytes / nbytes), MAX_CALLS)
    first = replicate(tensors, device, only=tensors_in(tensors.get("out")))
    return [first, *(replicate(tensors, device) for _ in range(count - 1))]
