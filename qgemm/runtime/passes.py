"""Launches the kernels of `combine`, `quantize` and `dequantize`, and caches their launches."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from qgemm import compat
from qgemm.errors import SpecError
from qgemm.frontend.formats import dtypes
from qgemm.frontend.routing import combine_in_torch
from qgemm.frontend.storage import ALIGNMENT, Order, Storage, is_aligned, view_of
from qgemm.runtime.cache import launcher_for
from qgemm.runtime.compiler import PassRecipe
from qgemm.runtime.device import target_of
from qgemm.runtime.rehearsal import current_rehearsal, takes_kernels
from qgemm.values import BoundedCache

MAX_TOP_K = 64
_prepared: BoundedCache[tuple[Callable[..., None], list[int]]] = BoundedCache()


def in_memory(**tensors: Tensor | None) -> list[Any]:
    """A pass's inputs, with copies of those whose memory is not their value."""
    return [None if x is None else compat.materialized(x, name) for name, x in tensors.items()]


def run_pass(
    name: str,
    option: Hashable,
    tensors: Mapping[str, Tensor | None],
    vectors: tuple[Order, ...] = (),
) -> None:
    """Every tensor has the same leading dimensions, or none.

    `vectors` are the orders in which the kernel can load the first one 16 bytes at a time.
    """
    given = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    if rehearsal := current_rehearsal():
        gpu, batches = rehearsal.target, {key: _as_batch(x) for key, x in given.items()}
        storages = _describe(batches, vectors)[0]
        return rehearsal.on_pass(PassRecipe(gpu.arch, gpu.chip, name, storages, option))
    index = next(iter(given.values())).device.index
    if compat.current_device() != index:
        with torch.cuda.device(index):
            return run_pass(name, option, given, vectors)
    gpu, pointers = target_of(index), list(map(Tensor.data_ptr, given.values()))
    layouts = [(key, tensor.shape, tensor.stride(), tensor.dtype) for key, tensor in given.items()]
    fingerprint = (name, option, vectors, index, gpu.arch, pointers[0] % ALIGNMENT, *layouts)
    found = _prepared.get(fingerprint)
    if found is None:
        batches = {key: _as_batch(tensor) for key, tensor in given.items()}
        storages, views = _describe(batches, vectors)
        found = launcher_for(PassRecipe(gpu.arch, gpu.chip, name, storages, option)), views
        originals, pointers = pointers, list(map(Tensor.data_ptr, batches.values()))
        if pointers == originals:  # else a tensor was copied, as it must be at every call
            _prepared.keep(fingerprint, found)
    launcher, views = found
    launcher(pointers, views, compat.current_stream(index))


def launch_combine(y: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    y, positions, weights = in_memory(y=y, positions=positions, weights=weights)
    if not takes_kernels(y):
        return combine_in_torch(y, positions, weights)
    tokens, top_k = positions.shape
    if top_k > MAX_TOP_K or y.dtype == torch.float64:
        raise SpecError(
            f"y is {y.dtype} with a top_k of {top_k}; the GPU takes at most float32 and {MAX_TOP_K}"
        )
    out = y.new_empty((tokens, y.shape[1]))
    if y.numel() == 0:
        return out.zero_()
    tensors = {"y": y, "positions": positions, "weights": weights, "out": out}
    run_pass("combine", top_k, tensors, vectors=("row",))
    return out


def _as_batch(tensor: Tensor) -> Tensor:
    tensor = torch.atleast_2d(tensor.detach())
    tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return tensor.flatten(0, -3) if tensor.dim() > 2 else tensor[None]


def _describe(
    batches: Mapping[str, Tensor], vectors: tuple[Order, ...]
) -> tuple[tuple[Storage, ...], list[int]]:
    storages: list[Storage] = []
    views: list[int] = []
    for key, tensor in batches.items():
        view = view_of(tensor[0], ())
        assert view is not None
        view = view._replace(
            matrices=len(tensor), matrix_stride=tensor.stride(0) * (len(tensor) > 1)
        )
        order: Order = (
            "row" if view.column_stride == 1 else "col" if view.row_stride == 1 else "strided"
        )
        whole_vectors = view.lines(order)[0] * tensor.element_size() % ALIGNMENT == 0
        aligned = order in vectors and not storages and whole_vectors
        aligned = aligned and is_aligned(tensor, view, order)
        order = order if aligned or order == "row" else "strided"
        storages.append(Storage(key, dtypes.name_of(tensor.dtype), order, aligned, "own"))
        views += view
    return tuple(storages), views
