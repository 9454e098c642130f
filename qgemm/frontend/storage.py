"""How a kernel addresses a tensor: as a batch of strided matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.elements import ELEMENTS
from qgemm.values import round_up

ALIGNMENT = 16  # bytes; what TMA and cp.async ask of every address and stride
STRICTEST_ALIGNMENT = 32  # what TMA asks where it pads packed elements

Order = Literal["row", "col", "strided", "blocked", "tiled"]  # see lowering/tiled_scales.py
Batching = Literal["shared", "own", "repeated"]
Rearrangement = Literal["none", "spread groups", "unblock"]


@dataclass(frozen=True)
class Storage:
    """What a kernel knows of a tensor at compile time."""

    name: str
    dtype: str
    order: Order = "strided"
    aligned: bool = False  # can move 16 bytes at a time
    batching: Batching = "shared"
    zero_unowned: bool = False  # an output whose rows outside every group are cleared

    @property
    def element_bytes(self) -> int:
        """Packed elements are addressed a byte at a time."""
        element = ELEMENTS.get(self.dtype)
        return max(element.bits // 8, 1) if element else dtypes.BYTES[self.dtype]


class View(NamedTuple):
    """What a kernel learns of a tensor at launch. Batch i uses matrix `i // repeat % matrices`."""

    rows: int
    columns: int
    row_stride: int
    column_stride: int
    matrices: int = 1
    matrix_stride: int = 0
    repeat: int = 1

    def batching(self, batches: int) -> Batching:
        if self.matrices == 1:
            return "shared"
        return "own" if self.matrices == batches else "repeated"

    def order(self, preferred: Order = "row") -> Order:
        """A dimension of size 1 is contiguous whatever its stride."""
        fits = {
            "row": self.columns == 1 or self.column_stride == 1,
            "col": self.rows == 1 or self.row_stride == 1,
        }
        if fits["row"] and fits["col"] and (self.rows == 1) != (self.columns == 1):
            return "row" if self.rows == 1 else "col"
        candidates: tuple[Order, ...] = (preferred, "row", "col")
        return next((order for order in candidates if fits.get(order)), "strided")

    def lines(self, order: Order) -> tuple[int, int, int]:
        """The length of the contiguous lines, their number, and the stride between them."""
        if order == "col":
            return self.rows, self.columns, self.column_stride
        return self.columns, self.rows, self.row_stride


def view_of(tensor: Tensor, batch: tuple[int, ...]) -> View | None:
    """None if the leading dimensions of `tensor` need more than one stride."""
    *sizes, rows, columns = tensor.shape
    *strides, row_stride, column_stride = tensor.stride()
    matrices, matrix_stride, repeat, passed = 1, 0, 1, 1
    for extent, size, stride in zip(batch[::-1], sizes[::-1], strides[::-1], strict=False):
        if size > 1 and stride:
            if matrices == 1:
                matrix_stride, repeat = stride, passed
            elif stride != matrices * matrix_stride or passed != matrices * repeat:
                return None
            matrices *= size
        passed *= extent
    return View(rows, columns, row_stride, column_stride, matrices, matrix_stride, repeat)


def address_of(tensor: Tensor) -> int:
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return offset if tensor.is_meta else tensor.data_ptr()


def meta_view(like: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """A meta tensor with the dtype and the alignment of `like`."""
    offset = address_of(like) % STRICTEST_ALIGNMENT // like.element_size()
    memory = torch.empty(2**56, dtype=like.dtype, device="meta")  # room for any view
    return memory.as_strided(shape, strides, offset)


def is_aligned(tensor: Tensor, view: View, order: Order, unit: int = ALIGNMENT) -> bool:
    """Whether every stride is a multiple of `unit` bytes, and the address of its power of two."""
    size = tensor.element_size()
    length, count, stride = view.lines(order)
    steps = (view.matrix_stride * size, stride * size if count > 1 else 0)
    fits = address_of(tensor) % (unit & -unit) == 0 and all(step % unit == 0 for step in steps)
    return order != "strided" and (count == 1 or stride >= length) and fits


def with_legal_strides(view: View, order: Order) -> View:
    """Replaces the strides of dimensions of size 1, which a tensor map still checks."""
    length, count, stride = view.lines(order)
    if count == 1:
        stride = round_up(length, ALIGNMENT)
    row_stride, column_stride = (1, stride) if order == "col" else (stride, 1)
    return view._replace(
        row_stride=row_stride,
        column_stride=column_stride,
        matrix_stride=view.matrix_stride or ALIGNMENT,
    )


@dataclass(frozen=True)
class Copy:
    """A tensor that a kernel cannot use where it lies."""

    name: str
    reason: str
    order: Order
    shape: tuple[int, ...]
    nbytes: int
    rearrangement: Rearrangement = "none"  # done before `make`

    def make(self, tensor: Tensor) -> Tensor:
        """An aligned copy. Where `shape` is larger than the tensor, zeros fill the rest."""
        *batch, rows, columns = self.shape
        if tensor.element_size() == 1:  # torch cannot copy every narrow dtype
            tensor = tensor.view(torch.uint8)
        count, length = (columns, rows) if self.order == "col" else (rows, columns)
        pitch = round_up(length, ALIGNMENT // tensor.element_size())
        buffer = tensor.new_empty((*batch, count, pitch))[..., :length]
        buffer = buffer.mT if self.order == "col" else buffer
        if tensor.numel() == 0:
            return buffer.zero_()
        if not batch:  # its batches, if it has any, were flattened into rows
            tensor = tensor.flatten(0, -2)
        # Where the tensor was expanded along a batch dimension, one matrix serves.
        tensor = tensor[tuple(slice(size) for size in self.shape[-tensor.dim() :])]
        if tensor.shape[-2:] != (rows, columns):
            buffer.zero_()
        buffer[..., : tensor.shape[-2], : tensor.shape[-1]] = tensor
        return buffer
