import subprocess
import sys

import pytest
import torch

import qgemm
from qgemm.cli import main

SIZES = ["plan", "--m", "4096", "--n", "4096", "--k", "4096"]


def test_plan_prints_what_explain_and_to_json_give(capsys):
    x = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    plan = qgemm.plan(qgemm.Spec(), {"a": x, "b": x.mT}, "h200")
    command = [sys.executable, "-m", "qgemm", *SIZES, "--target", "h200"]
    assert subprocess.check_output(command, text=True) == plan.explain() + "\n"
    assert main([*SIZES, "--target", "h200", "--json"]) == 0
    assert qgemm.Plan.from_json(capsys.readouterr().out) == plan


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("--tile 128x192 --cluster 1x2 --stages 3", "128 x 192 x 64"),
        ("--batch 4 --symmetric", "4 batches, symmetric"),
        ("--varlen m --groups 8 --gather --scatter --epilogue swiglu", "gatherer"),
        ("--varlen k --groups 8 --gather", "varlen='k' with 8 groups"),
        ("--varlen k --groups 8 --a-layout row", "copy of a"),
        ("--varlen masked --groups 8 --expected-rows 16", "bound by HBM"),
    ],
)
def test_plan_reaches_every_mode(flags, shown, capsys):
    assert main([*SIZES, *flags.split()]) == 0
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*SIZES, "--tile", "256x256"], "accumulator registers"),
        ([*SIZES, "--varlen", "m"], "needs --groups"),
        (["bench", "dens"], "did you mean 'dense'"),
    ],
)
def test_errors_are_one_line(arguments, message, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_demo(capsys):
    assert main(["demo"]) == 0
    text = capsys.readouterr().out
    assert "0 bytes of spills" in text and "relative error" in text
    assert ("TFLOP/s" if torch.cuda.is_available() else "No GPU was found") in text
