"""How a kernel will find each tensor of a call, and the copies that this takes."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.call import INDEX_KEYS, SCALE_KEYS, Call
from qgemm.frontend.epilogue import SPREAD
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.scale_kinds import ScaleKind
from qgemm.frontend.formats.scales import TILE_COLUMNS, Geometry, block_count, k_last
from qgemm.frontend.ir.program import Node, Program, output_name
from qgemm.frontend.operands import Operand
from qgemm.frontend.prologue import unqualified
from qgemm.frontend.spec import Varlen
from qgemm.frontend.storage import (
    ALIGNMENT,
    STRICTEST_ALIGNMENT,
    Copy,
    Order,
    Rearrangement,
    Storage,
    View,
    address_of,
    is_aligned,
    view_of,
    with_legal_strides,
)
from qgemm.lowering.arithmetic import GROUP_ALIGNMENT, Arithmetic
from qgemm.values import round_up

MAX_GATHER_BYTES = ALIGNMENT * (2**32 - 1)  # gathered lines are counted in 32 bits
FRAGMENT_BYTES = 8  # of a line of a2 or b2, that a thread loads at a time
_PADDED_LINE = 128  # elements
ACROSS_K: dict[str, Order] = {"a": "col", "b": "row"}


class Placed(NamedTuple):
    """One tensor of a product, as the kernel will find it."""

    storage: Storage
    view: View
    axes: tuple[Any, ...]  # the index that makes the user's tensor a batch of matrices
    copy: Copy | None


_MATRIX, _COLUMN, _ROW = (...,), (..., None), (..., None, slice(None))


def _halves_are_unaligned(arithmetic: Arithmetic, program: Program, grain: int) -> bool:
    """Whether the second half of a row-major b would start off a 16-byte boundary."""
    return program.accumulator.per_segment(grain) * min(arithmetic.b.bits, 16) < 8 * ALIGNMENT


def spreads_groups(
    varlen: Varlen | None, arithmetic: Arithmetic, program: Program, grain: int
) -> bool:
    """A contiguous K cannot be clipped at a group's ends, so its groups are copied apart."""
    return varlen == "k" and (
        any(map(arithmetic.needs_k_major, "ab"))
        or _halves_are_unaligned(arithmetic, program, grain)
    )


def _place_operands(
    call: Call, arithmetic: Arithmetic, grain: int, transposed: str
) -> list[Placed]:
    """Those in `transposed` are read across K, where the kernel can and that saves a copy."""
    program, is_spread = call.program, SPREAD in call.arguments
    if spreads_groups(call.spec.varlen, arithmetic, program, grain) and not is_spread:
        across = transposed == "ab" and arithmetic.transposes_both
        if across and not _halves_are_unaligned(arithmetic, program, grain):
            return [_place_operand(call, arithmetic, x, grain, k_major=False) for x in "ab"]
        return [_place_spread(call, operand) for operand in call.operands]
    placed = {
        x: _place_operand(call, arithmetic, x, grain, arithmetic.needs_k_major(x)) for x in "ab"
    }
    for name in filter(arithmetic.can_transpose, "" if is_spread else transposed):
        as_it_lies = _place_operand(call, arithmetic, name, grain, k_major=False)
        if placed[name].copy and not as_it_lies.copy:
            placed[name] = as_it_lies
    return list(placed.values())


def place_all(call: Call, arithmetic: Arithmetic, grain: int, transposed: str) -> list[Placed]:
    """The operands first, and the outputs last."""
    shapes, program = call.shapes, call.program
    placed = _place_operands(call, arithmetic, grain, transposed)
    placed += [
        _place_scale(call, arithmetic, name) for name in SCALE_KEYS if name in call.arguments
    ]
    placed += [
        _place(name, call.arguments[name], _COLUMN, shapes.batch)
        for name in INDEX_KEYS
        if name in call.arguments
    ]
    placed += [_place_second(call, name) for name in call.second]
    programs = {x.name: x.prologue.program for x in arithmetic.operands if x.prologue}
    placed += [
        _place_argument(call, node, of)
        for of, each in ({"out": program} | programs).items()
        for name, node in each.arguments.items()
        if isinstance(call.arguments[unqualified(name)], Tensor)
    ]
    placed += [_place_output(call, position) for position in range(len(program.outputs))]
    return placed


def _copy(
    name: str, tensor: Tensor, batch: tuple[int, ...], order: Order, reason: str, run: int = 1
) -> tuple[Copy, Tensor]:
    """A copy whose lines are whole runs, and a meta tensor with its strides."""
    if view_of(tensor, batch) is None:
        leading = batch
    else:
        pairs = zip(tensor.shape[:-2], tensor.stride(), strict=False)
        leading = tuple(size if stride else min(size, 1) for size, stride in pairs)
    runs = (run, 1) if order == "col" else (1, run)
    shape = (*leading, *map(round_up, (max(size, 1) for size in tensor.shape[-2:]), runs))
    copy = Copy(name, reason, order, shape, math.prod(shape) * tensor.element_size())
    return copy, copy.make(tensor.new_empty(0, device="meta"))


def _view(tensor: Tensor, batch: tuple[int, ...]) -> View:
    view = view_of(tensor, batch)
    assert view is not None
    return view


def _place_operand(
    call: Call, arithmetic: Arithmetic, name: str, grain: int, k_major: bool
) -> Placed:
    spec, tensor, batch = call.spec, call.arguments[name], call.shapes.groups
    along_k: Order = "row" if name == "a" else "col"

    # A tile may start at any line, but only at an aligned place within one.
    needed: Order | None = None
    why = "its ragged or gathered axis is the contiguous one"
    if k_major:
        needed, why = along_k, "the tensor cores take this type only with K contiguous"
        if arithmetic.operand(name).prologue:
            why = "a prologue reads its operand with K contiguous"
        elif arithmetic.can_transpose(name) and not arithmetic.can_transpose_in_registers:
            why = "its alignment, its groups or this plan rule out reading it across K"
    elif spec.varlen == "k":
        needed = ACROSS_K[name]
    elif name == "a" and (spec.varlen or spec.gather):
        needed = along_k
    elif name == "b" and _halves_are_unaligned(arithmetic, call.program, grain):
        needed, why = along_k, "its second half does not start on a 16-byte boundary"

    view = view_of(tensor, batch)
    found = (view or _view(tensor, ())).order(needed or along_k)
    if view and needed and view.lines(needed)[0] == 1:
        found = needed
    order = needed or (along_k if found == "strided" else found)
    # TMA pads packed elements only in whole lines, which lie a whole number of elements apart.
    run = _PADDED_LINE * arithmetic.operand(name).bits // 8 if arithmetic.pads(name) else 1
    unit = math.lcm(STRICTEST_ALIGNMENT, run // (run & -run))
    reason = None
    if view is None:
        reason = "its batch dimensions need more than one stride"
    elif 0 in tensor.shape[-2:]:
        reason = "it is empty"
    elif found != order:
        reason = "neither of its dimensions is contiguous" if found == "strided" else why
    elif not is_aligned(tensor, view, order):
        reason = "its address or a stride is not a multiple of 16 bytes, or its lines overlap"
    elif run > 1 and (view.lines(order)[0] % run or not is_aligned(tensor, view, order, unit)):
        reason = (
            f"to unpack it, TMA needs a K that is a multiple of {_PADDED_LINE}, an address on "
            f"{STRICTEST_ALIGNMENT} bytes, and strides that are multiples of {unit} bytes"
        )

    copy = None
    if reason:
        copy, tensor = _copy(name, tensor, batch, order, reason, run)
    view = with_legal_strides(_view(tensor, batch), order)
    _, lines, stride = view.lines(order)
    if spec.gather and name == "a" and lines * stride * tensor.element_size() > MAX_GATHER_BYTES:
        raise SpecError(f"a spans {lines * stride:,} elements; gather reaches at most 64 GiB")
    batching = view.batching(math.prod(batch))
    storage = Storage(name, arithmetic.operand(name).element.name, order, True, batching)
    return Placed(storage, view, _MATRIX, copy)


def _place_second(call: Call, name: str) -> Placed:
    """Threads load a2 and b2 along the rank, which a copy pads with zeros to whole fragments."""
    tensor, shapes = call.arguments[name], call.shapes
    order: Order = "row" if name == "a2" else "col"
    batch = shapes.batch if name == "a2" else shapes.groups
    rank, run = k_last(name, tensor).shape[-1], FRAGMENT_BYTES // tensor.element_size()
    view, reason = view_of(tensor, batch), None
    if view is None:
        reason = "its batch dimensions need more than one stride"
    elif rank % run or not rank:
        reason = f"its rank is not a positive multiple of {run}"
    elif k_last(name, tensor).stride(-1) != 1:
        reason = "a second product needs its rank contiguous"
    elif not is_aligned(tensor, view, order, FRAGMENT_BYTES):
        reason = f"its lines overlap, or do not start on multiples of {FRAGMENT_BYTES} bytes"
    copy = None
    if reason:
        copy, tensor = _copy(name, tensor, batch, order, reason, run)
    view = _view(tensor, batch)
    dtype, batching = dtypes.name_of(tensor.dtype), view.batching(math.prod(batch))
    return Placed(Storage(name, dtype, order, batching=batching), view, _MATRIX, copy)


def _stand_in(name: str, dtype: torch.dtype, *shape: int) -> Tensor:
    """What a rearrangement will make of an operand or its scales."""
    return k_last(name, torch.empty(shape, dtype=dtype, device="meta"))


def _place_spread(call: Call, operand: Operand) -> Placed:
    name, shapes, tensor = operand.name, call.shapes, call.arguments[operand.name]
    length = block_count(shapes.k, GROUP_ALIGNMENT, shapes.groups[0]) * GROUP_ALIGNMENT
    stored = length * operand.bits // 8 // tensor.element_size()
    order: Order = "row" if name == "a" else "col"
    reason = "this product needs K contiguous, and so each group of a ragged K on a boundary"
    spread = _stand_in(name, tensor.dtype, call.geometry(operand).rows, stored)
    copy, spread = _copy(name, spread, (), order, reason)
    view = with_legal_strides(_view(spread, ()), order)
    storage = Storage(name, operand.element.name, order, True)
    return Placed(storage, view, _MATRIX, replace(copy, rearrangement="spread groups"))


def _why_unblock(
    tensor: Tensor, kind: ScaleKind, geometry: Geometry, batch: tuple[int, ...]
) -> str | None:
    if geometry.ragged:
        return "where a blocked group's scales start depends on every group before it"
    if address_of(tensor) % ALIGNMENT:
        return "its address is not a multiple of 16 bytes"
    if view_of(tensor.view(*geometry.leading, *geometry.blocked_extents(kind)), batch) is None:
        return "its batch dimensions need more than one stride"
    return None


def _place_microscales(call: Call, operand: Operand, in_fours: bool) -> Placed:
    """They count as bytes. Tensor cores that apply them need them `in_fours`: four aligned ones
    along K. Such scales get the order of their operand, and whole blocked tiles are `aligned`.
    """
    name, kind = operand.scale_key, operand.scale
    tensor, batch = call.arguments[name].detach().view(torch.uint8), call.shapes.groups
    geometry, block = call.geometry(operand), kind.block
    order: Order = "row" if operand.name == "a" else "col"
    rearrangement: Rearrangement = "none"
    reason = None
    if in_fours and geometry.ragged == "k":
        blocks = (
            block_count(geometry.k, GROUP_ALIGNMENT, geometry.groups) * GROUP_ALIGNMENT // block
        )
        tensor = _stand_in(name, torch.uint8, geometry.rows, blocks)
        rearrangement, reason = "spread groups", "each group's scales move with its elements"
    elif operand.blocked and (reason := _why_unblock(tensor, kind, geometry, batch)):
        tensor = _stand_in(name, torch.uint8, *geometry.leading, *geometry.scale_extents(kind))
        rearrangement = "unblock"
    elif operand.blocked:
        place = _place(
            name, tensor.view(*geometry.leading, *geometry.blocked_extents(kind)), _MATRIX, batch
        )
        # TMA would load the padding after the last block, which may hold NaN.
        whole = geometry.k > 0 and geometry.k % (TILE_COLUMNS * block) == 0
        return place._replace(storage=replace(place.storage, order="blocked", aligned=whole))
    else:
        view = view_of(tensor, batch)
        along_k = view and (view.lines(order)[0] == 1 or k_last(name, tensor).stride(-1) == 1)
        if not (view and along_k and is_aligned(tensor, view, order, TILE_COLUMNS)):
            if not in_fours:
                return _place(name, tensor, _MATRIX, batch)
            reason = f"the tensor cores' scales load {TILE_COLUMNS} aligned bytes along K at a time"

    copy = None
    if reason:
        copy, tensor = _copy(name, tensor, batch, order, reason)
        copy = replace(copy, rearrangement=rearrangement)
    view = _view(tensor, batch)
    storage = Storage(name, "uint8", order, batching=view.batching(math.prod(batch)))
    return Placed(storage, view, _MATRIX, copy)


def _place_scale(call: Call, arithmetic: Arithmetic, name: str) -> Placed:
    """Those in fp32 are read one at a time, with any strides."""
    operand, tensor = call.operands[name[0] == "b"], call.arguments[name].detach()
    if name == operand.scale_key and operand.scale.micro:
        return _place_microscales(call, operand, arithmetic.block_scaled)
    if operand.scale.per_tensor or name == operand.global_key:
        leading = (
            () if tensor.numel() == 1 else call.geometry(operand).leading or call.shapes.groups
        )
        try:
            tensor = tensor.view(*leading, 1, 1)
        except (RuntimeError, ValueError):  # the latter on meta tensors, inside torch.compile
            raise SpecError(
                f"{name} has strides {tensor.stride()}; it needs to be contiguous"
            ) from None
    place = _place(name, tensor, _MATRIX, call.shapes.groups)
    contiguous = operand.scale.per_channel and name == "b_scale" and place.view.order() == "row"
    return place._replace(storage=replace(place.storage, order="row" if contiguous else "strided"))


def _place(
    name: str, tensor: Tensor, axes: tuple[Any, ...], batch: tuple[int, ...], tiled: bool = False
) -> Placed:
    """Places a tensor that threads can address one element at a time, whatever its strides."""
    if axes is not _MATRIX:
        tensor = tensor[axes]
    copy = None
    if view_of(tensor, batch) is None:
        reason = "its batch dimensions need more than one stride"
        by_columns = tiled and 0 < tensor.stride(-2) < tensor.stride(-1)  # so nothing transposes
        copy, tensor = _copy(name, tensor, batch, "col" if by_columns else "row", reason)
    view = _view(tensor, batch)
    storage = Storage(name, dtypes.name_of(tensor.dtype), batching=view.batching(math.prod(batch)))
    if tiled:
        order = view.order()
        whole_vectors = view.lines(order)[0] * tensor.element_size() % ALIGNMENT == 0
        aligned = whole_vectors and is_aligned(tensor, view, order)
        storage = replace(storage, order=order, aligned=aligned)
        view = with_legal_strides(view, order) if aligned else view
    elif axes is _ROW and view.order() == "row":
        storage = replace(storage, order="row")
    return Placed(storage, view, axes, copy)


def _place_argument(call: Call, node: Node, of: str) -> Placed:
    """`of` is "out" for the epilogue's arguments, and else the operand of their prologue."""
    name, role = node.detail, node.op
    tensor, leading = call.arguments[unqualified(name)], call.domain(of).leading(role)
    axes = {"tile": _MATRIX, "blocks": _MATRIX, "per_row": _COLUMN, "per_column": _ROW}.get(role)
    if axes:
        place = _place(name, tensor, axes, leading, tiled=(role, of) == ("tile", "out"))
        if of == "out":
            in_pairs = role == "per_column" and not place.copy
            return _with_pairs(place, tensor) if in_pairs else place
        return place._replace(storage=replace(place.storage, order=_unit_stride(place.view)))
    storage = Storage(name, dtypes.name_of(tensor.dtype))
    if role == "scalar":
        return Placed(storage, View(1, 1, 0, 0), _MATRIX, None)
    matrices, rows, columns = (1, 1, *tensor.shape)[-3:]
    matrix_stride, row_stride, column_stride = (0, 0, *tensor.stride())[-3:]
    view = View(rows, columns, row_stride, column_stride, matrices, matrix_stride)
    storage = replace(storage, order="row" if column_stride == 1 else "strided")
    place = Placed(storage, view, _MATRIX, None)
    return _with_pairs(place, tensor) if of == "out" else place


def _with_pairs(place: Placed, tensor: Tensor) -> Placed:
    """It is `aligned` if a thread may load two neighbouring columns at once."""
    view, size = place.view, tensor.element_size()
    whole = place.storage.order == "row" and view.columns * size % ALIGNMENT == 0
    aligned = whole and size <= 4 and is_aligned(tensor, view, "row")
    return place._replace(storage=replace(place.storage, aligned=aligned))


def _unit_stride(view: View) -> Order:
    return "row" if view.column_stride == 1 else "col" if view.row_stride == 1 else "strided"


def _place_output(call: Call, position: int) -> Placed:
    name, result, shapes = output_name(position), call.results[position], call.shapes
    axis = call.program.outputs[position].axis
    tensor = call.arguments[name] if result.given else result.allocate("meta")
    if call.program.outputs[position].quantized:
        tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        return _place(name, tensor, _MATRIX, shapes.batch)
    if axis == 0:
        return _place(name, tensor, _ROW, shapes.groups)
    axes = _COLUMN if call.program.outputs[position].role == "per_row" else _MATRIX
    place = _place(name, tensor, axes, shapes.batch, tiled=not axis)
    zero_unowned = not result.given and call.spec.varlen in ("m", "masked")
    return place._replace(storage=replace(place.storage, zero_unowned=zero_unowned))
