"""The counters of atomic schedulers and split tiles. Every launch leaves them at zero.

Launches may share a block of counters only if they never run together. So a stream has a block, and
so has each stream of a capture, until the graph is destroyed. Streams are known by their ids, since
handles are reused. Nothing tells when a stream ends, so only the first few get a block of their
own; the rest share blocks, and events keep their launches apart.

Blocks are cut from slabs that the driver allocates, since `torch.compile` refuses a live
allocation in the pool of its graphs.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from qgemm.compat import is_capturing
from qgemm.errors import DeviceError
from qgemm.runtime.graph_lifetime import GraphLifetime

LEGACY_STREAM, PER_THREAD_STREAM = 0, 2  # the handles of CUDA's two default streams

_LEAST = 4096  # counters in a block
_COUNTER_BYTES = 4
_SLAB_BYTES = 2 << 20
_OWN_BLOCKS, _SHARED_BLOCKS = 64, 16


def in_place_of_per_thread_stream() -> int:
    """The stream for a launch that may have temporaries from torch's allocator.

    The allocator takes all per-thread default streams for one, and would hand one thread what
    another's kernel still uses. The legacy stream is ordered with them all.
    """
    return PER_THREAD_STREAM if is_capturing() else LEGACY_STREAM


class _Block(NamedTuple):
    address: int = 0
    size: int = 0  # in counters


class _Pool:
    """The blocks of one GPU."""

    def __init__(self, device: int) -> None:
        from cuda.bindings import driver

        self._device, self._driver, self._lock = device, driver, threading.Lock()
        self._context: Any = None
        self._free: defaultdict[int, list[_Block]] = defaultdict(list)  # by size
        self._own = {-1: _Block()}  # by the stream's id, or -1 for the legacy stream
        self._shared: dict[int, tuple[_Block, Any]] = {}  # with an event after its last launch
        self._captured: dict[tuple[int, int, int], _Block] = {}
        self._loans: list[tuple[GraphLifetime, tuple[int, int, int], _Block]] = []

    def launch(
        self,
        launcher: Callable[..., None],
        size: int,
        position: int,
        values: list[Any],
        table: Any,
        stream: int,
    ) -> None:
        if stream == LEGACY_STREAM:  # it never ends, and cannot be captured
            key = -1
        elif is_capturing():
            values.insert(position, self._block_of_capture(stream, size).address)
            return launcher(values, table, stream)
        else:
            status, identity = self._driver.cuStreamGetId(stream)
            key = self._id_in_context(stream) if status else int(identity)
        block = self._own.get(key)
        if block is None or block.size < size:
            with self._driver_access():
                if key not in self._own and len(self._own) > _OWN_BLOCKS:
                    with self._turn(key % _SHARED_BLOCKS, stream, size) as block:
                        values.insert(position, block.address)
                        return launcher(values, table, stream)
                block = self._own[key] = self._enough(self._own.get(key), stream, size)
        values.insert(position, block.address)
        launcher(values, table, stream)

    def _id_in_context(self, stream: int) -> int:
        with self._driver_access():
            return int(self._call("cuStreamGetId", stream)[0])

    @contextmanager
    def _turn(self, slot: int, stream: int, size: int) -> Iterator[_Block]:
        untimed = 2
        block, done = self._shared.get(slot) or (None, *self._call("cuEventCreate", untimed))
        self._call("cuStreamWaitEvent", stream, done, 0)
        block = self._enough(block, stream, size)
        self._shared[slot] = block, done
        try:
            yield block
        finally:
            self._call("cuEventRecord", done, stream)

    def _block_of_capture(self, stream: int, size: int) -> _Block:
        with self._driver_access():
            _, capture, graph, *_ = self._call("cuStreamGetCaptureInfo", stream)
            key = int(capture), stream, threading.get_ident() * (stream == PER_THREAD_STREAM)
            held = self._captured.get(key)
            block = self._enough(held, stream, size)
            if block is not held:
                self._loans.append((GraphLifetime(self._call, graph), key, block))
                self._captured[key] = block
            return block

    def _enough(self, held: _Block | None, stream: int, size: int) -> _Block:
        """A stream never gives back a block that it outgrows, since a launch may still use it."""
        if held and held.size >= size:
            return held
        size = max(1 << (size - 1).bit_length(), _LEAST)
        if not self._free[size]:
            self._reclaim()
        if not self._free[size]:
            self._cut_slab(size)
        block = self._free[size].pop()
        self._call("cuMemsetD32Async", block.address, 0, size, stream)
        return block

    def _reclaim(self) -> None:
        loans, self._loans = self._loans, []
        for lifetime, key, block in loans:
            if lifetime.collect():
                self._captured.pop(key, None)
                self._free[block.size].append(block)
            else:
                self._loans.append((lifetime, key, block))

    def _cut_slab(self, size: int) -> None:
        step = size * _COUNTER_BYTES
        nbytes = max(step, _SLAB_BYTES)
        try:
            (slab,) = self._call("cuMemAlloc", nbytes)
        except DeviceError:
            if is_capturing():  # freeing would end the capture
                raise
            torch.cuda.empty_cache()
            (slab,) = self._call("cuMemAlloc", nbytes)
        self._free[size] += (_Block(int(slab) + start, size) for start in range(0, nbytes, step))

    @contextmanager
    def _driver_access(self) -> Iterator[None]:
        """Locks, sets the context (a new thread has none), and allows allocation in a capture."""
        relaxed = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self._lock:
            (mode,) = self._call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                if self._context is None:
                    (device,) = self._call("cuDeviceGet", self._device)
                    (self._context,) = self._call("cuDevicePrimaryCtxRetain", device)
                self._call("cuCtxSetCurrent", self._context)
                yield
            finally:
                self._call("cuThreadExchangeStreamCaptureMode", mode)

    def _call(self, function: str, *arguments: Any) -> list[Any]:
        status, *results = getattr(self._driver, function)(*arguments)
        if status:
            raise DeviceError(
                f"{function} failed with {status.name}, while making a launch's counters"
            )
        return results


_pools: dict[int, _Pool] = {}


def with_counters(
    launcher: Callable[..., None], device: int, size: int, position: int
) -> Callable[..., None]:
    """A launcher that inserts the address of `size` counters at `position` among its values."""
    pool = _pools.get(device) or _pools.setdefault(device, _Pool(device))
    return partial(pool.launch, launcher, size, position)
