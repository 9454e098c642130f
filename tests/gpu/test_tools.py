"""A little of each tool on the GPU. `qgemm stress` has the long runs."""

import pytest
import torch
from harness import assert_close, offsets, operands, rand

import qgemm
from qgemm import Spec
from qgemm.cli import main

pytestmark = [pytest.mark.gpu, pytest.mark.runtime, pytest.mark.own_backend]


@pytest.fixture(autouse=True)
def own_tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("QGEMM_TUNING_FILE", str(tmp_path / "tuning.json"))


def test_autotune_changes_no_tensor_and_matmul_uses_its_winner(monkeypatch, capsys):
    spec, c = Spec(varlen="m"), rand(700, 264, dtype=torch.float32)
    tensors = operands(700, 264, 136, b_batch=(2,)) | {"cu_seqlens": offsets([300, 400])}
    qgemm.matmul(spec, tensors | {"c": (other := c.clone()), "out": other})
    tensors, before = tensors | {"c": c, "out": c}, c.clone()
    winner = qgemm.autotune(spec, tensors, candidates=3)
    assert torch.equal(c, before) and winner == qgemm.plan(spec, tensors)
    monkeypatch.setenv("QGEMM_LOG", "1")
    assert_close(qgemm.matmul(spec, tensors), other.double())
    assert f"plan {winner!r}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("tune --m 300 --n 256 --k 512 --b-dtype e2m1 --b-scale mx --candidates 2", "measured us"),
        ("selftest mode/scatter pass/combine", "2 passed"),
        ("stress fuzz --kernels 2 --cases 5", "10 cases over 2 distinct kernels"),
        ("stress repeat scheduler/dynamic mode/ragged-m --repeats 200", "2 passed"),
    ],
)
def test_commands(command, shown, capsys):
    status, text = main(command.split()), capsys.readouterr().out
    assert status == 0 and shown in text, text
