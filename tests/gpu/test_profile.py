"""`qgemm.profile`. Other processes share the GPU, so nothing here depends on speed."""

import json

import pytest
import torch
from harness import assert_close, offsets, operands, rand

import qgemm
from qgemm import Spec, epilogues
from qgemm import language as ql
from qgemm.cli import main
from qgemm.profiling import recorder
from qgemm.runtime import dispatch

pytestmark = [pytest.mark.gpu, pytest.mark.runtime, pytest.mark.own_backend]


def profiled(spec, tensors, **pins):
    """With all that holds for every profile."""
    plan = qgemm.plan(spec, tensors, **pins)
    profile = qgemm.profile(spec, tensors, plan if pins else None)
    print(profile)
    assert profile.plan == plan and profile.duration_us > 0.5
    assert profile.shares.keys() == {role.name for role in plan.roles}
    for shares in (*profile.shares.values(), profile.causes):
        assert sum(shares.values()) == pytest.approx(1) and min(shares.values()) > 0
    assert profile.shares["consumer"]["mainloop"] > 0 and "<svg" in profile.to_html()
    enclosing = {}
    for event in json.loads(profile.to_chrome_trace())["traceEvents"]:
        if event["ph"] == "X":  # a thread's spans nest, or follow each other
            start, end = round(event["ts"] * 1e3), round((event["ts"] + event["dur"]) * 1e3)
            ends = [other for other in enclosing.get(event["tid"], []) if other > start]
            assert 0 <= start <= end <= min(ends, default=end)
            enclosing[event["tid"]] = [*ends, end]
    return profile


@qgemm.epilogue
def laborious(acc):
    for _ in range(12):
        acc = ql.tanh(acc) + acc
    return acc


@pytest.mark.parametrize(
    ("sizes", "spec", "bound"),
    [
        ((8, 16384, 8192), Spec(), "loads"),
        ((4096, 4096, 4096), Spec(), "mainloop"),
        ((4096, 4096, 64), Spec(epilogue=laborious), "epilogue"),
    ],
)
def test_the_verdict(sizes, spec, bound):
    """The card can go to another process within a launch, so one of three will do."""
    tensors = operands(*sizes)
    assert any(profiled(spec, tensors).bound == bound for _ in range(3))


@pytest.mark.parametrize(
    ("pins", "activity"),
    [
        ({"split_k": 3, "tile": (128, 128)}, "split-K"),
        ({"cluster_k": 2, "swap_ab": True, "tile": (16, 256)}, "transpose"),
        ({"cluster_k": 2, "swap_ab": True, "tile": (64, 64)}, "split-K"),
        ({"schedule": "pingpong", "tile": (128, 128), "max_sms": 4}, "wait: ping-pong turn"),
    ],
)
def test_each_kind_of_plan_records_its_own_work(pins, activity):
    profile = profiled(Spec(), operands(100, 2048, 2048), **pins)
    assert profile.complete and activity in profile.shares["consumer"]


def test_gather_reductions_and_copies():
    rows = torch.randint(0, 200, (700,), device="cuda", dtype=torch.int32)
    routed = operands(200, 512, 512, b_batch=(3,)) | {"cu_seqlens": offsets([300, 0, 400])}
    assert "gatherer" in profiled(Spec(varlen="m", gather=True), routed | {"a_index": rows}).shares
    labelled = operands(200, 512, 509) | {"target": rows[:200].long()}
    assert profiled(Spec(epilogue=epilogues.cross_entropy), labelled).plan.problem.copies


def test_dropped_records_are_reported():
    tensors = operands(8192, 2048, 64)
    many_tiles = {"tile": (64, 64), "cluster": (1, 1), "split_k": 1}
    long = qgemm.profile(Spec(), tensors, qgemm.plan(Spec(), tensors, **many_tiles, max_sms=1))
    assert not long.complete and "spans were dropped" in str(long)
    wide = profiled(Spec(), tensors, **many_tiles, scheduler="one_tile")
    assert not wide.complete and "CTAs were dropped" in str(wide)


def test_no_tensor_and_no_kept_launch_changes():
    spec, c = Spec(), rand(300, 264, dtype=torch.float32)
    tensors, before = operands(300, 264, 136) | {"c": c, "out": c}, c.clone()
    expected = qgemm.matmul(spec, tensors | {"c": (other := c.clone()), "out": other})
    launches, version = dict(dispatch._launches), c._version
    qgemm.profile(spec, tensors)
    assert torch.equal(c, before) and c._version == version and dict(dispatch._launches) == launches
    assert torch.equal(qgemm.matmul(spec, tensors), expected)


def test_the_profiled_kernel_computes_the_product(monkeypatch):
    tensors = operands(300, 264, 1024) | {"out": rand(300, 264)}
    monkeypatch.setattr(recorder, "input_sets", lambda tensors, l2_bytes: [tensors])
    qgemm.profile(Spec(), tensors)
    assert_close(tensors["out"], tensors["a"].double() @ tensors["b"].double())


def test_an_empty_product_and_a_capture_are_refused():
    with pytest.raises(qgemm.SpecError, match="is empty"):
        qgemm.profile(Spec(), operands(0, 64, 64))
    tensors = operands(64, 64, 64)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensors["a"].zero_()
        with pytest.raises(qgemm.DeviceError, match="before capturing"):
            qgemm.profile(Spec(), tensors)


def test_the_command(tmp_path, capsys):
    page, trace = tmp_path / "profile.html", tmp_path / "trace.json"
    flags = "profile --m 16 --n 2048 --k 2048 --b-dtype e2m1 --b-scale mx"
    assert main([*flags.split(), "--html", str(page), "--trace", str(trace)]) == 0
    assert "Bound by: " in capsys.readouterr().out and "<svg" in page.read_text(encoding="utf-8")
    assert json.loads(trace.read_text())["traceEvents"]
