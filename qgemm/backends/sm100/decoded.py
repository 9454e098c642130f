"""A narrow B on its way to the tensor cores: consumers decode each stage of it into TMEM."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cutlass import cute

from qgemm.backends.common.context import Context
from qgemm.backends.sm100 import pair, tcgen05
from qgemm.planner.config.kernel import K_BLOCK_BYTES

BLOCK_COLUMNS = K_BLOCK_BYTES // 4  # of TMEM, that one instruction's stretch of K takes


class DecodedStages:
    """Either end of their pipeline. A stage is known by its first column."""

    def __init__(self, context: Context, producer: bool) -> None:
        self._pipeline = context.pipelines["decoded b"]
        self._state = self._pipeline.state(producer)
        self._first = context.config.region["decoded b 0"]

    def _column(self) -> Any:
        return self._first.offset + self._state.index.value * self._first.nbytes

    @contextmanager
    def filling(self) -> Iterator[Any]:
        """For a consumer warp, which stores its own 16 lanes."""
        self._pipeline.wait_until_free(self._state)
        tcgen05.fence("after")
        yield self._column()
        tcgen05.wait_for_stores()
        tcgen05.fence("before")
        cute.arch.sync_warp()
        pair.signal_own(self._pipeline.full_address(self._state.index.value))
        self._state.advance()

    def wait(self) -> Any:
        """For the issuer, which then multiplies the stage and calls `commit`."""
        self._pipeline.wait_until_full(self._state)
        return self._column()

    def commit(self) -> None:
        tcgen05.commit(self._pipeline.empty_address(self._state.index.value), None, 1)
        self._state.advance()
