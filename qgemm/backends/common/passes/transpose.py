"""The kernel that copies a batch of matrices into the other layout: `out[j, i] = x[i, j]`."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from cutlass import Int32, Int64, cute

from qgemm.backends.common.arguments import GlobalTensor
from qgemm.backends.common.convert.dequantize import permute
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.passes.base import Pass, divide
from qgemm.frontend.storage import ALIGNMENT
from qgemm.values import ceil_div

_WORDS = ALIGNMENT // 4


class Transpose(Pass):
    """A thread transposes a square of 16-byte vectors in registers. A CTA's threads then trade
    squares through shared memory, so that loads and stores both cover whole cache lines.

    `out` has room for whole vectors, and gets zeros where it is larger than `x`. `option` is the
    number of batch dimensions, and the extras are each one's size and its stride in `x`.
    """

    @property
    def extras(self) -> int:  # type: ignore[override]
        return 2 * self.option

    @property
    def threads(self) -> int:  # type: ignore[override]
        return self._side**2

    @property
    def _side(self) -> int:
        """Of a CTA's tile, in squares. Those of narrow elements hold more bytes."""
        return 16 if self._vector == _WORDS else 8

    @property
    def _vector(self) -> int:
        return ALIGNMENT // self.storages[0].element_bytes

    def _tiles(self, length: Any) -> Any:
        return ceil_div(Int32(length), self._side * self._vector)

    def blocks(self, tensors: dict[str, GlobalTensor]) -> Any:
        view = tensors["out"].view
        return view.matrices * self._tiles(view.rows) * self._tiles(view.columns)

    def locate(self, tensors: dict[str, GlobalTensor], *extras: Any) -> tuple[Any, ...]:
        """The tile's matrix in `x` and in `out`, and its first row and column of `x`."""
        x, out, span = tensors["x"], tensors["out"], self._side * self._vector
        block = Int32(cute.arch.block_idx()[0])
        block, across = divide(block, self._tiles(out.view.rows))
        batch, down = divide(block, self._tiles(out.view.columns))
        source, destination = x.base, out.address(batch, 0)
        for size, stride in zip(extras[::2], extras[1::2], strict=True):
            batch, index = divide(batch, Int32(size))
            source += Int64(index) * stride * x.storage.element_bytes
        return source, destination, down * span, across * span

    def run(self, tensors: dict[str, GlobalTensor], *located: Any) -> None:
        (source, destination, top, left), out, vector = located, tensors["out"], self._vector
        slow, fast = divide(Int32(cute.arch.thread_idx()[0]), self._side)
        shared = cute.arch.alloc_smem(Int32, self.threads * vector * _WORDS, 128).toint()

        def slot(down: Any, across: Any, line: int) -> Any:
            """Eight squares in a row or in a column take eight different groups of banks."""
            return (
                shared + (line * self.threads + across * self._side + (down ^ across)) * ALIGNMENT
            )

        row, column = top + slow * vector, left + fast * vector
        square = [self._load(tensors["x"], source, row + i, column) for i in range(vector)]
        for j, words in enumerate(_transposed(square)):
            ptx.store_shared(slot(slow, fast, j), ALIGNMENT, words)
        cute.arch.sync_threads()
        row, column = left + slow * vector, top + fast * vector
        square = [ptx.load_shared(slot(fast, slow, j), ALIGNMENT) for j in range(vector)]
        for j, words in enumerate(square):
            inside = (row + j < Int32(out.view.rows)) & (column < Int32(out.view.columns))
            ptx.store_global(destination + out.offset(row + j, column), ALIGNMENT, words, inside)

    def _load(self, x: GlobalTensor, matrix: Any, row: Any, column: Any) -> ptx.Words:
        """A vector, with zeros past the edges."""
        first, size = matrix + x.offset(row, column), x.storage.element_bytes
        exists, left = row < Int32(x.view.rows), Int32(x.view.columns) - column
        if x.storage.aligned:
            return ptx.load_global(first, ALIGNMENT, exists & (left > 0))
        step, per_word = x.view.column_stride * size, 4 // size
        elements = [
            ptx.load_global(first + i * step, size, exists & (left > i))[0] << i * size % 4 * 8
            for i in range(self._vector)
        ]
        return [reduce(or_, elements[i : i + per_word]) for i in range(0, self._vector, per_word)]


def _transposed(square: Sequence[ptx.Words]) -> list[ptx.Words]:
    """Each word's elements go to as many lines, so that many words are transposed together."""
    per_word = len(square) // _WORDS
    groups = [square[first : first + per_word] for first in range(0, len(square), per_word)]
    lines: list[ptx.Words] = []
    for word in range(_WORDS):
        lines += zip(*(_within_words([x[word] for x in group]) for group in groups), strict=True)
    return lines


def _within_words(words: ptx.Words) -> ptx.Words:
    """Transposes one word, two of two elements, or four of four."""
    if len(words) == 1:
        return words
    if len(words) == 2:
        return [permute(words[0], words[1], halves) for halves in (0x5410, 0x7632)]
    pairs = (
        [permute(words[i], words[i + 1], zipped) for i in (0, 2)] for zipped in (0x5140, 0x7362)
    )
    return [word for pair in pairs for word in _within_words(pair)]
