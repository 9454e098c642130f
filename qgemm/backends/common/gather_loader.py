"""The gather warps: fill A's stages by index, with 16-byte `cp.async`, eight threads to a line."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from cutlass import Int32, Int64, cute

from qgemm.backends.common import ptx
from qgemm.backends.common.context import Context
from qgemm.backends.common.flow import Cell, clamp, either, loop, select, smaller
from qgemm.backends.common.shared import swizzled
from qgemm.backends.common.work import Work
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.blueprint import WARP

_LOOKAHEAD = 4  # stages whose indices along K are loaded together


class _Gatherer:
    """Each warp takes a stretch of the box's lines, and each lane looks one of them up.

    A line's *source* is its distance from A's start in chunks of 16 bytes, or -1 to read zeros.
    That takes half the registers of an address.
    """

    def __init__(self, context: Context) -> None:
        self.context, self.feed = context, context.blueprint.feeds[0]
        self.a, self.indices = (context.arguments.tensors[name] for name in ("a", "a_index"))
        self.length, self.tokens, self.stride = self.a.view.lines(self.a.storage.order)
        self.cursor, self.lane = context.stages.cursor(producer=True), cute.arch.lane_idx()

        box = self.feed.box
        self.per_chunk, self.chunks = ALIGNMENT // box.element_bytes, box.pitch // ALIGNMENT
        self.lines = box.lines // context.blueprint.role["gatherer"].warps
        self.first_line = context.warp_within("gatherer") * self.lines
        self.passes = range(0, self.lines, WARP // self.chunks)

    def look_up(self, work: Work, first: Any, end: Any) -> Any:
        """Starts loading one line's index for each lane; -1 past `end`."""
        line = first + self.first_line + self.lane
        return self.indices.load(
            self.indices.address(work.batch, work.start + line), line < end, -1
        )

    def sources(self, indices: Sequence[Any]) -> list[Any]:
        """Hands each lane the sources of the lines that it copies from."""
        stride = Int32(self.stride // self.per_chunk)
        held = [select((i >= 0) & (i < self.tokens), Int32(i) * stride, -1) for i in indices]
        mine = self.lane // self.chunks
        return [cute.arch.shuffle_sync(held[i // WARP], i % WARP + mine) for i in self.passes]

    def fill_stage(self, work: Work, sources: Sequence[Any], position: Any) -> None:
        """Copies from `position` along each source line."""
        stages, box = self.context.stages, self.feed.box
        stage = (
            self.context.memory.address("a stages")
            + self.cursor.index.value * self.feed.stage_bytes
        )
        first = position + self.lane % self.chunks * self.per_chunk
        start = self.a.address(work.batch, 0) + Int64(first) * box.element_bytes

        def copy(at_edge: bool) -> None:
            for index in range(self.feed.boxes):
                left = Int32(self.length) - first - index * box.length
                nbytes = clamp(left, 0, self.per_chunk) * box.element_bytes if at_edge else None
                for line, source in zip(self.passes, sources, strict=True):
                    offset = swizzled(line % 8 * box.pitch + self.lane * ALIGNMENT, box)
                    offset += self.first_line * box.pitch
                    beyond = index * box.nbytes + line // 8 * 8 * box.pitch
                    ptx.copy_chunk(
                        stage + offset + beyond, start + index * box.pitch, source, nbytes
                    )

        stages.wait_until_free(self.cursor)
        inside = position + self.feed.boxes * box.length <= Int32(self.length)
        either(inside, partial(copy, at_edge=False), partial(copy, at_edge=True))
        cute.arch.cp_async_mbarrier_arrive_noinc(stages.full_barrier(self.cursor))
        self.cursor.advance()

    def gather_rows(self, work: Work) -> None:
        arguments = self.context.arguments
        rows = [work.row + ahead for ahead in range(0, self.lines, WARP)]
        sources = self.sources([self.look_up(work, row, work.rows(arguments)) for row in rows])
        for k_tile in loop(0, work.k_tiles(arguments)):
            self.fill_stage(work, sources, k_tile * self.feed.box.length)

    def gather_along_k(self, work: Work) -> None:
        """A load of indices queues behind the copies before it, so it starts stages early."""
        depth, k_tiles = self.feed.box.lines, work.k_tiles(self.context.arguments)

        def look_ahead(first: Any) -> list[Any]:
            return [self.look_up(work, (first + i) * depth, work.length) for i in range(_LOOKAHEAD)]

        upcoming = [Cell(index) for index in look_ahead(0)]
        for first in loop(0, k_tiles, _LOOKAHEAD):
            current = [Cell(cell.value) for cell in upcoming]
            for cell, index in zip(upcoming, look_ahead(first + _LOOKAHEAD), strict=True):
                cell.value = index
            for _ in loop(first, smaller(first + _LOOKAHEAD, k_tiles)):
                self.fill_stage(work, self.sources([current[0].value]), work.row)
                for cell, following in pairwise(current):
                    cell.value = following.value


def load_by_index(context: Context) -> None:
    gatherer = _Gatherer(context)
    cute.arch.griddepcontrol_wait()
    for work in context.mailbox.tiles():
        if context.form.varlen == "k":
            gatherer.gather_along_k(work)
        else:
            gatherer.gather_rows(work)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
