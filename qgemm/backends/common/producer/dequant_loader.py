"""The dequantising warps: read narrow elements and their scales, and write 16-bit stages."""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.convert.dequantize import decode_scale, dequantize
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, clamp, loop, select, when
from qgemm.backends.common.producer.prologue_loader import PrologueChunks
from qgemm.backends.common.smem import swizzled
from qgemm.backends.common.work import WorkTile
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.config.kernel import DEQUANT_CHUNK, WARP, OperandLoad


class _Chunk:
    """The 32 elements of each stage that one thread dequantises: half of a line."""

    def __init__(
        self, context: Context, load: OperandLoad, work: WorkTile, thread: Any, first: int
    ) -> None:
        arguments, self._operand = context.arguments, context.desc.arithmetic.operand(load.name)
        self._context, self._load, self._work = context, load, work
        self._offset = swizzled(thread * (load.box.pitch // 2), load.box) + first * load.box.pitch
        self._start = (thread & 1) * DEQUANT_CHUNK
        line = first + (thread >> 1)
        whole = first + context.config.role["widener"].warps * WARP // 2 <= load.extent
        self._exists = True if whole else line < load.extent
        self._line = select(
            self._exists,
            work.source_line(arguments, load.name, context.first_line(load) + line),
            -1,
        )
        self._bytes = DEQUANT_CHUNK * self._operand.bits // 8

    def _at(self, along_k: Any) -> tuple[Any, Any]:
        return (self._line, along_k) if self._load.name == "a" else (along_k, self._line)

    def _bits_left(self, k: Any) -> Any:
        left = self._work.depth(self._context.arguments) - k - self._start
        return clamp(left, 0, DEQUANT_CHUNK) * self._operand.bits

    def load(self, k: Any) -> list[Any]:
        """The chunk's words, then a word for each of its scales. Padding is never read."""
        arguments, work = self._context.arguments, self._work
        left = select(self._line >= 0, self._bits_left(k), 0)
        byte = ((work.first_k(arguments) + k + self._start) >> 3) * self._operand.bits
        address = arguments.tensors[self._load.name].address(work.batch, *self._at(byte))
        unit = ALIGNMENT if self._bytes % ALIGNMENT == 0 else ALIGNMENT // 2
        words = [
            word
            for offset in range(0, self._bytes, unit)
            for word in ptx.load_global(address + offset, unit, left > 8 * offset, whole_line=True)
        ]
        if self._operand.scale_at == "shared memory":
            block, scales = self._operand.scale.block, arguments.tensors[self._operand.scale_key]
            first = work.first_block(arguments, block)
            first += (k + self._start) >> (block.bit_length() - 1)
            for i in range(DEQUANT_CHUNK // block):
                valid = left > i * block * self._operand.bits
                address = scales.scale_address(self._load.name, work.batch, self._line, first + i)
                words += ptx.load_global(address, 1, valid, whole_line=True)
        return words

    def clip(self, cells: Sequence[Cell], k: Any) -> None:
        """Clears what a load took from past the end of K."""
        for index, cell in enumerate(cells[: self._bytes // 4]):
            kept = self._bits_left(k) - 32 * index
            cell.value &= select(kept >= 32, -1, (Int32(1) << clamp(kept, 0, 31)) - 1)

    def store(self, words: Sequence[Any], stage: Any, k: Any) -> None:
        load, narrow, codes = self._load, words[: self._bytes // 4], words[self._bytes // 4 :]
        scales = [decode_scale(byte, self._operand.scale) for byte in codes] or [None]
        base = self._context.stage_address(load, stage)
        with when(self._exists):
            for run, scale in enumerate((scales[0], scales[-1])):
                wide = dequantize(narrow, run, self._operand.element, self._operand.staged, scale)
                for half in (0, 1):
                    address = base + (self._offset ^ ((2 * run + half) * ALIGNMENT))
                    ptx.store_shared(address, ALIGNMENT, wide[4 * half : 4 * half + 4])


def load_and_dequantize(context: Context) -> None:
    """Each stage's loads start before the stage ahead of it is dequantised."""
    stages, config, depth = context.stages, context.config, context.config.tile[2]
    thread = context.warp_within("widener") * WARP + cute.arch.lane_idx()
    lines = config.role["widener"].warps * WARP // 2
    state = stages.state(producer=True)
    context.wait_for_previous_kernel()
    for work in context.work_tiles.tiles():
        chunks: list[_Chunk | PrologueChunks] = []
        for load in (load for load in config.loads if load.by == "dequant"):
            if context.desc.arithmetic.operand(load.name).program:
                chunks.append(PrologueChunks(context, load, work, thread))
            else:
                firsts = range(0, load.extent, lines)
                chunks += [_Chunk(context, load, work, thread, first) for first in firsts]
        first_k = Int32(work.first_k_tile * depth)
        held = [[Cell(word) for word in chunk.load(first_k)] for chunk in chunks]
        for k_tile in loop(*work.k_range(context.arguments)):
            k = k_tile * depth
            with when(k + depth > work.depth(context.arguments)):
                for chunk, cells in zip(chunks, held, strict=True):
                    chunk.clip(cells, k)
            following = [chunk.load(k + depth) for chunk in chunks]
            stages.wait_until_free(state)
            for chunk, cells in zip(chunks, held, strict=True):
                chunk.store([cell.value for cell in cells], state.index.value, k)
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive(stages.full_barrier(state))
            state.advance()
            for cells, words in zip(held, following, strict=True):
                for cell, word in zip(cells, words, strict=True):
                    cell.value = word
