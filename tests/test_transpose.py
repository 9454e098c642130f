"""The transposing pass, run thread by thread in numpy on the tables that the host makes."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from strided import TRANSPOSED_SOURCES

import qgemm
from qgemm import Spec
from qgemm.backends.common import arguments
from qgemm.backends.common.passes import transpose
from qgemm.planner.target import TARGETS
from qgemm.runtime.cache import binary_for
from qgemm.runtime.transpose import plan_transposition


class Machine:
    """Every value is an array with an entry for each thread of one CTA."""

    def __init__(self, memory, readable):
        self.memory, self.readable, self.shared = memory, readable, np.zeros(2**14, np.uint8)

    def load_global(self, address, nbytes, valid):
        places = address[valid, None] + np.arange(nbytes)
        assert self.readable[places].all() and not (address[valid] % nbytes).any()
        data = np.zeros((len(valid), max(nbytes, 4)), np.uint8)
        data[valid, :nbytes] = self.memory[places]
        return list(data.view(np.uint32).T.astype(np.int64))

    def store_global(self, address, nbytes, words, valid):
        assert not (address[valid] % nbytes).any()
        self.memory[address[valid, None] + np.arange(nbytes)] = as_bytes(words)[valid]

    def _banked(self, address):
        assert all(len(set(eight)) == 8 for eight in (address // 16 % 8).reshape(-1, 8))
        return address[:, None] + np.arange(16)

    def store_shared(self, address, nbytes, words):
        self.shared[self._banked(address)] = as_bytes(words)

    def load_shared(self, address, nbytes):
        return list(self.shared[self._banked(address)].view(np.uint32).T)


def as_bytes(words):
    return np.stack(words, axis=1).astype(np.uint32).view(np.uint8)


def permute(low, high, picks):
    chosen = as_bytes([low, high])[:, [picks >> 4 * i & 7 for i in range(4)]]
    return chosen.copy().view(np.uint32)[:, 0]


def emulate(monkeypatch, planned, x):
    source = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).numpy()
    start, size = -(-len(source) // 16) * 16, x.element_size()
    memory = np.full(start + planned.result.untyped_storage().nbytes(), 77, np.uint8)
    memory[: len(source)], readable = source, torch.zeros(len(memory), dtype=torch.bool)
    first = x.storage_offset() * size
    readable.as_strided((*x.shape, size), (*(s * size for s in x.stride()), 1), first).fill_(True)

    kernel = transpose.Transpose(planned.recipe.storages, planned.recipe.option)
    arch = SimpleNamespace(
        thread_idx=lambda: [np.arange(kernel.threads)],
        alloc_smem=lambda *_: SimpleNamespace(toint=lambda: 0),
        sync_threads=lambda: None,
    )
    doubles = {"cute": SimpleNamespace(arch=arch), "ptx": Machine(memory, readable.numpy())}
    doubles |= dict.fromkeys(("Int32", "Uint32", "Int64"), np.int64) | {"permute": permute}
    for name, double in doubles.items():
        monkeypatch.setattr(transpose, name, double)
    monkeypatch.setattr(arguments, "Int64", np.int64)
    tensors = kernel._tensors([first, start], planned.table)
    for block in range(kernel.blocks(tensors)):
        arch.block_idx = lambda block=block: [block]
        kernel.run(tensors, *kernel.locate(tensors, *planned.table[-kernel.extras :]))
    like = planned.result
    return torch.from_numpy(memory[start:]).view(like.dtype).as_strided(like.shape, like.stride())


def copy_of_b(b, target="h100"):
    a = b.new_empty((2, 3, 8, b.shape[-2])).fill_(0)
    return qgemm.plan(Spec(), {"a": a, "b": b}, target).problem.copies[-1]


@pytest.mark.parametrize("layout", TRANSPOSED_SOURCES)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
@pytest.mark.parametrize("order", ["row", "col"])
def test_it_makes_what_torch_would(monkeypatch, layout, dtype, order):
    x = TRANSPOSED_SOURCES[layout](lambda *shape: torch.randint(-(2**31), 2**31, shape).to(dtype))
    copy = copy_of_b(torch.empty_strided(x.shape, x.stride(), dtype=torch.int8))
    *batch, k, n = copy.shape
    k += 70 * (layout == "edges")  # as for packed elements that TMA pads
    x, shape = (x.mT, (*batch, n, k)) if order == "row" else (x, (*batch, k, n))
    copy = replace(copy, order=order, shape=shape)
    planned = plan_transposition(copy, x, TARGETS["h100"])
    assert planned.recipe.storages[0].aligned == (layout not in ("odd", "offset", "strided"))
    assert torch.equal(emulate(monkeypatch, planned, x), copy.make(x))


def test_a_copy_that_keeps_its_layout_is_left_to_torch():
    b = torch.empty(64, 33).mT
    assert plan_transposition(copy_of_b(b), b, TARGETS["h100"]) is None


@pytest.mark.parametrize("order", ["row", "col"])
def test_an_output_is_copied_in_its_own_layout(order):
    out = torch.empty(3, 2, 64, 64, dtype=torch.bfloat16).transpose(0, 1)
    tensors = {"a": out.contiguous(), "b": out.contiguous()}
    plan = qgemm.plan(Spec(), tensors | {"out": out if order == "row" else out.mT})
    assert [copy.order for copy in plan.problem.copies] == [order]


def test_its_kernel_releases_and_then_waits_before_any_access():
    b = torch.empty(64, 64, dtype=torch.int8)
    ptx = binary_for(plan_transposition(copy_of_b(b), b, TARGETS["h100"]).recipe).ptx.decode()
    steps = "griddepcontrol.launch_dependents", "griddepcontrol.wait", "ld.global.v4", "st.global"
    assert sorted(steps, key=ptx.index) == list(steps)
