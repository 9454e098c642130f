"""Launches the one-pass kernels."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from qgemm.frontend import dtypes
from qgemm.frontend.storage import ALIGNMENT, Order, Storage, is_aligned, view_of
from qgemm.runtime.cache import launcher_for
from qgemm.runtime.compiler import PassRecipe
from qgemm.runtime.device import target_of


def run_pass(
    name: str, option: Hashable, tensors: Mapping[str, Tensor | None], vectors: bool = True
) -> None:
    """Every tensor has the same leading dimensions, or none. `vectors` allows 16-byte loads."""
    storages: list[Storage] = []
    views: list[int] = []
    kept = []
    for key, given in tensors.items():
        if given is None:
            continue
        tensor = torch.atleast_2d(given.detach())
        tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        tensor = tensor.flatten(0, -3) if tensor.dim() > 2 else tensor[None]
        view = view_of(tensor[0], ())
        assert view is not None
        view = view._replace(
            matrices=len(tensor), matrix_stride=tensor.stride(0) * (len(tensor) > 1)
        )
        order: Order = "row" if view.column_stride == 1 else "strided"
        whole_vectors = view.columns * tensor.element_size() % ALIGNMENT == 0
        aligned = vectors and not storages and whole_vectors and is_aligned(tensor, view, order)
        storages.append(Storage(key, dtypes.name_of(tensor.dtype), order, aligned, "own"))
        views += view
        kept.append(tensor)
    device = kept[0].device
    with torch.cuda.device(device):
        gpu = target_of(device.index)
        launcher = launcher_for(PassRecipe(gpu.arch, gpu.chip, name, tuple(storages), option))
        launcher(
            [tensor.data_ptr() for tensor in kept], views, torch.cuda.current_stream().cuda_stream
        )
