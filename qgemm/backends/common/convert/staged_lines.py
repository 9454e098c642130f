"""A narrow B as TMA staged it, in the groups of MMA fragments that a warp makes of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from cutlass import cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.smem import swizzled
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.config.kernel import BLOCK_DEPTH, K_BLOCKS

# Of a stage: a strip, the first of four blocks along K, and their fragments, made as they are read.
Groups = Iterator[tuple[int, int, Iterable[ptx.Words]]]
TakeGroups = Callable[[Groups], None]


class StagedLines:
    def __init__(self, context: Context, first_lines: Sequence[Any]) -> None:
        """Each strip is 16 lines, from one of `first_lines`."""
        self._context, self._first_lines, self._lane = context, first_lines, cute.arch.lane_idx()
        self._load, self._element = context.config.loads[1], context.desc.arithmetic.b.element
        first_blocks = range(0, context.config.tile[2] // BLOCK_DEPTH, K_BLOCKS)
        self._groups = [(strip, at) for at, strip in product(first_blocks, range(len(first_lines)))]

    def address(self, stage: Any, strip: int, line: Any, byte: Any) -> Any:
        box, first = self._load.box, self._first_lines[strip]
        offset = swizzled((first + line) * box.pitch, box) ^ byte
        return self._context.stage_address(self._load, stage) + offset

    def groups(self, stage: Any, first: ptx.Words | None = None) -> Iterator[tuple[int, int, Any]]:
        """Each group's strip, first block and words. The next one loads while one is decoded."""
        following = self.words(stage, 0) if first is None else first
        for number, place in enumerate(self._groups, 1):
            words = following
            following = self.words(stage, number) if number < len(self._groups) else ()
            yield *place, words

    def words(self, stage: Any, group: int) -> ptx.Words:
        """The top row's, and then the bottom one's.

        In the fragments' order, a lane gets only its own. Otherwise it reads the whole of a row.
        """
        (strip, first_block), lane = self._groups[group], self._lane
        size = BLOCK_DEPTH * self._element.bits // 8
        first = first_block * size
        if self._element.run > 1:
            line, chunk = (lane & 7) + (lane >> 4 << 3), (lane & 8) * 2
            return ptx.load_matrices(self.address(stage, strip, line, first + chunk), False)
        return [
            word
            for row in (0, 8)
            for at in range(first, first + K_BLOCKS * size, ALIGNMENT)
            for word in ptx.load_shared(
                self.address(stage, strip, (lane >> 2) + row, at), ALIGNMENT
            )
        ]
