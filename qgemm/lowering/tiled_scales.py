"""MX and NVFP4 scales in the tiles that a Blackwell kernel loads by TMA.

The order "tiled" is the blocked layout of the rows that the product multiplies: after any gather,
with each group of rows in tiles of its own, and with zeros after the last block. Along a ragged K
the groups share one matrix, in which each starts a stage. A pass makes it, unless the user has.
"""

import math

import torch

from qgemm.frontend.call import Call
from qgemm.frontend.formats.scales import TILE_COLUMNS, TILE_ROWS, block_count, k_last
from qgemm.frontend.operands import Operand
from qgemm.frontend.storage import ALIGNMENT, Copy, Storage, View, address_of, view_of
from qgemm.lowering.placement import Placed
from qgemm.values import ceil_div, round_up

# Elements. A stage of FP4 is this deep, and must not reach the next group's scales.
TILED_GROUP_ALIGNMENT = 256
_REASON = "TMA loads scales only in whole tiles of the rows that it multiplies"


def ragged_axis(call: Call, operand: Operand) -> str | None:
    """As in a `Geometry`, but after any gather."""
    if call.spec.varlen == "m" and operand.name == "a":
        return "rows"
    return "k" if call.spec.varlen == "k" else None


def is_gathered(call: Call, operand: Operand) -> bool:
    return call.spec.gather and operand.name == "a"


def given_view(call: Call, operand: Operand) -> View | None:
    """Of the user's scales, with K last. None if their batches need more than one stride."""
    tensor, geometry = call.arguments[operand.scale_key].detach(), call.geometry(operand)
    if not operand.blocked:
        return view_of(k_last(operand.name, tensor), call.shapes.groups)
    rows, columns = geometry.blocked_extents(operand.scale)
    if geometry.ragged:
        return View(rows, columns, columns, 1)
    matrices = tensor.view(torch.uint8).view(*geometry.leading, rows, columns)
    return view_of(matrices, call.shapes.groups)


def index_view(call: Call, name: str) -> View | None:
    return view_of(call.arguments[name][..., None], call.shapes.batch)


def with_tiled_scales(call: Call, placed: list[Placed], names: str) -> list[Placed]:
    """`names` are those of operands. Scales that the pass cannot read stay as they were placed."""
    operands = {x.scale_key: x for x in call.operands if x.name in names}
    return [
        _place(call, operands[place.storage.name], place)
        if place.storage.name in operands
        else place
        for place in placed
    ]


def _place(call: Call, operand: Operand, as_given: Placed) -> Placed:
    given, name, gathered = given_view(call, operand), operand.scale_key, is_gathered(call, operand)
    if given is None or (gathered and index_view(call, "a_index") is None):
        return as_given
    if as_given.storage.aligned and not gathered:  # they are whole tiles already
        return as_given
    view, copy = _ragged_rows_in_place(call, operand), None
    if view is None:
        view = _tiled_view(call, operand, given)
        shape = view.matrices, view.rows, view.columns
        copy = Copy(name, _REASON, "tiled", shape, math.prod(shape))
    storage = Storage(name, "uint8", "tiled", True, view.batching(math.prod(call.shapes.groups)))
    return as_given._replace(storage=storage, view=view, copy=copy)


def _ragged_rows_in_place(call: Call, operand: Operand) -> View | None:
    """The blocked layout of ragged rows is that order, if no padding follows the last block."""
    tensor, geometry = call.arguments[operand.scale_key], call.geometry(operand)
    columns, spare = divmod(geometry.k, operand.scale.block)
    whole = columns and not spare and not columns % TILE_COLUMNS
    if not (operand.blocked and geometry.ragged == "rows" and whole):
        return None
    rows = tensor.numel() // columns // TILE_ROWS * TILE_ROWS
    return View(rows, columns, columns, 1) if rows and not address_of(tensor) % ALIGNMENT else None


def _tiled_view(call: Call, operand: Operand, given: View) -> View:
    shapes, block, ragged = call.shapes, operand.scale.block, ragged_axis(call, operand)
    rows, columns = shapes.m if operand.name == "a" else shapes.n, ceil_div(shapes.k, block)
    if ragged == "rows":
        rows = block_count(rows, TILE_ROWS, shapes.groups[0]) * TILE_ROWS
    elif ragged == "k":
        stages = block_count(shapes.k, TILED_GROUP_ALIGNMENT, shapes.groups[0])
        columns = stages * TILED_GROUP_ALIGNMENT // block
    rows, columns = round_up(max(rows, 1), TILE_ROWS), round_up(max(columns, 1), TILE_COLUMNS)
    matrices, repeat = given.matrices, given.repeat
    if is_gathered(call, operand):  # each batch may have indices of its own
        matrices, repeat = max(math.prod(shapes.batch), 1), 1
    return View(rows, columns, columns, 1, matrices, rows * columns, repeat)
