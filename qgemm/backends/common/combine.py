"""The kernel behind `qgemm.combine`: each token sums its experts' rows, in a fixed order."""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from qgemm.backends.common import codec, ptx
from qgemm.backends.common.arguments import GlobalTensor
from qgemm.frontend.storage import ALIGNMENT, Storage, View
from qgemm.values import ceil_div

_THREADS = 256


class CombineKernel:
    """A thread owns 16 bytes of one token, and has every choice's load in flight at once."""

    def __init__(self, storages: tuple[Storage, ...], top_k: int) -> None:
        self.storages, self.top_k = storages, top_k
        y = storages[0]
        self.run_bytes = ALIGNMENT if y.aligned else y.element_bytes
        self.run = self.run_bytes // y.element_bytes

    def samples(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        entries = len(self.storages) * len(View._fields)
        return tuple(Int64(0) for _ in self.storages), tuple(Int64(0) for _ in range(entries))

    def _tensors(self, pointers: Any, table: Any) -> dict[str, GlobalTensor]:
        size = len(View._fields)
        return {
            storage.name: GlobalTensor(
                storage, pointers[i], View(*table[i * size : (i + 1) * size])
            )
            for i, storage in enumerate(self.storages)
        }

    @cute.jit(preprocess=False)
    def __call__(self, pointers: Any, table: Any, stream: Any) -> None:
        view = self._tensors(pointers, table)["out"].view
        blocks = Int32(ceil_div(view.rows * (view.columns // self.run), _THREADS))
        self.qgemm_combine(pointers, table).launch(
            grid=(blocks, 1, 1), block=(_THREADS, 1, 1), use_pdl=True, stream=stream
        )

    @cute.kernel(preprocess=False)
    def qgemm_combine(self, pointers: Any, table: Any) -> None:
        self._run(**self._tensors(pointers, table))

    def _run(
        self,
        y: GlobalTensor,
        positions: GlobalTensor,
        out: GlobalTensor,
        weights: GlobalTensor | None = None,
    ) -> None:
        thread = Int64(cute.arch.block_idx()[0]) * _THREADS + cute.arch.thread_idx()[0]
        runs = out.view.columns // self.run
        token = thread // runs
        column, exists = (thread - token * runs) * self.run, token < out.view.rows
        cute.arch.griddepcontrol_wait()

        choices, dtype = range(self.top_k), y.storage.dtype
        rows = [positions.load(positions.address(0, token, i), exists) for i in choices]
        routed = [exists & (row >= 0) & (row < y.view.rows) for row in rows]
        loaded = [
            ptx.load_global(y.address(0, rows[i], column), self.run_bytes, routed[i])
            for i in choices
        ]
        totals = [Float32(0.0)] * self.run
        for i in choices:
            weight = weights.load(weights.address(0, token, i), routed[i]) if weights else 1.0
            terms = codec.unpack(loaded[i], dtype, self.run)
            totals = [total + weight * term for total, term in zip(totals, terms, strict=True)]
        ptx.store_global(
            out.address(0, token, column), self.run_bytes, codec.pack(totals, dtype), exists
        )
