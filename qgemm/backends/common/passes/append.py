"""The kernel that appends one token's keys and values to a static cache."""

from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.arguments import GlobalTensor
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import loop, when
from qgemm.backends.common.passes.base import Pass
from qgemm.frontend.storage import ALIGNMENT

_PAIRS = ("k", "keys"), ("v", "values")


class Append(Pass):
    """One CTA, so that it can also advance the length once every thread has read it.

    `k` and `v` are (batch, heads, head_dim), and the cache (batch * heads, capacity, head_dim).
    Every line is whole vectors.
    """

    threads = 1024

    def blocks(self, tensors: dict[str, GlobalTensor]) -> Any:
        return 1

    def run(self, tensors: dict[str, GlobalTensor], *located: Any) -> None:
        view, length = tensors["k"].view, tensors["length"]
        thread, position = Int32(cute.arch.thread_idx()[0]), length.load(length.base)
        with when((position < 0) | (position >= tensors["keys"].view.rows)):
            ptx.assemble("trap;", [])  # as torch's own copy asserts
        run = ALIGNMENT // tensors["k"].storage.element_bytes
        heads, runs = Int32(view.rows), Int32(view.columns) // run
        for index in loop(thread, Int32(view.matrices) * heads * runs, self.threads):
            line, column = index // runs, index % runs * run
            sources = (
                tensors[name].address(line // heads, line % heads, column) for name, _ in _PAIRS
            )
            loaded = [ptx.load_global(source, ALIGNMENT) for source in sources]
            for (_, name), words in zip(_PAIRS, loaded, strict=True):
                ptx.store_global(tensors[name].address(line, position, column), ALIGNMENT, words)
        cute.arch.sync_threads()
        length.store(length.base, position + 1, thread == 0)
