"""Places a tensor in poisoned memory, in one of the ways that users' views lie."""

import random
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qgemm.frontend.storage import ALIGNMENT
from qgemm.testing.samples import bits
from qgemm.values import round_up

Style = Literal["compact", "padded", "unaligned", "strided", "transposed", "expanded"]

POISON = 0xFF  # a NaN in every float format that has one
GUARD_BYTES = 4096


class MemoryLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    elements: int  # of the whole allocation

    def meta(self) -> Tensor:
        memory = torch.empty(self.elements, dtype=self.dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, self.offset)

    def place(self, values: Tensor | None) -> Tensor:
        """With no values, the tensor is poison too."""
        memory = torch.full((self.elements * self.dtype.itemsize,), POISON, dtype=torch.uint8)
        tensor = memory.view(self.dtype).as_strided(self.shape, self.strides, self.offset)
        if values is not None:
            once = tuple(slice(None if stride else 1) for stride in self.strides)
            bits(tensor)[once].copy_(bits(values)[once])
        return tensor


def lay_out(like: Tensor, style: Style, rng: random.Random, guard_bytes: int) -> MemoryLayout:
    axes = list(reversed(range(like.dim())))  # the contiguous one first
    if like.dim() > 1 and (like.stride(-1) != 1) != (style == "transposed"):
        axes[:2] = axes[1], axes[0]
    vector = ALIGNMENT // like.element_size()
    strides, step = [0] * like.dim(), 2 if style == "strided" else 1
    for axis in axes:
        strides[axis], step = step, step * max(like.shape[axis], 1)
        if style == "unaligned":
            step += rng.randint(0, 3)
        elif style != "compact":
            step = round_up(step, vector) + vector * rng.choice([0, 1, 8])
    if style == "expanded" and like.dim() > 2:
        strides[0] = 0
    guard = guard_bytes // like.element_size()
    offset = guard + (style == "unaligned")
    last = sum(max(size - 1, 0) * stride for size, stride in zip(like.shape, strides, strict=True))
    # Without guards an allocation still ends on a whole vector, as torch's own do.
    elements = round_up(offset + last + 1, vector) + guard
    return MemoryLayout(tuple(like.shape), tuple(strides), offset, like.dtype, elements)
