"""Tells when a CUDA graph, its instances and their replays are all over.

The graph holds a CUDA user object, whose destructor the driver calls from a thread of its own. It
must not wait for the GIL, and may run after Python has ended, so it is libc's `sem_post`, on a
semaphore in libc's memory.
"""

import ctypes
from collections.abc import Callable
from typing import Any

_SEMAPHORE_BYTES = 64  # at least those of a sem_t

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


class GraphLifetime:
    def __init__(self, call: Callable[..., list[Any]], graph: Any) -> None:
        self._semaphore = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
        _libc.sem_init(self._semaphore, 0, 0)
        post = ctypes.cast(_libc.sem_post, ctypes.c_void_p).value
        no_destructor_sync = move = 1
        (watcher,) = call("cuUserObjectCreate", self._semaphore.value, post, 1, no_destructor_sync)
        call("cuGraphRetainUserObject", graph, watcher, 1, move)

    def collect(self) -> bool:
        """Whether they are over. After True it must not be asked again."""
        over = _libc.sem_trywait(self._semaphore) == 0
        if over:
            _libc.free(self._semaphore)
        return over
