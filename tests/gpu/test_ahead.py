"""Kernels that were compiled ahead are those that calls on the GPU then launch."""

import time

import pytest
import torch
from harness import rand

import qgemm
import qgemm.torch as qt
from qgemm.runtime import ahead, background, cache, compiler, dispatch, launch
from qgemm.torch import siblings
from qgemm.values import BoundedCache

pytestmark = [pytest.mark.gpu, pytest.mark.runtime, pytest.mark.own_backend]


@pytest.fixture
def launched(monkeypatch):
    configs = []
    dispatch.forget_launches()
    monkeypatch.setattr(
        launch, "launcher_for", lambda config: configs.append(config) or cache.launcher_for(config)
    )
    return configs


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(compiler, "compile_recipe", lambda _: pytest.fail("a call compiled"))


def check_product(a, b):
    expected = a.double() @ b.double()
    found = qgemm.matmul(qgemm.Spec(), a=a, b=b).double()
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("device", "dtype"), [("cuda", torch.bfloat16), ("meta", torch.float32)])
def test_no_call_compiles_after_warm(monkeypatch, tmp_path, device, dtype):
    """In fp32, this b is transposed by a kernel of its own."""
    monkeypatch.setenv("QGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_launchers", {})
    b = rand(704, 1088, dtype=dtype)
    tensors = {"a": rand(8, 704, dtype=dtype).to(device), "b": b.to(device)}
    qgemm.warm(qgemm.Spec(), tensors, [1, 700])
    forbid_compiling(monkeypatch)
    for tokens in (1, 700):
        check_product(rand(tokens, 704, dtype=dtype), b)


def test_a_kernel_from_the_server_runs(monkeypatch, tmp_path):
    """The server sees no GPU, and must still file its kernel where this process looks."""
    monkeypatch.setenv("QGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("QGEMM_COMPILE_JOBS", "2")
    monkeypatch.setattr(cache, "_launchers", {})
    a, b = rand(24, 832), rand(960, 832).mT
    config, deadline = qgemm.plan(qgemm.Spec(), {"a": a, "b": b}).config, time.monotonic() + 90
    background.compile_later(config)
    while not cache.is_saved(config):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    forbid_compiling(monkeypatch)
    check_product(a, b)


def test_a_backward_pass_was_foreseen(monkeypatch, launched):
    asked = []
    monkeypatch.setenv("QGEMM_COMPILE_JOBS", "1")
    monkeypatch.setattr(ahead, "compile_later", lambda recipe, priority=0: asked.append(recipe))
    monkeypatch.setattr(ahead, "needs_server", lambda: False)
    monkeypatch.setattr(siblings, "is_compiling", lambda: False)
    for name in ("_counts", "_varying", "_rehearsed"):
        monkeypatch.setattr(ahead, name, BoundedCache())
    layer = qt.Linear(448, 576, False, "cuda", torch.bfloat16)
    y = layer(rand(320, 448).requires_grad_())
    foreseen = set(asked)
    y.backward(rand(320, 576))
    assert len(launched) == 3
    assert foreseen == set(launched) == set(asked)
