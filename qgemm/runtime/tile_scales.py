"""Launches the pass that tiles an operand's MX or NVFP4 scales, before the product."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from qgemm.compat import current_stream, empty_cuda
from qgemm.frontend.call import Call
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.scales import TILE_COLUMNS
from qgemm.frontend.storage import Order, Storage, address_of
from qgemm.lowering.placement import Placed
from qgemm.lowering.tiled_scales import given_view, index_view, is_gathered, ragged_axis
from qgemm.planner.target import Target
from qgemm.runtime.cache import launcher_for
from qgemm.runtime.compiler import PassRecipe


class ScaleTiler:
    """For one launch, whose tensors have the same shapes, strides and alignment at every call."""

    def __init__(self, call: Call, place: Placed, gpu: Target) -> None:
        operand, shapes = call.operands[place.storage.name[0] == "b"], call.shapes
        tensor, given = call.arguments[operand.scale_key], given_view(call, operand)
        ragged, gathered = ragged_axis(call, operand), is_gathered(call, operand)
        assert given is not None
        steps = [address_of(tensor), given.matrix_stride]
        if not operand.blocked:  # a ragged K's groups start at any byte
            steps += [given.row_stride, given.column_stride != 1 or ragged == "k"]
        in_words = not any(step % TILE_COLUMNS for step in steps)
        order: Order = "blocked" if operand.blocked else "strided"
        storages = [Storage("x", "uint8", order, in_words, "repeated")]
        views = [given if gathered else given._replace(repeat=1)]

        names: list[str] = [x for x in ("cu_seqlens", "offs") if ragged and x in call.arguments]
        names += ["a_index"] * gathered
        for name in names:
            view, dtype = index_view(call, name), dtypes.name_of(call.arguments[name].dtype)
            assert view is not None
            storages.append(Storage(name, dtype, batching="repeated"))
            views.append(view)
        storages.append(Storage("out", "uint8", "row", True, "own"))
        views.append(place.view)

        geometry = call.geometry(operand)
        sizes = shapes.m if operand.name == "a" else shapes.n, shapes.k, math.prod(shapes.groups)
        nbytes = tensor.numel() if geometry.ragged else given.rows * given.columns
        option = ragged, operand.scale.block
        self.recipe = PassRecipe(gpu.arch, gpu.chip, "tilescales", tuple(storages), option)
        self.table = [*(x for view in views for x in view), *sizes, geometry.rows, nbytes]
        self.inputs = operand.scale_key, *names
        self.nbytes = place.view.matrices * place.view.matrix_stride

    @cached_property
    def _prepared(self) -> tuple[Callable[..., None], Any]:
        import tvm_ffi

        return launcher_for(self.recipe), tvm_ffi.Array(self.table)

    def __call__(self, tensors: Mapping[str, Any], device: int) -> Tensor:
        (launcher, table), tiles = self._prepared, empty_cuda((self.nbytes,), (1,), torch.uint8)
        pointers = *(tensors[name].data_ptr() for name in self.inputs), tiles.data_ptr()
        launcher(pointers, table, current_stream(device))
        return tiles
