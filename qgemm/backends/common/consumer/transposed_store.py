"""Stores the sums of a swapped tile that only need rounding, without turning them into strips.

Each *round* writes some strips to the output slots, by `stmatrix.trans`, and a warp sends each.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cutlass import cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.consumer.partial_sums import has_portion
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import loop, select, switch, when
from qgemm.backends.common.epilogue.stores import send
from qgemm.backends.common.epilogue.subtile import SubTile, element_offset
from qgemm.planner.config.kernel import STRIP_ROWS, WARPGROUP_ROWS
from qgemm.values import ceil_div

_FEW_SLOTS = 4  # more serve two rounds in turn, so that one is written while the last is sent


class TransposedStore:
    """This warp's sums are of 16 columns from `first_column` on, and a warpgroup's rows later."""

    def __init__(
        self, context: Context, group: MmaGroup, first_column: Any, subs: Sequence[SubTile]
    ) -> None:
        self._context, self._config, self._group = context, context.config, group
        self._subs = [sub for sub in subs if sub.strip == 0]
        (self._transfer,), slots = subs[0].epi_tile.stores, context.config.output_slots
        box, lane = self._transfer.box, ptx.lane_index()
        column, line = first_column + (lane & 8), (lane & 7) + (lane >> 4 << 3)
        self._own = column // box.columns * box.nbytes
        self._own += element_offset(box, line, column % box.columns)
        self._strips = ceil_div(context.config.tile[0], STRIP_ROWS)
        self._alternates = _FEW_SLOTS < slots < self._strips
        self._each_round = slots // 2 if self._alternates else slots
        self._rounds = ceil_div(self._strips, self._each_round)

    def run(self, sums: Accumulator, portions: Any) -> None:
        """Only the rows of those `portions` hold the whole of K."""
        words = sums.rounded(self._context.desc.storage[self._transfer.name].dtype)
        for number in loop(0, self._rounds) if self._rounds > 1 else [0]:
            buffers = self._free_buffers(number)
            switch(number, range(self._rounds), partial(self._write, words, buffers))
            cute.arch.fence_proxy("async.shared", space="cta")
            self._group.sync()
            self._send(buffers, portions, number)

    def _fits_in_stages(self) -> Any:
        """In a single wave no load follows, so that no round need wait for an earlier one."""
        config = self._config
        staged = config.stages * sum(load.stage_bytes for load in config.loads)
        fits = self._rounds > 1 and self._strips * config.output_bytes <= staged
        return fits and self._context.arguments.sizes.is_one_wave

    def _free_buffers(self, number: Any) -> Any:
        """Waits until TMA has read a round's, and returns their address."""
        context, round_bytes = self._context, self._each_round * self._config.output_bytes
        slots, in_stages = context.output_slots(self._group.number), self._fits_in_stages()
        if self._alternates:
            slots += (number & 1) * round_bytes
        with when((number == 0) | (in_stages ^ True)):
            if self._alternates:
                with when(number == 0):
                    cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.cp_async_bulk_wait_group(int(self._alternates), read=True)
            self._group.sync()
        return select(in_stages, context.memory.address("a stages") + number * round_bytes, slots)

    def _write(self, words: Accumulator, buffers: Any, number: int) -> None:
        box, rows = self._transfer.box, self._config.tile[0]
        firsts = range(number * self._each_round * STRIP_ROWS, rows, STRIP_ROWS)
        for slot, row in enumerate(firsts[: self._each_round]):
            for part in range(words.strips):
                offset = slot * self._config.output_bytes
                offset += part * WARPGROUP_ROWS // box.columns * box.nbytes
                strip = words.get(part, row // 2, min(STRIP_ROWS, rows - row) // 2)
                ptx.store_matrices(buffers + self._own + offset, strip, transposed=True)

    def _send(self, buffers: Any, portions: Any, number: Any) -> None:
        config, warp, first = self._config, self._group.warp, number * self._each_round
        sends = config.portions == 1 or has_portion(portions, (first + warp) % config.portions)
        if self._each_round < config.epilogue_warps:
            sends &= warp < self._each_round
        for place, own in enumerate(self._subs):
            sub = replace(own, row=own.row + first * STRIP_ROWS)
            buffer = buffers + warp * config.output_bytes + place * self._transfer.box.nbytes
            with when(sends & sub.is_needed()):
                send(self._context, sub, self._transfer, buffer, None)
        cute.arch.cp_async_bulk_commit_group()
