"""What the one-pass kernels share: named tensors in, a flat grid out."""

from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from qgemm.backends.common.arguments import GlobalTensor
from qgemm.backends.common.dsl.naming import name_kernel
from qgemm.backends.common.dsl.pdl import wait_after
from qgemm.frontend.storage import Storage, View


def divide(x: Any, divisor: Any) -> tuple[Any, Any]:
    quotient = Int32(Uint32(x) // Uint32(divisor))  # without signs it takes half the instructions
    return quotient, x - quotient * divisor


class Pass:
    threads = 256
    extras = 0  # numbers in the table, after the views

    def __init__(self, storages: tuple[Storage, ...], option: Any) -> None:
        self.storages, self.option = storages, option

    def blocks(self, tensors: dict[str, GlobalTensor]) -> Any:
        raise NotImplementedError

    def locate(self, tensors: dict[str, GlobalTensor], *extras: Any) -> tuple[Any, ...]:
        """A thread's place, for `run`. It overlaps the previous kernel, so it reads no memory."""
        return ()

    def run(self, tensors: dict[str, GlobalTensor], *located: Any) -> None:
        raise NotImplementedError

    def thread_in_grid(self) -> Any:
        return Int64(cute.arch.block_idx()[0]) * self.threads + cute.arch.thread_idx()[0]

    def samples(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        entries = len(self.storages) * len(View._fields) + self.extras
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
        grid = (Int32(self.blocks(self._tensors(pointers, table))), 1, 1)
        name_kernel(Pass.qgemm_pass, type(self).__name__.lower())
        self.qgemm_pass(pointers, table).launch(
            grid=grid, block=(self.threads, 1, 1), use_pdl=True, stream=stream
        )

    @cute.kernel(preprocess=False)
    def qgemm_pass(self, pointers: Any, table: Any) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        tensors = self._tensors(pointers, table)
        located = self.locate(tensors, *table[len(table) - self.extras :])
        wait_after(*located)
        self.run(tensors, *located)
