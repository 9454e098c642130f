"""The kernel behind `qgemm.combine`: each token sums its experts' rows, in a fixed order."""

from typing import Any

from cutlass import Float32

from qgemm.backends.common.arguments import GlobalTensor
from qgemm.backends.common.dsl import codec, ptx
from qgemm.backends.common.passes.base import Pass
from qgemm.frontend.storage import ALIGNMENT
from qgemm.values import ceil_div


class Combine(Pass):
    """A thread owns 16 bytes of one token, and has all top_k loads in flight at once."""

    @property
    def _run(self) -> int:
        y = self.storages[0]
        return ALIGNMENT // y.element_bytes if y.aligned else 1

    def blocks(self, tensors: dict[str, GlobalTensor]) -> Any:
        view = tensors["out"].view
        return ceil_div(view.rows * (view.columns // self._run), self.threads)

    def locate(self, tensors: dict[str, GlobalTensor], *extras: Any) -> tuple[Any, ...]:
        thread, runs = self.thread_in_grid(), tensors["out"].view.columns // self._run
        token = thread // runs
        return token, (thread - token * runs) * self._run

    def run(self, tensors: dict[str, GlobalTensor], *located: Any) -> None:
        y, positions, out = (tensors[name] for name in ("y", "positions", "out"))
        weights, choices, dtype = tensors.get("weights"), range(self.option), y.storage.dtype
        (token, column), nbytes = located, self._run * y.storage.element_bytes
        exists = token < out.view.rows

        rows = [positions.load(positions.address(0, token, i), exists) for i in choices]
        routed = [exists & (row >= 0) & (row < y.view.rows) for row in rows]
        loaded = [
            ptx.load_global(y.address(0, rows[i], column), nbytes, routed[i]) for i in choices
        ]
        totals = [Float32(0.0)] * self._run
        for i in choices:
            weight = weights.load(weights.address(0, token, i), routed[i]) if weights else 1.0
            terms = codec.unpack(loaded[i], dtype, self._run)
            totals = [total + weight * term for total, term in zip(totals, terms, strict=True)]
        ptx.store_global(out.address(0, token, column), nbytes, codec.pack(totals, dtype), exists)
