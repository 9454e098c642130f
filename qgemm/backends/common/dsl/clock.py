"""The SM's clock."""

from typing import Any

from cutlass import Int32, Uint32, cute

from qgemm.backends.common.dsl.flow import Cell, repeat_while, smaller

_POLLING_TICKS = 40  # a little over one turn of the polling loop


def ticks() -> Any:
    """Of two cycles each. Given only the low word, ptxas reads it again at each use."""
    return Int32(cute.arch.clock64() >> 1)


class Pacer:
    """Lets a warp pass once in so many cycles, and no more often after it has fallen behind."""

    def __init__(self, cycles: Any) -> None:
        self._interval, self._last = Uint32(cycles) >> 1, Cell(Uint32(0))

    def wait(self) -> None:
        """Differences are unsigned, so a clock that wraps costs at most one interval."""
        now, last = Cell(Uint32(ticks())), self._last.value
        for _ in repeat_while(lambda: now.value - last < self._interval):
            now.value = ticks()
        # Polling ends a little late, which must not add up from one interval to the next.
        late = smaller(now.value - last - self._interval, Uint32(_POLLING_TICKS))
        self._last.value = now.value - late
