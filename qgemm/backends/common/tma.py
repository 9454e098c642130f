"""Tensor maps: encoded on the host at each launch, and used a box at a time on the device.

A ragged tensor needs no map for each group. Its lines are addressed through a window of 2**30 that
is slid to end where the group ends, so TMA's own bounds check clips there. Two more dimensions do
the sliding: one adds the group's end, and the other takes the 2**30 lines away again by wrapping
round 2**64. The idea is from Triton's `ragged_tma`.

Each dimension is as short as it can be, so that the map spans exactly the tensor. Given a larger
span, Blackwell's TMA may read up to 128 KiB past a small tensor's start.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import AddressSpace, Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from qgemm.backends.common.arguments import Arguments, GlobalTensor
from qgemm.backends.common.smem import shared_pointer, swizzle_bits
from qgemm.backends.common.work import WorkTile
from qgemm.frontend.formats.elements import ELEMENTS
from qgemm.frontend.formats.scales import TILE_ROWS
from qgemm.lowering.problem import MAX_DIMENSION
from qgemm.planner.config.kernel import (
    SCALE_TILE_BYTES,
    Box,
    EpiTransfer,
    KernelConfig,
    MicroscaleLoad,
)

_WINDOW = MAX_DIMENSION
_BITS = {1: cutlass.Uint8, 2: cutlass.Uint16, 4: cutlass.Uint32, 8: cutlass.Uint64}
_PACKED = {4: cutlass.Float4E2M1FN, 6: cutlass.Float6E3M2FN}  # only their widths matter


class TensorMapConfig(NamedTuple):
    """The static half of a tensor map."""

    kind: type["TensorMap"]
    key: str
    tensor: str
    box: Box
    ragged: bool
    store: bool = False
    multicast: bool = False


def tensor_map_configs(config: KernelConfig) -> list[TensorMapConfig]:
    desc = config.desc
    along_k = desc.varlen == "k" and not desc.spreads_groups
    ragged = {"a": desc.ragged_rows or along_k, "b": along_k}
    operands = [
        TensorMapConfig(
            UnpackingMap if load.padded_bits else TensorMap,
            *(load.name, load.name, load.box, ragged[load.name]),
            multicast=load.sharers > 1,
        )
        for load in config.loads
        if load.by == "tma"
    ]
    operands += [operands[0]._replace(key=x.trimmed_key, box=x.box) for x in config.trimmed_loads]
    operands += [
        whole._replace(key=load.edge_key, box=load.box._replace(lines=load.edge_lines))
        for load in config.loads
        for whole in operands
        if load.edge_lines and whole.key == load.name
    ]
    operands += [
        TensorMapConfig(
            ScaleTileMap, f"{load.name}_scale", f"{load.name}_scale", _scale_box(load), False
        )
        for load in config.microscale_loads
        if load.by == "tma"
    ]
    transfers = [
        TensorMapConfig(TensorMap, x.key, x.name, x.box, desc.ragged_rows, store=is_store)
        for x, is_store in _epilogue_transfers(config)
        if x.transport == "tma"
    ]
    return list(dict.fromkeys(operands + transfers))


def _epilogue_transfers(config: KernelConfig) -> Iterator[tuple[EpiTransfer, bool]]:
    """Each with whether it is a store."""
    for epi_tile in config.staging.epi_tiles:
        for load in epi_tile.loads:
            yield load, False
        for store in epi_tile.stores:
            yield store, True
            if config.has_half_strips:
                yield store.top_half, True


def _scale_box(load: MicroscaleLoad) -> Box:
    """In elements of eight bytes, since a box's side is at most 256."""
    return Box("row", load.k_tiles * SCALE_TILE_BYTES // 8, load.row_tiles // load.boxes, 8)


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

    def __init__(
        self, setup: TensorMapConfig, encoded: Sequence[Any], arguments: Arguments
    ) -> None:
        self._setup, self._tensor = setup, arguments.tensors[setup.tensor]
        self.box, (self._atom, self._coordinates) = setup.box, encoded

    @staticmethod
    def _staged(setup: TensorMapConfig) -> Any:
        """TMA moves bits, except that it rounds fp32 operands to TF32, which MMA would truncate."""
        size = setup.box.element_bytes
        return cutlass.TFloat32 if size == 4 and setup.tensor in ("a", "b") else _BITS[size]

    @classmethod
    def _stored(cls, setup: TensorMapConfig, tensor: GlobalTensor) -> tuple[Any, tuple[Any, ...]]:
        """The map's element; and in those a line's length, the lines, their stride, a matrix's."""
        view = tensor.view
        return cls._staged(setup), (*view.lines(tensor.storage.order), view.matrix_stride)

    @classmethod
    def encode(cls, setup: TensorMapConfig, arguments: Arguments) -> Any:
        tensor, box = arguments.tensors[setup.tensor], setup.box
        element, (length, lines, stride, matrix_stride) = cls._stored(setup, tensor)
        dimensions = [(Int32(length), 1), (Int32(lines), stride)]
        if setup.ragged:
            dimensions[1:] = ragged_dimensions(Int32(lines), stride, element.width)
        if tensor.storage.batching != "shared":
            dimensions.append((Int32(tensor.view.matrices), matrix_stride))
        shape, strides = zip(*dimensions, strict=True)
        base = cute.make_ptr(element, Int64(tensor.base), AddressSpace.gmem, assumed_align=16)
        if setup.store:
            operation = cpasync.CopyBulkTensorTileS2GOp()
        elif setup.multicast:
            operation = cpasync.CopyBulkTensorTileG2SMulticastOp()
        else:
            operation = cpasync.CopyBulkTensorTileG2SOp()
        atom, coordinates = cpasync.make_tiled_tma_atom(
            operation,
            cute.make_tensor(base, cute.make_layout(shape, stride=strides)),
            cute.make_composed_layout(_swizzle(box), 0, _box_layout(box)),
            (box.length, box.lines),
            internal_type=cls._staged(setup) if element.width < 8 else None,
        )
        return atom, coordinates

    def prefetch_descriptor(self) -> None:
        cpasync.prefetch_descriptor(self._atom)

    def _ends(self, work: WorkTile, row: Any, column: Any, address: Any) -> tuple[Any, Any]:
        """A box in shared memory, and the box at (row, column) of the work's group."""
        box, storage = self.box, self._tensor.storage
        position, line = (row, column) if storage.order == "col" else (column, row)
        origin = [position, line]
        if self._setup.ragged:
            origin[1:] = [_WINDOW - work.length + line, _WINDOW, work.start + work.length]
        if storage.batching != "shared":
            origin.append(self._tensor.matrix(work.batch))
        moved = cute.domain_offset(tuple(map(Int32, origin)), self._coordinates)
        matrix = moved[(None, None, *[0] * (len(origin) - 2))]
        source = cute.local_tile(matrix, (box.length, box.lines), (0, 0))
        pointer = shared_pointer(self._staged(self._setup), address, 128 << swizzle_bits(box))
        shared = cute.make_tensor(cute.recast_ptr(pointer, _swizzle(box)), _box_layout(box))
        flat = (cute.group_modes(tensor, 0, 2) for tensor in (shared, source))
        return cpasync.tma_partition(self._atom, 0, cute.make_layout(1), *flat)

    def load(
        self,
        work: WorkTile,
        row: Any,
        column: Any,
        address: Any,
        barrier: Any,
        receivers: Any = None,
        cache_policy: Any = None,
    ) -> None:
        shared, source = self._ends(work, row, column, address)
        options = {"mcast_mask": Int16(receivers)} if self._setup.multicast else {}
        if cache_policy is not None:
            options["cache_policy"] = cache_policy
        cute.copy(self._atom, source, shared, tma_bar_ptr=barrier, **options)

    def store(self, work: WorkTile, row: Any, column: Any, address: Any) -> None:
        cute.copy(self._atom, *self._ends(work, row, column, address))

    def prefetch(self, work: WorkTile, row: Any, column: Any) -> None:
        """Starts a box on its way to L2."""
        cute.prefetch(self._atom, self._ends(work, row, column, 0)[1])


class UnpackingMap(TensorMap):
    """Counts in packed elements, and pads each run of 16 to 16 bytes. Only Blackwell has it."""

    @classmethod
    def _stored(cls, setup: TensorMapConfig, tensor: GlobalTensor) -> tuple[Any, tuple[Any, ...]]:
        bits = ELEMENTS[tensor.storage.dtype].bits
        length, lines, *strides = super()._stored(setup, tensor)[1]
        return _PACKED[bits], (length * 8 // bits, lines, *(x * 8 // bits for x in strides))


class ScaleTileMap(TensorMap):
    """Scales in the blocked layout. A line holds all the tiles of 128 rows."""

    @classmethod
    def _stored(cls, setup: TensorMapConfig, tensor: GlobalTensor) -> tuple[Any, tuple[Any, ...]]:
        view, size = tensor.view, setup.box.element_bytes
        length = view.columns * (TILE_ROWS // size)
        return _BITS[size], (length, view.rows // TILE_ROWS, length, view.matrix_stride // size)
