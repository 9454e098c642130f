"""Makes a product's copies: by qgemm's own kernel where they transpose, which torch does slowly."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qgemm.compat import current_stream, empty_cuda
from qgemm.frontend.storage import ALIGNMENT, Copy, Order, Storage, View, address_of
from qgemm.planner.target import Target
from qgemm.runtime.cache import launcher_for
from qgemm.runtime.compiler import PassRecipe
from qgemm.runtime.device import target_of

_BITS_AS = {1: "uint8", 2: "float16", 4: "float32"}  # one kernel serves every type of a size
_LEAST_RANK = 2  # of the batch, so that nearly all share a kernel


class Transposition(NamedTuple):
    recipe: PassRecipe
    table: list[int]
    result: Tensor  # on the meta device


def plan_transposition(copy: Copy, tensor: Tensor, gpu: Target) -> Transposition | None:
    """What gives `copy.make(tensor)`. None if both run along the same dimension."""
    size, batch = tensor.element_size(), copy.shape[:-2]
    if size not in _BITS_AS or tensor.numel() == 0:
        return None
    address, result = address_of(tensor), copy.make(tensor.new_empty(0, device="meta"))
    x = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    x = x if batch else x.view(-1, x.shape[-1])  # its batches were flattened into rows
    x = x[tuple(slice(extent) for extent in copy.shape[-x.dim() :])].expand(*batch, -1, -1)
    x, out = (x, result.mT) if copy.order == "col" else (x.mT, result)
    (*_, rows, columns), (*strides, row_stride, column_stride) = x.shape, x.stride()
    if min(rows, columns) == 1 or not 0 < column_stride < row_stride:
        return None

    levels = [level for level in zip(batch, strides, strict=True) if level[0] > 1][::-1]
    levels += [(1, 0)] * (_LEAST_RANK - len(levels))
    steps = columns, row_stride, *(stride for _, stride in levels)
    order: Order = "row" if column_stride == 1 else "strided"
    aligned = order == "row" and not any(
        x % ALIGNMENT for x in (address, *(size * s for s in steps))
    )
    storages = (
        Storage("x", _BITS_AS[size], order, aligned),
        Storage("out", _BITS_AS[size], "row", True, "own"),
    )
    lines, length, pitch = *out.shape[-2:], out.stride(-2)
    table = [
        *View(rows, columns, row_stride, column_stride),
        *View(lines, length, pitch, 1, out.shape[:-2].numel(), lines * pitch),
        *(entry for level in levels for entry in level),
    ]
    recipe = PassRecipe(gpu.arch, gpu.chip, "transpose", storages, len(levels))
    return Transposition(recipe, table, result)


class Copier:
    """One copy of a launch, whose source has the same shape and strides at every call."""

    def __init__(self, copy: Copy, device: int, matters: bool = True) -> None:
        """Unless an empty source's copy `matters`, it is not even cleared."""
        self._copy, self._device, self._matters = copy, device, matters
        self._ways: dict[int, Callable[[Tensor], Tensor]] = {}  # by the source's alignment

    def __call__(self, tensor: Tensor) -> Tensor:
        offset = tensor.data_ptr() % ALIGNMENT
        if offset not in self._ways:
            self._ways[offset] = self._prepare(tensor)
        return self._ways[offset](tensor)

    def _prepare(self, tensor: Tensor) -> Callable[[Tensor], Tensor]:
        import tvm_ffi

        device = self._device
        if not tensor.numel():
            nbytes = self._copy.make(tensor.new_empty(0, device="meta")).untyped_storage().nbytes()
            allocate = partial(empty_cuda, (nbytes,), (1,), torch.uint8)
            return lambda _: allocate().zero_() if self._matters else allocate()
        planned = plan_transposition(self._copy, tensor, target_of(device))
        if planned is None:
            return torch.no_grad()(self._copy.make)
        launcher, table = launcher_for(planned.recipe), tvm_ffi.Array(planned.table)
        like = planned.result
        shape, strides, dtype = like.shape, like.stride(), like.dtype
        padded = (like.untyped_storage().nbytes() // like.element_size(),)

        def transpose(source: Tensor) -> Tensor:
            memory = empty_cuda(padded, (1,), dtype)
            launcher((source.data_ptr(), memory.data_ptr()), table, current_stream(device))
            return memory.as_strided(shape, strides)

        return transpose
