import json
import subprocess
import sys

import pytest
import torch

import qgemm
from qgemm.cli import main
from qgemm.planner.target import TARGETS
from qgemm.runtime import prebuild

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
        ("--dtype e4m3 --a-scale 1x128 --b-scale 128x128", "128x128 scales"),
        ("--b-dtype e2m1 --b-scale mx --scale-layout blocked", "b: e2m1"),
        ("--dtype int8 --out-layout col --with-out", "int32, column-major"),
        ("--arg c:fp32:col --arg beta=0.5", "c: loaded by TMA"),
        ("--epilogue rotary --arg head_dim=128 --arg halves", "rotary"),
        ("--candidates 3", "\n*"),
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
        ([*SIZES, "--epilogue", "swigu"], "did you mean 'swiglu'"),
        ([*SIZES, "--epilogue", "absent.py:f"], "absent.py cannot be imported"),
        ([*SIZES, "--epilogue", "rotary"], "needs --arg head_dim=VALUE"),
        ([*SIZES, "--arg", "bais"], "did you mean 'bias'"),
        ([*SIZES, "--arg", "alpha=__import__('os')"], "alpha is a str"),
        ([*SIZES, "--arg", "c:fp8"], "'fp8' needs to be"),
        ([*SIZES[:-1], "33", "--dtype", "e2m1"], "to fill whole bytes"),
        ([*SIZES, "--json", "--ptx"], "--json prints nothing else"),
        ([*SIZES, "--target", "h10"], "did you mean"),
        (["cache", "build", "--m", "8"], "--m, --n and --k"),
        (["cache", "build", __file__], "not a usable qgemm plan"),
        (["selftest", "nonesuch"], "no check's name holds 'nonesuch'"),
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


def test_every_spec_field_has_a_flag(capsys):
    flags = (
        "--a-layout row --b-layout col --out-layout col --a-dtype e2m3 --b-dtype e2m1 --out-dtype "
        "fp32 --a-scale mx --b-scale mx --scale-layout blocked --epilogue gelu --batch-invariant "
        "--gather --json"
    )
    prologues = (
        "--a-prologue qgemm.testing.prologues:modulated --b-dtype u4 --arg zero:int8 "
        "--b-prologue qgemm.testing.prologues:shifted_codes --constant-b --json"
    )
    reached = set()
    for line in (f"{flags} --varlen m --groups 4 --scatter", f"{flags} --symmetric", prologues):
        assert main([*SIZES, *line.split()]) == 0
        spec = qgemm.Plan.from_json(capsys.readouterr().out).problem.spec
        reached |= {name for name, v in vars(spec).items() if v != getattr(qgemm.Spec(), name)}
    assert reached == set(vars(qgemm.Spec()))


@pytest.mark.parametrize("name", ["users_gate:gate", "users_gate.py:gate"])
def test_a_users_epilogue_gets_the_tensors_that_it_needs(name, tmp_path, monkeypatch, capsys):
    (tmp_path / "users_gate.py").write_text(
        "import qgemm.language as ql\n"
        "print('noise')\n"
        "def gate(acc, residual: ql.Tile, label: ql.PerRow, gains: ql.Table):\n"
        "    first, second = ql.split_pairs(acc)\n"
        "    return first * second * gains[label] + residual\n"
    )
    monkeypatch.chdir(tmp_path)
    assert main([*SIZES, "--epilogue", name, "--json"]) == 0
    desc = qgemm.Plan.from_json(capsys.readouterr().out).problem.desc
    assert desc.storage["label"].dtype == "int64"
    assert desc.program.arguments["residual"].columns.width(4096) == 2048


def test_targets_side_by_side(capsys):
    assert main([*SIZES, "--target", "all"]) == 0
    assert capsys.readouterr().out.splitlines()[0].split() == ["target", *TARGETS]
    assert main([*SIZES, "--target", "h200,h100", "--json"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["target"]["name"] for line in lines] == ["h200", "h100"]


def test_the_cache_is_filled_shown_used_and_cleared(tmp_path, monkeypatch, capsys):
    def output(*arguments):
        assert main(arguments) == 0
        return capsys.readouterr()

    monkeypatch.setenv("QGEMM_CACHE_DIR", str(tmp_path))
    product = ["--m", "64", "--n", "64", "--k", "64", "--tile", "64x64"]
    (tmp_path / "plan.json").write_text(output("plan", *product, "--json").out)
    assert "built 1 kernel(s); 0 were" in output("cache", "build", str(tmp_path / "plan.json")).out
    assert "built 0 kernel(s); 1 were" in output("cache", "build", *product).out

    monkeypatch.setenv("QGEMM_LOG", "1")
    text, log = output("plan", *product, "--ptx", "--sass", "--resources")
    assert "0 bytes of spills" in text and "wgmma.mma_async" in text and "HGMMA" in text
    assert "compile" not in log

    (entry,) = tmp_path.glob("*/*.zip")
    entry.with_name("cut.zip").write_bytes(entry.read_bytes()[:99])
    text = output("cache").out
    assert (
        "2 kernel(s)" in text and "64x64 pingpong" in text and "1 kernel(s), 0.00 MB, are" in text
    )
    assert "Deleted 1 kernel" in output("cache", "clear", "--stale").out and entry.exists()
    output("cache", "clear")
    assert not entry.exists() and (tmp_path / "plan.json").exists()


def test_a_cache_built_for_any_tokens_serves_every_count(monkeypatch):
    built = []
    monkeypatch.setattr(prebuild, "prebuild", lambda wanted, jobs: built.extend(wanted) or {})
    main(["cache", "build", "--m", "512", "--n", "4096", "--k", "1024", "--any-tokens"])
    weight = torch.empty(4096, 1024, dtype=torch.bfloat16, device="meta").mT
    for m in (1, 2, 17, 100, 333, 1000, 2500, 7001, 16384):
        assert (
            qgemm.plan(qgemm.Spec(), {"a": weight.new_empty(m, 1024), "b": weight}).config in built
        )
    assert len(built) <= 24


def test_a_cache_built_for_any_tokens_has_what_warm_compiles(monkeypatch):
    built, warmed = [], []
    monkeypatch.setattr(prebuild, "prebuild", lambda wanted, jobs: built.extend(wanted) or {})
    monkeypatch.setattr(qgemm.api, "compile_now", warmed.extend)
    flags = "--m 512 --n 4096 --k 1024 --dtype e4m3 --b-layout row --target h100"
    main(["cache", "build", "--any-tokens", *flags.split()])
    a, b = (
        torch.empty(shape, dtype=torch.float8_e4m3fn, device="meta")
        for shape in ((512, 1024), (1024, 4096))
    )
    qgemm.warm(qgemm.Spec(), {"a": a, "b": b}, target="h100")
    assert "transpose" in [getattr(recipe, "name", None) for recipe in warmed]
    assert set(warmed) <= set(built)


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about having no GPU")
@pytest.mark.parametrize("command", ["tune --m 8 --n 8 --k 8", "stress repeat", "stress sanitize"])
def test_what_needs_a_gpu_says_so(command, capsys):
    assert main(command.split()) == 1
    assert "but no GPU was found" in capsys.readouterr().err
