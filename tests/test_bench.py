"""The benchmark's logic, on the CPU and at small sizes. Nothing here is timed on a GPU."""

import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import torch

import qgemm
from qgemm.bench import cases, first_step, packed, prepare, reducing, report, timing, tokens
from qgemm.bench.decoder import Decoder
from qgemm.bench.families import select_cases
from qgemm.cli import main
from qgemm.serialization.bench import decode


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(cases, "DEVICE", "cpu")
    monkeypatch.setattr(timing, "_PAST_L2_BYTES", 100e3)
    monkeypatch.setattr(timing, "_MODEL_BYTES", 50e3)
    tables = {
        "tokens": {"counts": [1, 16, 160], "layers": [[64, 32], [128, 64]]},
        "fp8_block": {"counts": [16, 32], "layers": [[256, 512]]},
        "layouts": {"sizes": [[32, 64, 48]]},
    }
    with mock.patch.dict(cases.WORKLOADS, tables):
        yield
    tokens.layer_weights.cache_clear()


@pytest.fixture
def untimed(monkeypatch, small):
    """A run in which qgemm takes 4 us and each peer 5. Returns the kernels that it asked for."""
    built = []
    monkeypatch.setattr(report, "race", lambda who, _: dict.fromkeys(who, 5.0) | {"qgemm": 4.0})
    monkeypatch.setattr(report, "copy_bytes_per_us", lambda: 1000.0)
    monkeypatch.setattr(prepare, "prebuild", built.extend)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "none")
    return built


def test_patterns_select_whole_parts_of_names(small):
    def names(*patterns):
        return [case.name.removeprefix("tokens.") for case in select_cases(patterns)]

    assert names("tokens.64x32.1") == ["64x32.1"]
    assert names("tokens.*.16", "tokens.128x64.16") == ["64x32.16", "128x64.16"]
    assert names("tokens.128x64") == ["128x64.1", "128x64.16", "128x64.160"]
    with pytest.raises(qgemm.Error, match=r"'tokens.64' matches no case.*tokens.64x32.1,"):
        names("tokens.64")


def test_a_layers_counts_share_weights_that_exceed_l2(small):
    one, more = (
        {t["b"].data_ptr() for t in timing.input_sets(case)}
        for case in select_cases(["tokens.64x32.1", "tokens.64x32.16"])
    )
    assert len(one) == 25 and more == one


def test_constant_b_takes_the_small_counts(small, monkeypatch):
    monkeypatch.setattr(tokens, "Spec", dict)
    chosen = select_cases(["constant_b.64x32"])
    assert [case.name for case in chosen] == ["constant_b.64x32.1", "constant_b.64x32.16"]
    assert chosen[0].spec == {"constant_b": True}


def test_a_run_checks_plans_and_stores_each_case(untimed, tmp_path):
    assert report.run_benchmark(["tokens", "layouts"], 1, False, tmp_path / "bench.json")
    rows = {row["case"]: row for row in decode((tmp_path / "bench.json").read_bytes())["cases"]}
    assert len(untimed) == len(rows) and {row["speedup"] for row in rows.values()} == {1.25}
    assert rows["tokens.64x32.1"]["floor_us"] == 2 * (32 + 64 * 32 + 64) / 1000
    assert rows["layouts.tf32.col_row.32x64x48"]["floor_us"] is None
    assert "layouts.int8.row_col.32x64x48" in rows
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_wrong_result_is_not_timed_and_fails_the_run(untimed, monkeypatch, capsys):
    monkeypatch.setattr(tokens, "by_matmul", lambda t: t["a"] @ t["b"] + (len(t["a"]) == 1))
    assert not report.run_benchmark(["tokens.64x32"], 1, False, None)
    printed = capsys.readouterr().out
    assert "tokens.64x32.1: qgemm differs from torch" in printed and printed.count("1.250x ") == 2


def test_deep_gemm_gets_qgemms_tensors_in_its_own_layouts(small, monkeypatch):
    def fp8_gemm_nt(a, b, out):
        assert (a[1].stride(), b[0].stride(), b[1].stride()) == ((1, 16), (512, 1), (4, 1))
        x = a[0].float() * a[1].repeat_interleave(128, 1)
        out.copy_(x @ (b[0].float() * b[1].kron(torch.ones(128, 128))).mT)

    peer = mock.Mock(fp8_gemm_nt=fp8_gemm_nt, __spec__=ModuleSpec("deep_gemm", None))
    monkeypatch.setitem(sys.modules, "deep_gemm", peer)
    (case,) = select_cases(["fp8_block.256x512.16"])
    tensors = case.make()
    assert timing.relative_error(case.run(tensors), case.peers["deep_gemm"](tensors)) < 1e-3


def test_w4_has_each_comparison_and_leaves_out_a_peer_that_fails(untimed, monkeypatch, tmp_path):
    def load(weight, format):
        return lambda x: x @ weight.mT * 1.1

    layer = {"tokens": 3, "hidden": 64, "inner": 32, "experts": 4, "top_k": 2}
    tables = {"w4": {"counts": [1, 80], "layers": [[64, 256]], "experts": {"tiny": layer}}}
    times = {"qgemm": 4, "torch": 8, "humming": 6, "qgemm_int4": 10, "qgemm_bf16": 12}
    monkeypatch.setattr(report, "race", lambda who, _: {name: times[name] for name in who})
    monkeypatch.setattr(packed, "_SPECIALISTS", {"humming": load, "quack": None})
    monkeypatch.setattr(packed, "_installed", lambda: ["humming", "quack"])
    monkeypatch.setattr(timing, "_MODEL_BYTES", 1)
    with mock.patch.dict(cases.WORKLOADS, tables):
        assert report.run_benchmark(["w4", "route.tiny"], 1, False, tmp_path / "bench.json")
    rows = {row["case"]: row for row in decode((tmp_path / "bench.json").read_bytes())["cases"]}
    assert {name.replace(".64x256", ""): row["speedup"] for name, row in rows.items()} == {
        "w4.int4.1": 1.5, "w4.int4.80": 2, "w4.mxfp4.1": 1.5, "w4.mxfp4.80": 2,
        "w4.by_fp8.80": 2, "w4.by_int8.80": 2, "w4.prologue.1": 2.5, "w4.prologue.80": 2.5,
        "w4.experts.tiny": 3, "route.tiny": 2,
    }  # fmt: skip
    assert rows["w4.int4.64x256.1"]["bytes"] == 2 * 256 + 64 * (128 + 2 * 2) + 2 * 64


def test_each_reduction_agrees_with_its_peer(untimed, monkeypatch):
    sizes = {"m": 24, "n": 96, "k": 128}
    more = {"qk_norm": {"head_dim": 32, "columns": 64}, "topk": {"top": 5}}
    table = {name: sizes | more.get(name, {}) for name in cases.WORKLOADS["reduce"]}
    monkeypatch.setitem(cases.WORKLOADS, "reduce", table)
    monkeypatch.setattr(reducing, "compiled", lambda function: function)
    assert report.run_benchmark(["reduce"], 1, False, None) and len(untimed) >= 4


def test_both_decoders_have_the_same_gradients():
    torch.manual_seed(0)
    model, inputs = Decoder(2, device="cpu", **first_step._TINY), torch.randint(50, (2, 32))
    ours, theirs = (
        torch.autograd.grad(loss(*inputs), list(model.parameters()))
        for loss in (model.fused, model.plain)
    )
    assert max(map(timing.relative_error, ours, theirs)) < 0.03


def test_a_first_step_runs_in_a_fresh_process(capsys):
    assert main(["bench", "first_step.qgemm", "--tiny", "--runs", "1"]) == 0
    assert "first_step.qgemm: " in capsys.readouterr().out


def test_first_steps_take_turns_and_a_cold_one_does_not_count(monkeypatch, capsys):
    turns = [("qgemm", 30), ("torch", 13), ("qgemm", 10), ("torch", 12), ("qgemm", 9), ("torch", 8)]

    def step(_, name, size):
        expected, seconds = turns.pop(0)
        assert name == expected
        return {"first": seconds, "later": 1, "gradients": [1.0]}

    monkeypatch.setattr(first_step, "in_fresh_process", step)
    assert main(["bench", "first_step", "--tiny"]) == 0
    assert capsys.readouterr().out.endswith("torch's time over qgemm's is 1.20\n")


def test_a_layer_runs_on_the_cpu(capsys):
    assert main(["bench", "layers.newton_schulz", "--tiny", "--warm"]) == 0
    assert "largest relative error" in capsys.readouterr().out
