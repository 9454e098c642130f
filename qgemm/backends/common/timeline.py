"""Clocks read inside the kernel, for `qgemm.profile`. In any other build this emits no code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cutlass import Int32, Int64, cute

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.clock import ticks
from qgemm.backends.common.dsl.flow import Cell, select
from qgemm.planner.config import timeline
from qgemm.planner.config.signature import TIMELINE

_RECORD_BYTES = 4 * timeline.RECORD_WORDS


def _read(register: str) -> Any:
    return ptx.assemble(f"mov.u32 $0, %{register};", [Int32])[0]


class Timeline:
    """One warp's track."""

    def __init__(self, arguments: Arguments, warp: Any) -> None:
        config = arguments.config
        self._enabled = config.profiled
        if not self._enabled:
            return
        self._activities, self._started = timeline.activities(config), ticks()
        warps, cta, track = timeline.tracked_warps(config), Int32(cute.arch.block_idx()[0]), -1
        for number, first in enumerate(warps):
            track = select(warp == first, number, track)
        self._records = (track >= 0) & (cta < timeline.MAX_CTAS) & (cute.arch.lane_idx() == 0)
        first_record = Int64(cta * len(warps) + track) * timeline.TRACK_RECORDS
        self._base = arguments.pointers[TIMELINE] + first_record * _RECORD_BYTES
        self._spans = Cell(Int32(0))
        self._write(0, _read("globaltimer_lo"), self._started, _read("smid"))

    def _write(self, index: Any, *words: Any, valid: Any = True) -> None:
        address = self._base + Int64(index) * _RECORD_BYTES
        record = [*map(Int32, words), Int32(0)]
        ptx.store_global(address, _RECORD_BYTES, record, self._records & valid)

    def _record(self, activity: str, start: Any) -> None:
        end, index = ticks(), timeline.HEADER_RECORDS + self._spans.value
        worth_it = end - start >= timeline.SHORTEST_WAIT
        fits = index < timeline.TRACK_RECORDS
        self._write(index, self._activities.index(activity), start, end, valid=worth_it & fits)
        self._spans.value += select(worth_it, 1, 0)

    @contextmanager
    def span(self, activity: str) -> Iterator[None]:
        start = ticks() if self._enabled else None
        yield
        if self._enabled:
            if activity == timeline.TURN:  # a named barrier blocks only at the next memory access
                self._write(1, 0, 0, 0)
            self._record(activity, start)

    def end_setup(self) -> None:
        if self._enabled:
            self._record(timeline.SETUP, self._started)

    def close(self) -> None:
        if self._enabled:
            self._write(1, _read("globaltimer_lo"), ticks(), self._spans.value)
