"""Tensor maps: encoded on the host at each launch, and used a box at a time on the device.

A ragged tensor needs no map for each group. Its lines are addressed through a window of 2**30 that
is slid to end where the group ends, so TMA's own bounds check clips there. Two more dimensions do
the sliding: one adds the group's end, and the other takes the 2**30 lines away again by wrapping
round 2**64. The idea is from Triton's `ragged_tma`.

Each dimension is as short as it can be, so that the map spans exactly the tensor. Given a larger
span, Blackwell's TMA may read up to 128 KiB past a small tensor's start.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from qgemm.backends.common.arguments import Arguments, GlobalTensor
from qgemm.backends.common.shared import shared_pointer, swizzle_bits
from qgemm.backends.common.work import Work
from qgemm.frontend.formats import bits_of
from qgemm.frontend.problem import MAX_DIMENSION
from qgemm.frontend.scales import TILE_ROWS
from qgemm.planner.blueprint import SCALE_TILE_BYTES, Blueprint, Box, MicroscaleFeed

_WINDOW = MAX_DIMENSION
_BITS = {1: cutlass.Uint8, 2: cutlass.Uint16, 4: cutlass.Uint32, 8: cutlass.Uint64}
_PACKED = {4: cutlass.Float4E2M1FN, 6: cutlass.Float6E3M2FN}  # only their widths matter


class Route(NamedTuple):
    """The static half of a tensor map."""

    kind: type["TensorMap"]
    key: str
    tensor: str
    box: Box
    ragged: bool
    store: bool = False
    multicast: bool = False


def routes(blueprint: Blueprint) -> list[Route]:
    form, staging = blueprint.form, blueprint.staging
    along_k = form.varlen == "k" and not form.spreads_groups
    ragged = {"a": form.ragged_rows or along_k, "b": along_k}
    operands = [
        Route(
            UnpackingMap if feed.padded_bits else TensorMap,
            *(feed.name, feed.name, feed.box, ragged[feed.name]),
            multicast=feed.sharers > 1,
        )
        for feed in blueprint.feeds
        if feed.by == "tma"
    ]
    operands += [
        Route(ScaleTileMap, f"{feed.name}_scale", f"{feed.name}_scale", _scale_box(feed), False)
        for feed in blueprint.microscale_feeds
        if feed.by == "tma"
    ]
    ports = [
        Route(TensorMap, port.key, port.name, port.box, form.ragged_rows, store=port in step.stores)
        for step in staging.steps
        for port in (*step.loads, *step.stores)
        if port.transport == "tma"
    ]
    return list(dict.fromkeys(operands + ports))


def _scale_box(feed: MicroscaleFeed) -> Box:
    """In elements of eight bytes, since a box's side is at most 256."""
    return Box("row", feed.k_tiles * SCALE_TILE_BYTES // 8, feed.row_tiles, 8)


def ragged_dimensions(lines: Any, stride: Any, bits: int) -> list[tuple[Any, Any]]:
    """The extent and stride of the window, of its shift back, and of a group's end."""
    wrap = 2**64 // _WINDOW * (4 if bits < 8 else 1) - stride
    return [(_WINDOW, stride), (_WINDOW + 1, wrap), (lines + 1, stride)]


def _box_layout(box: Box) -> Any:
    return cute.make_layout((box.length, box.lines), stride=(1, box.length))


def _swizzle(box: Box) -> Any:
    return cute.make_swizzle(swizzle_bits(box), 4, 3)


class TensorMap:
    """A whole warp calls each method; one of its threads issues the instruction."""

    def __init__(self, route: Route, encoded: Sequence[Any], arguments: Arguments) -> None:
        self._route, self._tensor = route, arguments.tensors[route.tensor]
        self.box, (self._atom, self._coordinates) = route.box, encoded

    @staticmethod
    def _staged(route: Route) -> Any:
        """TMA moves bits, except that it rounds fp32 operands to TF32, which MMA would truncate."""
        size = route.box.element_bytes
        return cutlass.TFloat32 if size == 4 and route.tensor in ("a", "b") else _BITS[size]

    @classmethod
    def _stored(cls, route: Route, tensor: GlobalTensor) -> tuple[Any, tuple[Any, ...]]:
        """The map's element; and in those a line's length, the lines, their stride, a matrix's."""
        view = tensor.view
        return cls._staged(route), (*view.lines(tensor.storage.order), view.matrix_stride)

    @classmethod
    def encode(cls, route: Route, arguments: Arguments) -> Any:
        tensor, box = arguments.tensors[route.tensor], route.box
        element, (length, lines, stride, matrix_stride) = cls._stored(route, tensor)
        dimensions = [(Int32(length), 1), (Int32(lines), stride)]
        if route.ragged:
            dimensions[1:] = ragged_dimensions(Int32(lines), stride, element.width)
        if tensor.storage.batching != "shared":
            dimensions.append((Int32(tensor.view.matrices), matrix_stride))
        shape, strides = zip(*dimensions, strict=True)
        base = cute.make_ptr(element, Int64(tensor.base), cute.AddressSpace.gmem, assumed_align=16)
        if route.store:
            operation = cpasync.CopyBulkTensorTileS2GOp()
        elif route.multicast:
            operation = cpasync.CopyBulkTensorTileG2SMulticastOp()
        else:
            operation = cpasync.CopyBulkTensorTileG2SOp()
        atom, coordinates = cpasync.make_tiled_tma_atom(
            operation,
            cute.make_tensor(base, cute.make_layout(shape, stride=strides)),
            cute.make_composed_layout(_swizzle(box), 0, _box_layout(box)),
            (box.length, box.lines),
            internal_type=cls._staged(route) if element.width < 8 else None,
        )
        return atom, coordinates

    def prefetch_descriptor(self) -> None:
        cpasync.prefetch_descriptor(self._atom)

    def _ends(self, work: Work, row: Any, column: Any, address: Any) -> tuple[Any, Any]:
        """A box in shared memory, and the box at (row, column) of the work's group."""
        box, storage = self.box, self._tensor.storage
        position, line = (row, column) if storage.order == "col" else (column, row)
        origin = [position, line]
        if self._route.ragged:
            origin[1:] = [_WINDOW - work.length + line, _WINDOW, work.start + work.length]
        if storage.batching != "shared":
            origin.append(self._tensor.matrix(work.batch))
        moved = cute.domain_offset(tuple(map(Int32, origin)), self._coordinates)
        matrix = moved[(None, None, *[0] * (len(origin) - 2))]
        source = cute.local_tile(matrix, (box.length, box.lines), (0, 0))
        pointer = shared_pointer(self._staged(self._route), address, 128 << swizzle_bits(box))
        shared = cute.make_tensor(cute.recast_ptr(pointer, _swizzle(box)), _box_layout(box))
        flat = (cute.group_modes(tensor, 0, 2) for tensor in (shared, source))
        return cpasync.tma_partition(self._atom, 0, cute.make_layout(1), *flat)

    def load(
        self, work: Work, row: Any, column: Any, address: Any, barrier: Any, receivers: Any = None
    ) -> None:
        shared, source = self._ends(work, row, column, address)
        multicast = {"mcast_mask": Int16(receivers)} if self._route.multicast else {}
        cute.copy(self._atom, source, shared, tma_bar_ptr=barrier, **multicast)

    def store(self, work: Work, row: Any, column: Any, address: Any) -> None:
        cute.copy(self._atom, *self._ends(work, row, column, address))

    def prefetch(self, work: Work, row: Any, column: Any) -> None:
        """Starts a box on its way to L2."""
        cute.prefetch(self._atom, self._ends(work, row, column, 0)[1])


class UnpackingMap(TensorMap):
    """Counts in packed elements, and pads each run of 16 to 16 bytes. Only Blackwell has it."""

    @classmethod
    def _stored(cls, route: Route, tensor: GlobalTensor) -> tuple[Any, tuple[Any, ...]]:
        bits = bits_of(tensor.storage.dtype)
        length, lines, *strides = super()._stored(route, tensor)[1]
        return _PACKED[bits], (length * 8 // bits, lines, *(x * 8 // bits for x in strides))


class ScaleTileMap(TensorMap):
    """Scales in the blocked layout. A line holds all the tiles of 128 rows."""

    @classmethod
    def _stored(cls, route: Route, tensor: GlobalTensor) -> tuple[Any, tuple[Any, ...]]:
        view, size = tensor.view, route.box.element_bytes
        length = view.columns * (TILE_ROWS // size)
        return _BITS[size], (length, view.rows // TILE_ROWS, length, view.matrix_stride // size)
