"""`qgemm bench models`, on the CPU and with nothing compiled."""

import pytest

from qgemm.bench import models
from qgemm.cli import main

pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setattr(models, "_compiled", lambda function, way, tiny: function)


def test_each_way_in_is_reported_beside_its_target(capsys):
    assert main(["bench", "models.llama_8b.decode_1", "--tiny"]) == 0
    lines = capsys.readouterr().out.splitlines()[2:]
    names = ["accelerate", "backend", "torch.compile", "accelerate, int4"]
    assert [line.split(":")[0].strip() for line in lines] == names
    assert "speed 1.00" in lines[2] and "(target 2.2)" in lines[3]
    assert main(["bench", "models.*.train", "--tiny", "--warm"]) == 0
    assert models.first_step("qwen3_moe", "accelerate", tiny=True) > 0


def test_a_wrong_model_is_not_timed(monkeypatch, capsys):
    def spoiled(model):
        model.model.norm.weight.data *= 2
        return model

    monkeypatch.setattr(models.qt, "accelerate", spoiled)
    assert main(["bench", "models.qwen3_small.train", "--tiny", "--warm"]) == 1
    assert "accelerate differs from the stock model" in capsys.readouterr().err
