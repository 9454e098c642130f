"""Moves the sums of a split tile's parts through the workspace. `split_k` says who does what."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, either, loop, repeat_while, select, switch, when
from qgemm.backends.common.work import WorkTile
from qgemm.planner.config.kernel import STRIP_ROWS, WARP
from qgemm.planner.config.split_k import SUM_BYTES, slot_bytes

VECTOR = 4  # sums that a thread moves at a time
VECTOR_BYTES = VECTOR * SUM_BYTES
_BESIDE_SUMS = 40  # registers that it cannot load into
_PARTS_IN_FLIGHT = 4

Vectors = Sequence[tuple[int, Any]]  # the first register of each, and whether it is wanted
HostOf = Callable[[Any], Any]  # from a portion to the part that hosts it


def has_portion(portions: Any, number: Any) -> Any:
    """A set of a reduce group's portions is a mask of bits."""
    return (portions >> number) & 1 != 0


def portion_vectors(sums: Accumulator, portions: int) -> list[list[int]]:
    """For each portion of a swapped tile's rows, the first register of each of its vectors."""
    vectors: list[list[int]] = [[] for _ in range(portions)]
    for first in range(0, cute.size(sums.registers), VECTOR):
        vectors[2 * first % sums.columns // STRIP_ROWS % portions].append(first)
    return vectors


class PartialSums:
    """One thread's registers, which go to the workspace as they lie, from `start` on."""

    def __init__(self, context: Context, work: WorkTile, sums: Accumulator, start: Any) -> None:
        config, count = context.config, cute.size(sums.registers)
        self._work, self._sums, self._start = work, sums, start
        self._slot_bytes = slot_bytes(config)
        self._register_bytes = config.reduce_group_warps * WARP * SUM_BYTES
        self._nothing = -(2**31) if sums.dtype is Float32 else 0  # minus zero changes no sum
        free = config.role["consumer"].registers - _BESIDE_SUMS - count
        self._vectors_in_flight = max(free, 32) // 32 * 32 // VECTOR
        self._vectors = portion_vectors(sums, config.portions)

    def _address(self, part: Any, register: Any) -> Any:
        within = register * self._register_bytes
        return self._start + Int64(part) * self._slot_bytes + Int64(within)

    def store(self, portions: Any) -> None:
        for portion, vectors in enumerate(self._vectors):
            with when(has_portion(portions, portion)):
                for first in vectors:
                    words = [self._sums.registers[first + i].bitcast(Int32) for i in range(VECTOR)]
                    ptx.store_global(self._address(self._work.part, first), VECTOR_BYTES, words)

    def add(self, portions: Any, host_of: HostOf) -> None:
        """Afterwards the registers of those portions hold the sums of the whole K."""
        if len(self._vectors) == 1:
            vectors = [(first, True) for first in self._vectors[0]]
            return self._add_parts(self._sums, vectors, host_of(0), 0)
        of_two = partial(self._add_other_part, portions)
        return either(self._work.parts == 2, of_two, partial(self._add_portions, portions, host_of))

    def _add_other_part(self, portions: Any) -> None:
        """To all portions at once, since one alone would not hide the loads' latency."""
        wanted = {
            first: has_portion(portions, portion)
            for portion, vectors in enumerate(self._vectors)
            for first in vectors
        }
        self._add_vectors(self._sums, self._address(1 - self._work.part, 0), sorted(wanted.items()))

    def _add_portions(self, portions: Any, host_of: HostOf) -> None:
        """Each in turn moves to registers where one loop can serve them all."""
        sums, vectors, left = self._sums, self._vectors, Cell(portions)
        moved = Accumulator(len(vectors[0]), 2 * VECTOR, sums.dtype).filled()

        def move_out(portion: int) -> None:
            for place, first in enumerate(vectors[portion]):
                moved.put(place, 0, [sums.registers[first + i] for i in range(VECTOR)])

        def move_back(portion: int) -> None:
            for place, first in enumerate(vectors[portion]):
                for i, value in enumerate(moved.get(place), first):
                    sums.registers[i] = value

        for _ in repeat_while(lambda: left.value != 0):
            portion = Int32(cute.arch.bfind(Uint32(left.value)))
            left.value ^= Int32(1) << portion
            switch(portion, range(len(vectors)), move_out)
            beyond, strip = portion * STRIP_ROWS // 2, sums.columns // 2
            own = [(first, first % strip + beyond < strip) for first in vectors[0]]
            self._add_parts(moved, own, host_of(portion), beyond)
            switch(portion, range(len(vectors)), move_back)

    def _add_parts(self, totals: Accumulator, vectors: Vectors, host: Any, beyond: Any) -> None:
        """From the host's part on, whichever this is. The vectors lie `beyond` registers later."""
        work, hosts = self._work, self._work.part == host
        with when(hosts ^ True):
            totals.filled(Int32(Int32(self._nothing).ir_value()).bitcast(totals.dtype))
        room = self._vectors_in_flight - (totals is not self._sums) * len(vectors)
        together = min(max(room // len(vectors), 1), _PARTS_IN_FLIGHT)
        for turn in loop(select(hosts, 1, 0), work.parts, together):
            for ahead in range(together):
                exists = turn + ahead < work.parts if ahead else True
                part = host + turn + ahead
                part -= select(part < work.parts, 0, work.parts)
                start = self._address(part, beyond)
                self._add_vectors(totals, start, [(x, wanted & exists) for x, wanted in vectors])

    def _add_vectors(self, totals: Accumulator, start: Any, vectors: Vectors) -> None:
        for number, (first, wanted) in enumerate(vectors):
            if number and number % self._vectors_in_flight == 0:
                cute.arch.sync_warp()  # or ptxas would start every load, and spill
            address = start + first * self._register_bytes
            words = ptx.load_global(address, VECTOR_BYTES, wanted, self._nothing)
            for i, word in enumerate(words, number * VECTOR):
                totals.registers[i] = totals.registers[i] + word.bitcast(totals.dtype)
