"""The widening warps: read narrow elements and their scales, and write stages of 16-bit ones."""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, Int64, cute

from qgemm.backends.common import ptx
from qgemm.backends.common.context import Context
from qgemm.backends.common.flow import Cell, clamp, loop, select, when
from qgemm.backends.common.shared import swizzled
from qgemm.backends.common.widening import RUN, decode_scale, widen
from qgemm.backends.common.work import Work
from qgemm.frontend.scales import BLOCKS, MICROSCALED, blocked_offset
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.blueprint import WARP, WIDENED_CHUNK, Feed


class _Chunk:
    """The 32 elements of each stage that one thread widens: half of a line."""

    def __init__(self, context: Context, feed: Feed, work: Work, thread: Any, first: int) -> None:
        arguments, self._operand = context.arguments, context.form.arithmetic.operand(feed.name)
        self._context, self._feed, self._work = context, feed, work
        self._offset = swizzled(thread * (feed.box.pitch // 2), feed.box) + first * feed.box.pitch
        start, line = (thread & 1) * WIDENED_CHUNK, first + (thread >> 1)
        source = work.source_line(arguments, feed.name, line)
        # Nothing uses a line past the edge, so it is left as it is.
        inside = work.row + line < work.rows(arguments) if feed.name == "a" else source >= 0
        self._exists = inside & (line < feed.extent)
        self._line = select(self._exists, source, -1)
        self._bytes = WIDENED_CHUNK * self._operand.bits // 8
        self._zero = (self._line + 1) >> 31  # which the compiler cannot tell

        # All that differs by thread is worked out once, so a stage adds only what the warp shares.
        self._length = select(self._line >= 0, work.depth(arguments) - start, 0)
        byte = ((work.first_k(arguments) + start) >> 3) * self._operand.bits
        self._address = arguments.tensors[feed.name].address(
            work.batch, *self._at(self._line, byte)
        )
        self._kind = self._operand.scale if self._operand.scale in MICROSCALED else None
        if self._kind:
            self._scales, self._block = (
                arguments.tensors[self._operand.scale_key],
                BLOCKS[self._kind][1],
            )
            self._slot = work.first_slot(arguments, self._block) + start // self._block

    def _at(self, line: Any, along_k: Any) -> tuple[Any, Any]:
        return (line, along_k) if self._feed.name == "a" else (along_k, line)

    def load(self, k: Any) -> list[Any]:
        """The chunk's words, then a word for each of its scales. Padding is never read."""
        bits, unit = (
            self._operand.bits,
            ALIGNMENT if self._bytes % ALIGNMENT == 0 else ALIGNMENT // 2,
        )
        address = self._address + Int64((k >> 3) * bits)
        words: list[Any] = []
        for offset in range(0, self._bytes, unit):
            valid = self._length > k + 8 * offset // bits
            words += ptx.load_global(address + offset, unit, valid, whole_line=True)
        for ahead in range(0, WIDENED_CHUNK, self._block) if self._kind else ():
            scale = self._scale_address((k + ahead) >> (self._block.bit_length() - 1))
            words += ptx.load_global(scale, 1, self._length > k + ahead, whole_line=True)
        return words

    def _scale_address(self, blocks: Any) -> Any:
        scales, batch = self._scales, self._work.batch
        if scales.storage.order == "blocked":
            offset = blocked_offset(self._line, self._slot + blocks, Int32(scales.view.columns))
            return scales.address(batch, 0) + Int64(offset)
        return scales.address(batch, *self._at(self._line, self._slot)) + scales.offset(
            *self._at(0, blocks)
        )

    def clip(self, cells: Sequence[Cell], k: Any) -> None:
        """Clears what a load took from past the end of K."""
        for index, cell in enumerate(cells[: self._bytes // 4]):
            kept = clamp(self._length - k, 0, WIDENED_CHUNK) * self._operand.bits - 32 * index
            cell.value &= select(kept >= 32, -1, (Int32(1) << clamp(kept, 0, 31)) - 1)

    def store(self, words: Sequence[Any], stage: Any) -> None:
        feed, per_run = self._feed, RUN * self._operand.bits // 32
        target = self._context.form.arithmetic.staged(feed.name)
        scales = [decode_scale(byte, str(self._kind)) for byte in words[self._bytes // 4 :]] or [
            None
        ]
        base = self._context.memory.address(f"{feed.name} stages") + stage * feed.stage_bytes
        with when(self._exists):
            for run, scale in enumerate((scales[0], scales[-1])):
                narrow = words[run * per_run : (run + 1) * per_run]
                wide = widen(narrow, self._operand.element, target, scale, self._zero)
                for half in (0, 1):
                    address = base + (self._offset ^ ((2 * run + half) * ALIGNMENT))
                    ptx.store_shared(address, ALIGNMENT, wide[4 * half : 4 * half + 4])


def load_and_widen(context: Context) -> None:
    """Each stage's loads start before the stage ahead of it is widened."""
    stages, blueprint, depth = context.stages, context.blueprint, context.blueprint.tile[2]
    thread = context.warp_within("widener") * WARP + cute.arch.lane_idx()
    lines = blueprint.role["widener"].warps * WARP // 2
    cursor = stages.cursor(producer=True)
    cute.arch.griddepcontrol_wait()
    for work in context.mailbox.tiles():
        chunks = [
            _Chunk(context, feed, work, thread, first)
            for feed in blueprint.feeds
            if feed.by == "widening"
            for first in range(0, feed.extent, lines)
        ]
        held = [[Cell(word) for word in chunk.load(Int32(0))] for chunk in chunks]
        for k_tile in loop(0, work.k_tiles(context.arguments)):
            k = k_tile * depth
            with when(k + depth > work.depth(context.arguments)):
                for chunk, cells in zip(chunks, held, strict=True):
                    chunk.clip(cells, k)
            following = [chunk.load(k + depth) for chunk in chunks]
            stages.wait_until_free(cursor)
            for chunk, cells in zip(chunks, held, strict=True):
                chunk.store([cell.value for cell in cells], cursor.index.value)
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive(stages.full_barrier(cursor))
            cursor.advance()
            for cells, words in zip(held, following, strict=True):
                for cell, word in zip(cells, words, strict=True):
                    cell.value = word
