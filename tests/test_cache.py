import os
import subprocess
import sys

import pytest
from harness import meta

import qgemm
from qgemm.runtime import cache, compiler, device

OPERANDS = {"a": meta(64, 64), "b": meta(64, 64)}
COMPILE = """
import torch, qgemm
x = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
print(len(qgemm.compile(qgemm.plan(qgemm.Spec(), {"a": x, "b": x})).cubin))
"""


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """An empty cache, and a list of what is then compiled."""
    seen, real = [], compiler.compile_recipe
    monkeypatch.setenv("QGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        compiler, "compile_recipe", lambda recipe: seen.append(recipe) or real(recipe)
    )
    return seen


@pytest.mark.sampled(0)
def test_eight_processes_compile_once(tmp_path):
    environment = os.environ | {"QGEMM_CACHE_DIR": str(tmp_path), "QGEMM_LOG": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-c", COMPILE], env=environment, **pipes)
        for _ in range(8)
    ]
    sizes, logs = zip(*(process.communicate() for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0] * 8
    assert len(set(sizes)) == 1
    assert "".join(logs).count("qgemm: compile") == 1


def flip_a_byte(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def test_damaged_entries_are_replaced(compiles):
    plan = qgemm.plan(qgemm.Spec(), OPERANDS)
    cubin, path = qgemm.compile(plan).cubin, cache.entry_path(plan.config)
    for count, damage in enumerate([lambda data: data[:-100], flip_a_byte, lambda data: b""], 2):
        path.write_bytes(damage(path.read_bytes()))
        assert qgemm.compile(plan).cubin == qgemm.compile(plan).cubin == cubin
        assert len(compiles) == count


def test_a_folder_that_cannot_be_written(compiles, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    monkeypatch.setenv("QGEMM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert qgemm.compile(qgemm.plan(qgemm.Spec(), OPERANDS)).cubin.startswith(b"\x7fELF")
    assert len(compiles) == 1


def test_the_key_follows_what_the_epilogue_computes_and_the_toolchain(monkeypatch):
    def entry(factor, helper=abs):
        spec = qgemm.Spec(epilogue=qgemm.epilogue(lambda acc: helper(acc) * factor))
        return cache.entry_path(qgemm.plan(spec, OPERANDS).config)

    first = entry(2.0)
    assert first == entry(2.0)
    assert len({first, entry(2.5), entry(2.0, lambda x: -x)}) == 3
    monkeypatch.setattr(cache.metadata, "version", lambda name: "9.9")
    monkeypatch.setattr(cache, "_toolchain", cache._toolchain.__wrapped__)
    assert entry(2.0) != first


def test_the_key_follows_qgemms_own_code(tmp_path, monkeypatch):
    source = tmp_path / "backends" / "kernel.py"
    source.parent.mkdir()
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "runtime" / "cache.py"))
    monkeypatch.setattr(cache, "_toolchain", cache._toolchain.__wrapped__)
    config, entries = qgemm.plan(qgemm.Spec(), OPERANDS).config, set()
    for text in ("stages = 4", "stages = 5", "stages = 4"):
        source.write_text(text)
        entries.add(cache.entry_path(config))
    assert len(entries) == 2


def test_unusable_gpus_and_drivers_say_what_is_needed():
    with pytest.raises(qgemm.DeviceError, match=r"A100 has compute capability 8\.0.*Hopper"):
        device.describe_gpu("A100", (8, 0), 108, 80 << 30)
    with pytest.raises(qgemm.DeviceError, match=r"CUDA 13\.0 or later.*found one for CUDA 12\.4"):
        device.check_driver(12040, 13)
    with pytest.raises(qgemm.DeviceError, match=r"CUDA 12\.8 or later.*found none"):
        device.check_driver(0, 12)
    assert device.describe_gpu("H100 PCIe", (9, 0), 114, 80 << 30).sms == 114
