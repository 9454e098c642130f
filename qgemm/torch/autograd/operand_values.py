"""What the tensor cores multiplied in place of an operand that is quantised or has a prologue.

A backward pass makes these values again, and is then that of a plain product. A narrow weight's
are made a slice of K at a time, so that it is never held whole in 16 bits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qgemm.frontend.call import Call
from qgemm.frontend.formats.scales import boundaries, k_last, locate, take
from qgemm.frontend.operands import Operand, sixteen_bit_type
from qgemm.frontend.prologue_pass import OPERAND, as_epilogue
from qgemm.frontend.shapes import Shapes
from qgemm.frontend.sizes import known
from qgemm.frontend.slicing import depth_slices, depth_slicing
from qgemm.frontend.spec import variant
from qgemm.reference import gather_rows
from qgemm.torch.autograd.operand_gradients import Like, Matmul, cast, empty_product, groups_of

Arguments = Mapping[str, Any]

_RANKS = {"per_row": 1, "per_column": 1, "tile": 2, "blocks": 2}


def is_quantized(operand: Operand) -> bool:
    return bool(operand.scale) or operand.element.narrow


class OperandValues:
    """It holds no tensor. Autograd follows the values to the operand and the prologue's tensors."""

    def __init__(self, call: Call, operand: Operand, matmul: Matmul) -> None:
        name, spec = operand.name, call.spec
        self._operand, self._matmul, self._varlen = operand, matmul, spec.varlen
        self._geometry, self._domain = call.geometry(operand), call.domain(name)
        self._prologue = operand.prologue and operand.prologue.bare()
        self.has_prologue = self._prologue is not None
        self.gathers = name == "a" and spec.gather and self.has_prologue
        exact = operand.bits == 64
        self._dtype = (operand.element if exact else sixteen_bit_type(call.operands)).dtype
        self.arguments = tuple(self._prologue.program.arguments) if self._prologue else ()
        self.keys = (name, operand.scale_key, operand.global_key, *self.arguments)
        is_weight = name == "b" and operand.element.narrow and spec.varlen != "k"
        is_weight = is_weight and not known(call.shapes.k == 0)
        self._slicing = depth_slicing(call) if is_weight else None
        self.slices: Sequence[slice | None] = [None]  # of K; None is all of it
        if self._slicing:
            self.slices = depth_slices(int(call.shapes.k), self._slicing.step)

    def whole(self, saved: Arguments) -> Tensor:
        operand = self._operand
        if not self._prologue:
            return self._decoded(operand, saved) if is_quantized(operand) else saved[operand.name]
        source = self._decoded(operand, saved)
        if not self.gathers:
            return self._through_prologue(self._prologue, source, saved)
        index = saved["a_index"]
        exists = ((index >= 0) & (index < source.shape[-2]))[..., None]
        if source.requires_grad:  # so that the gradients of repeated rows are summed in fp32
            source = cast(source, torch.promote_types(source.dtype, torch.float32))
        source = gather_rows(source, index)
        return torch.where(exists, self._through_prologue(self._prologue, source, saved), 0)

    def part(self, saved: Arguments, lines: slice | None, tracked: bool) -> Tensor:
        """The values in one of `slices`. Autograd follows them only if they are `tracked`."""
        slicing, operand = self._slicing, self._operand
        if slicing is None or lines is None:
            return self.whole(saved)
        own = slicing.arguments({name: saved[name] for name in self.keys if name in saved}, lines)
        prologue, depth = slicing.spec.b_prologue, lines.stop - lines.start
        if tracked:
            source = self._decoded(replace(operand, blocked=False), own)
            return self._through_prologue(prologue, source, own)
        # Times the identity, the forward pass's own decoder gives the values in one launch.
        identity = torch.eye(depth, dtype=self._dtype, device=own["b"].device)
        identity = identity.expand(*self._batch(prologue, own["b"], own), depth, depth)
        return self._matmul(slicing.spec, own | {"a": identity})

    def sliceable(self, saved: dict[str, Any]) -> dict[str, Any]:
        """With scales in the plain layout, as `part` takes them."""
        if not (self._slicing and self._operand.blocked):
            return saved
        plain, _ = self._operand.plain_scales(saved["b_scale"], self._geometry, saved)
        return saved | {"b_scale": plain.mT}

    def _decoded(self, operand: Operand, given: Arguments) -> Tensor:
        """The elements times their scales, or a prologue's integers."""
        name, stored = operand.name, given[operand.name]
        if operand.prologue and operand.holds_integers:
            return k_last(name, operand.element.unpack(k_last(name, stored)))
        geometry = self._geometry._replace(k=operand.shape(stored)[-1 if name == "a" else -2])
        values, whole = operand.values(geometry, given)
        if whole is None:
            return values
        if whole.numel() == 1:
            return cast(values, torch.promote_types(values.dtype, whole.dtype)) * whole.reshape(())
        if self._varlen != "k":
            return values * whole.reshape(*(geometry.leading or self._domain.groups), 1, 1)
        bounds = boundaries(given, geometry.k)
        group, _, owned = locate(bounds[:-1], bounds.diff(), geometry.k)
        return values * take(whole.flatten(), group, owned)[:, None]

    def _batch(self, prologue: Any, source: Tensor, given: Arguments) -> tuple[int, ...]:
        """The values have a matrix for each batch only where the prologue tells batches apart."""
        nodes = prologue.program.nodes if prologue else ()
        if self._domain.ragged:
            return ()
        if self._varlen or any(node.op == "group_index" for node in nodes):
            return self._domain.groups
        leading = (given[x.detail].shape[: -_RANKS[x.op]] for x in nodes if x.op in _RANKS)
        return tuple(torch.broadcast_shapes(source.shape[:-2], *leading))

    def _through_prologue(self, prologue: Any, source: Tensor, given: Arguments) -> Tensor:
        """One pass. An epilogue's groups lie along its rows, so ragged columns are transposed."""
        ragged, batch = self._domain.ragged, self._batch(prologue, source, given)
        transposed = ragged == "columns"
        function = as_epilogue(prologue, transposed)
        given = {**given, OPERAND: source}
        tensors = {
            name: given[name].mT if transposed and _RANKS.get(node.op) == 2 else given[name]
            for name, node in function.program.arguments.items()
        }
        masked = self._varlen == "masked" and self._operand.name == "a"
        varlen = "m" if ragged else "masked" if masked else None
        rows, columns = (source.mT if transposed else source).shape[-2:]
        shapes = Shapes(rows, columns, 0, batch, self._domain.groups if ragged else batch)
        like = source.detach().new_empty(0, dtype=self._dtype)
        spec, empty = empty_product(function, varlen, shapes, like)
        by_columns = not varlen and Like.of(source).layout == "col"
        spec = variant(spec, out_layout="col") if by_columns else spec
        values = self._matmul(spec, empty | tensors | (groups_of(given) if varlen else {}))
        return values.mT if transposed else values
