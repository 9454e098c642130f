"""`qgemm report` keeps going past a failed step, and its file says what ran."""

import pytest
import torch

from qgemm.bench import cases
from qgemm.bench.families import select_cases
from qgemm.bench.timing import relative_error
from qgemm.cli import main, report
from qgemm.testing.session import Session


@pytest.fixture
def steps(monkeypatch):
    """A B200 on which the skinny products fail."""
    ran = []

    def run_step(arguments, seconds, write):
        ran.append(" ".join(arguments))
        write(f"output of {arguments[-1]}\n")
        return "with exit status 1" if "skinny" in arguments else None

    monkeypatch.setattr(report, "run_step", run_step)
    monkeypatch.setattr(Session, "open", lambda target: Session("b200", None))
    return ran


def test_every_step_runs_and_is_summarised(steps, tmp_path, capsys):
    file = tmp_path / "my report; $x.txt"
    assert main(["report", str(file), "--time", "skinny", "block_scaled"]) == 1
    assert steps == ["selftest --target b200", "bench skinny", "bench block_scaled"]
    text = file.read_text()
    assert "output of block_scaled" in text and text in capsys.readouterr().out
    assert "skinny: FAILED, with exit status 1\n  qgemm bench block_scaled: passed" in text


@pytest.mark.parametrize("wrong", [["--time", "dnese"], ["--check", "nothing"]])
def test_a_wrong_name_runs_nothing_and_keeps_the_last_report(steps, tmp_path, wrong):
    file = tmp_path / "report.txt"
    file.write_text("the last one")
    assert main(["report", str(file), *wrong]) == 1
    assert not steps and file.read_text() == "the last one"


def test_for_another_gpu_it_says_that_nothing_ran(tmp_path):
    file = tmp_path / "report.txt"
    assert main(["report", str(file), "--target", "spark", "--check", "pass/combine"]) == 0
    text = file.read_text()
    assert "target spark (sm120)" in text and "only compiled" in text
    assert "Nothing ran or was timed" in text and "passed" not in text


def test_a_step_that_hangs_is_ended():
    assert report.run_step(["--version"], 0.01, lambda _: None) == "timed out after 0.01 s"


def test_the_block_scaled_cases_equal_their_bf16_copies(monkeypatch):
    monkeypatch.setattr(cases, "DEVICE", "cpu")
    monkeypatch.setitem(cases.WORKLOADS, "block_scaled", {"small": [16, 32, 128]})
    chosen = select_cases(["block_scaled"])
    assert len(chosen) == 4
    for case in chosen:
        tensors = case.make()
        result = case.run(tensors)
        assert result.dtype == torch.bfloat16
        assert relative_error(result, case.peers["torch"](tensors)) < 1e-2
