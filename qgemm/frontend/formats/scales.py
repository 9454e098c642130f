"""Scale factors: their shapes and layouts, and the values that they give an operand."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.scale_kinds import ScaleKind
from qgemm.frontend.sizes import holds, known, same_shape
from qgemm.values import ceil_div, round_up

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
TILE_ROWS, TILE_COLUMNS = 128, 4  # of the blocked layout


def k_last(name: str, tensor: Tensor) -> Tensor:
    """Transposes b or its scales, so that K is last as in a. It is its own inverse."""
    return tensor.mT if name[0] == "b" else tensor


def boundaries(arguments: Mapping[str, Any], total: int) -> Tensor:
    """`cu_seqlens` as int64 within [0, total], from either form of offsets."""
    if arguments.get("offs") is None:
        return arguments["cu_seqlens"].long().clamp(0, total)
    return torch.nn.functional.pad(arguments["offs"].long(), (1, 0)).clamp(0, total)


def block_count(total: int, block: int, groups: int | None) -> int:
    return ceil_div(total, block) if groups is None else total // block + groups


def first_blocks(bounds: Tensor, block: int) -> Tensor:
    """Along a ragged K, blocks restart at each group. This is each group's first."""
    return bounds[:-1] // block + torch.arange(len(bounds) - 1, device=bounds.device)


def locate(starts: Tensor, lengths: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each of `count` places: its group, its offset in that, and whether it is in one."""
    places = torch.arange(count, device=starts.device)
    if len(starts) == 0:
        return places * 0, places * 0, places < 0
    group = (torch.searchsorted(starts.contiguous(), places, right=True) - 1).clamp(min=0)
    offset = places - starts[group]
    return group, offset, (offset >= 0) & (offset < lengths[group])


def take(source: Tensor, index: Tensor, valid: Tensor) -> Tensor:
    """`source[..., index]` for any dtype; zero where not `valid` or out of range."""
    if known(source.shape[-1] == 0):
        return source.new_zeros((*source.shape[:-1], *index.shape))
    bits = source.view(_BITS[source.element_size()])
    valid = valid & (index >= 0) & (index < source.shape[-1])
    if not known(source.shape[-1] > 0):  # a graph's run may yet find it empty
        bits = torch.nn.functional.pad(bits, (0, 1))
    return (bits[..., index * valid] * valid).view(source.dtype)


def spread_groups(
    values: Tensor, bounds: Tensor, block: int, index: Tensor | None = None
) -> Tensor:
    """Moves each group along the last axis to its first block, with zeros between groups."""
    total = values.shape[-1] if index is None else len(index)
    length = block_count(total, block, len(bounds) - 1) * block
    group, offset, valid = locate(first_blocks(bounds, block) * block, bounds.diff(), length)
    source = bounds[group] + offset
    if index is not None:
        source = take(index, source, valid).long()
    return take(values, source, valid)


def spread_scales(scales: Tensor, bounds: Tensor, total: int, block: int, apart: int) -> Tensor:
    """Moves each group's scales to match elements that `spread_groups` aligned to `apart`."""
    per_run = apart // block
    count = block_count(total, apart, len(bounds) - 1) * per_run
    starts, lengths = first_blocks(bounds, apart) * per_run, ceil_div(bounds.diff(), block)
    group, offset, valid = locate(starts, lengths, count)
    first = torch.nn.functional.pad(first_blocks(bounds, block), (0, 1))
    return take(scales, first[group] + offset, valid)


def expand(scales: Tensor, kind: ScaleKind, rows: int, k: int, bounds: Tensor | None) -> Tensor:
    """The fp32 scale of each element of a (..., rows, k) operand, or what broadcasts to that."""
    scales, height, block = kind.decode(scales), kind.height, kind.block
    if not block:
        return scales
    scales = scales.repeat_interleave(height, -2)[..., :rows, :]
    if bounds is None:
        return scales.repeat_interleave(block, -1)[..., :k]
    group, offset, owned = locate(bounds[:-1], bounds.diff(), k)
    first = torch.nn.functional.pad(first_blocks(bounds, block), (0, 1))
    return take(scales, first[group] + offset // block, owned)


class Geometry(NamedTuple):
    """An operand in elements, with K last, and how its groups run."""

    leading: tuple[int, ...]
    rows: int
    k: int
    ragged: str | None = None  # "rows" or "k"
    groups: int = 0

    def scale_extents(self, kind: ScaleKind) -> tuple[int, int]:
        if kind.per_channel:
            return self.rows, 1
        groups = self.groups if self.ragged == "k" else None
        return ceil_div(self.rows, kind.height), block_count(self.k, kind.block, groups)

    def blocked_extents(self, kind: ScaleKind) -> tuple[int, int]:
        columns = ceil_div(self.k, kind.block)
        return round_up(self.rows, TILE_ROWS), round_up(columns, TILE_COLUMNS)

    def blocked_shape(self, kind: ScaleKind) -> tuple[int, ...]:
        """Each ragged group is padded apart, so this has room for any grouping."""
        rows, columns = self.blocked_extents(kind)
        if self.ragged == "rows":
            rows = block_count(self.rows, TILE_ROWS, self.groups) * TILE_ROWS
        elif self.ragged == "k":
            columns = block_count(self.k, TILE_COLUMNS * kind.block, self.groups) * TILE_COLUMNS
        return *self.leading, rows, columns


def blocked_offset(row: Any, column: Any, padded_columns: Any) -> Any:
    """Where the blocked layout keeps an entry. It takes tensors and traced integers alike."""
    tile = (row >> 7) * (padded_columns >> 2) + (column >> 2)
    return tile * 512 + (row & 31) * 16 + ((row >> 5) & 3) * 4 + (column & 3)


def _blocked_places(
    kind: ScaleKind, geometry: Geometry, bounds: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Where a blocked matrix keeps each plain scale, and whether a group owns that scale."""
    rows, columns = geometry.scale_extents(kind)
    padded_rows, padded_columns = geometry.blocked_extents(kind)
    row, column = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
    if bounds is None or geometry.ragged is None or geometry.groups == 0:
        offset = blocked_offset(row, column, padded_columns)
        return offset, offset >= 0
    if geometry.ragged == "rows":
        padded = ceil_div(bounds.diff(), TILE_ROWS) * TILE_ROWS
        group, within, valid = (x[:, None] for x in locate(bounds[:-1], bounds.diff(), rows))
        offset = blocked_offset((padded.cumsum(0) - padded)[group] + within, column, padded_columns)
    else:
        counts = ceil_div(bounds.diff(), kind.block)
        padded = ceil_div(counts, TILE_COLUMNS) * TILE_COLUMNS
        group, within, valid = locate(first_blocks(bounds, kind.block), counts, columns)
        offset = (padded.cumsum(0) - padded)[group] * padded_rows
        offset = offset + blocked_offset(row, within, padded[group])
    return offset, valid


def unblock(blocked: Tensor, kind: ScaleKind, geometry: Geometry, bounds: Tensor | None) -> Tensor:
    """Plain scales with K last, from the blocked layout."""
    flat, leading = blocked.view(torch.uint8).flatten(), geometry.leading
    if leading:
        each = math.prod(geometry.blocked_extents(kind))
        flat = flat[: math.prod(leading) * each].view(*leading, each)
    return take(flat, *_blocked_places(kind, geometry, bounds, blocked.device))


def to_blocked(plain: Tensor, kind: ScaleKind, geometry: Geometry, bounds: Tensor | None) -> Tensor:
    """Undoes `unblock`. The padding is zeros."""
    *leading, rows, columns = shape = geometry.blocked_shape(kind)
    offset, valid = _blocked_places(kind, geometry, bounds, plain.device)
    size, codes = rows * columns, plain.view(torch.uint8).flatten(-2)
    places = torch.where(valid & (offset >= 0) & (offset < size), offset, size).flatten()
    flat = codes.new_zeros((*leading, size + 1)).scatter(-1, places.expand_as(codes), codes)
    return flat[..., :size].contiguous().view(shape).view(plain.dtype)


def _tensor_counts(name: str, geometry: Geometry) -> list[int]:
    """b may have one scale for each group."""
    if name[0] != "b" or (not geometry.leading and known(geometry.groups == 0)):
        return [1]
    each = math.prod(geometry.leading) if geometry.leading else geometry.groups
    return [1] if known(each == 1) else [1, each]


def check_scale(
    name: str, scale: Any, kind: ScaleKind, geometry: Geometry, layout: str = "plain"
) -> None:
    """`layout` is "plain", "transposed" or "blocked". `scale` is None if it is missing."""
    given = scale is not None
    if kind.per_tensor:
        counts = _tensor_counts(name, geometry)
        fits = given and (known(scale.numel() == 1) or holds(scale.numel() == counts[-1]))
    elif layout == "blocked":
        count = math.prod((*geometry.leading, *geometry.blocked_extents(kind)))
        sized = given and (geometry.ragged is not None or holds(scale.numel() == count))
        fits = sized and scale.is_contiguous()
    else:
        order = -1 if layout == "transposed" or name[0] == "b" else 1
        shape = (*geometry.leading, *geometry.scale_extents(kind)[::order])
        fits = given and same_shape(scale.shape, shape)
    if fits and dtypes.name_of(scale.dtype) in kind.stored_as:
        return
    # The message is built only now, since printing a symbolic size specialises the graph on it.
    if kind.per_tensor:
        size = " or ".join(map(str, counts)) + " element(s)"
    elif layout == "blocked":
        size = "each group's" if geometry.ragged else str(count)
        size += " elements, contiguous in the blocked layout,"
    else:
        size = f"shape {shape}"
    found = f"has shape {tuple(scale.shape)} and dtype {scale.dtype};" if given else "is missing:"
    stored = " or ".join(kind.stored_as)
    raise SpecError(f"{name} {found} {kind.name!r} scales need {size} and dtype {stored}")
