"""The gather warps: fill A's stages by index, with 16-byte `cp.async`, eight threads to a line."""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, Int64, cute

from qgemm.backends.common import ptx
from qgemm.backends.common.context import Context
from qgemm.backends.common.flow import Cell, clamp, larger, loop, select
from qgemm.backends.common.shared import swizzled
from qgemm.backends.common.work import Work
from qgemm.planner.blueprint import WARP

_CHUNK = 16  # bytes
_PREFETCH_K_TILES = 4  # how far ahead indices along K are brought to the cache


class _Gatherer:
    def __init__(self, context: Context) -> None:
        self.context, self.feed = context, context.blueprint.feeds[0]
        self.a, self.indices = (context.arguments.tensors[name] for name in ("a", "a_index"))
        self.length, self.tokens, self.stride = self.a.view.lines(self.a.storage.order)
        self.cursor = context.stages.cursor(producer=True)

        box = self.feed.box
        self.thread = context.warp_within("gatherer") * WARP + cute.arch.lane_idx()
        self.threads = context.blueprint.role["gatherer"].warps * WARP
        chunks = box.pitch // _CHUNK
        self.line, self.chunk = self.thread // chunks, self.thread % chunks
        self.passes = range(0, box.lines, self.threads // chunks)

    def look_up(self, work: Work, first: Any, end: Any) -> list[Any]:
        """The source of each of this thread's lines; -1 reads zeros."""
        lines = (first + self.line + ahead for ahead in self.passes)
        return [
            self.indices.load_index(work.batch, work.start + line, line < end, self.tokens)
            for line in lines
        ]

    def fill_stage(self, work: Work, sources: Sequence[Any], position: Any) -> None:
        """Copies from `position` along each source line."""
        stages, box, size = self.context.stages, self.feed.box, self.a.storage.element_bytes
        stages.wait_until_free(self.cursor)
        stage = self.context.memory.address("a stages") + self.cursor.index.value * self.feed.stage_bytes
        destination = stage + swizzled(self.thread * _CHUNK, box)
        matrix = self.a.address(work.batch, 0)
        for index in range(self.feed.boxes):
            first = position + index * box.length + self.chunk * (_CHUNK // size)
            nbytes = clamp(Int32(self.length) - first, 0, _CHUNK // size) * size
            start = matrix + Int64(first) * size
            for ahead, source in zip(self.passes, sources, strict=True):
                ptx.copy_async(
                    destination + (index * box.nbytes + ahead * box.pitch),
                    start + Int64(larger(source, 0)) * (self.stride * size),
                    select(source >= 0, nbytes, 0),
                )
        cute.arch.cp_async_mbarrier_arrive_noinc(stages.full_barrier(self.cursor))
        self.cursor.advance()

    def gather_rows(self, work: Work) -> None:
        arguments = self.context.arguments
        sources = self.look_up(work, work.row, work.rows(arguments))
        for k_tile in loop(0, work.k_tiles(arguments)):
            self.fill_stage(work, sources, k_tile * self.feed.box.length)

    def gather_along_k(self, work: Work) -> None:
        depth = self.feed.box.lines
        upcoming = [Cell(source) for source in self.look_up(work, 0, work.length)]
        for k_tile in loop(0, work.k_tiles(self.context.arguments)):
            self.fill_stage(work, [cell.value for cell in upcoming], work.row)
            far = (k_tile + _PREFETCH_K_TILES) * depth + self.thread
            wanted = (self.thread < depth) & (far < work.length)
            ptx.prefetch_global(self.indices.address(0, work.start + far), wanted)
            following = self.look_up(work, (k_tile + 1) * depth, work.length)
            for cell, source in zip(upcoming, following, strict=True):
                cell.value = source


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
