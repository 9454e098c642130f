"""The outputs of a product that has no tiles, and so no launch. Nothing here waits for the GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qgemm.frontend.call import Call
from qgemm.frontend.formats.scales import boundaries
from qgemm.frontend.ir.reductions import REDUCTIONS


class EmptyProduct:
    """Reductions get the result of nothing, and any rows of a matrix, being unowned, zeros."""

    def __init__(self, call: Call) -> None:
        self._spec, self._shapes, self._device = call.spec, call.shapes, call.device
        self._outputs = list(zip(call.program.outputs, call.results, strict=True))

    def fill(self, outputs: Sequence[Tensor], tensors: Mapping[str, Any]) -> None:
        for tensor, (output, result) in zip(outputs, self._outputs, strict=True):
            if not result.given and not output.quantized:
                tensor.zero_()
            if output.k:  # it has columns, so no row is owned
                continue
            if output.reduction and output.axis == 1:
                written = self._written(tensor, tensors)
                tensor.masked_fill_(written, REDUCTIONS[output.reduction].of_nothing)
            elif output.reduction:
                tensor.fill_(REDUCTIONS[output.reduction].of_nothing)

    def _written(self, out: Tensor, tensors: Mapping[str, Any]) -> Tensor:
        """A mask of the entries of a row reduction's output that owned rows would write."""
        spec, m = self._spec, self._shapes.m
        rows = torch.arange(m, device=self._device)
        first: Tensor | int = 0
        end: Tensor | int = tensors["counts"][:, None] if spec.varlen == "masked" else m
        if spec.varlen == "m":
            bounds = boundaries(tensors, m)
            first, end = bounds[0], bounds[-1]
        owned = (rows >= first) & (rows < end)
        if not spec.scatter:
            return owned
        *batch, length = out.shape
        index = tensors["out_index"].long()
        index = torch.where(owned & (index >= 0) & (index < length), index, length)
        written = owned.new_zeros((*batch, length + 1))
        return written.scatter_(-1, index.expand(*batch, m), True)[..., :length]
