"""Autotuning without a GPU: CPU tensors run the reference, and a given race gives the times."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import meta

import qgemm
from qgemm import Spec
from qgemm.planner.pins import Pins
from qgemm.runtime import tuned
from qgemm.tuning import autotuner as tuning
from qgemm.tuning.replicas import replicate
from qgemm.tuning.timing import take_turns

SQUARE = {"a": meta(512, 512), "b": meta(512, 512)}
ODD_PINS = Pins(tile=(64, 48), stages=2)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("QGEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def remember(tensors=SQUARE, pins=ODD_PINS, spec=Spec()):  # noqa: B008
    plan = qgemm.plan(spec, tensors)
    tuned.remember(tuned.product_of(plan.problem, plan.target), tuned.Winner(pins, 1.0))


def is_tuned(tensors=SQUARE, spec=Spec(), **options):  # noqa: B008
    return qgemm.plan(spec, tensors, **options).tile[:2] == ODD_PINS.tile


def test_the_fastest_wins_and_no_tensor_changes(monkeypatch):
    monkeypatch.setattr(tuning, "_compiled", list)
    fused = torch.randn(64, 3 * 64).bfloat16()
    a, b, c = fused[:, :64], torch.randn(64, 64).bfloat16().requires_grad_(), fused[:, 128:]
    tensors, before = {"a": a, "b": b, "c": c, "out": c, "alpha": 2.0}, fused.clone()
    raced = []

    def race(contenders, calls):
        raced.extend(contender.keywords["plan"] for contender in contenders.values())
        for call in calls:
            assert call["out"] is call["c"] and call["out"].stride() == c.stride()
            contenders["0"](call)
        assert len({call["b"].data_ptr() for call in calls}) > 16  # so that L2 does not hold b
        return dict(zip(contenders, [5.0, 4.0, 2.0, 3.0], strict=True))

    default = qgemm.plan(Spec(), tensors)
    timings = tuning.tune(Spec(), tensors, default, 4, race)
    assert raced[0].config == default.config and len({plan.pins for plan in raced}) == 4
    assert [timing.us for timing in timings] == [2, 3, 4, 5]
    assert timings[0].plan == raced[2] == qgemm.plan(Spec(), tensors)
    assert torch.equal(fused, before) and fused._version == 0 and b.grad is None


def test_a_script_with_no_main_guard_runs_once_and_tunes_for_later_processes(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch, qgemm\n"
        "print('started')\n"
        "spec, x = qgemm.Spec(), torch.empty(512, 512, dtype=torch.bfloat16, device='meta')\n"
        "plan = qgemm.plan(spec, dict(a=x, b=x))\n"
        "x = torch.ones_like(x, device='cpu')\n"
        "race = lambda contenders, calls: {'0': 2.0}\n"
        "print(qgemm.tuning.autotuner.tune(spec, dict(a=x, b=x), plan, 1, race)[0].plan.pins)\n"
    )
    environment = os.environ | {"QGEMM_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["started", str(qgemm.plan(Spec(), SQUARE).pins)], (
        done.stderr
    )
    assert "compiling" in done.stderr and len(list(tmp_path.glob("cache/*/*.zip"))) == 1


def test_a_winner_serves_only_its_own_product():
    remember()
    assert is_tuned() and is_tuned(SQUARE | {"out": meta(512, 512)})
    assert not is_tuned(target="h200") and not is_tuned(swizzle=2)
    assert not is_tuned(SQUARE | {"a": meta(513, 512)})
    assert not is_tuned(SQUARE | {"b": meta(512, 512).mT})
    assert not is_tuned(SQUARE | {"bias": meta(512)})
    assert not is_tuned(spec=Spec(batch_invariant=True))


def test_pins_that_no_longer_fit_are_passed_over():
    default = qgemm.plan(Spec(), SQUARE)
    remember(pins=Pins(tile=(1024, 1024)))
    assert qgemm.plan(Spec(), SQUARE) == default


def test_a_file_of_version_one_still_applies(file):
    file.write_text(
        '{"format": "qgemm.tuning", "version": 1, "entries": [{"target": "h100", "sms": 132, '
        '"m": 512, "n": 512, "k": 512, "batches": 1, "form": "96376dedbbc406dc568ef556", '
        '"pins": {"tile": [64, 48], "stages": 2}, "us": 4}]}'
    )
    assert is_tuned()


def test_writers_at_once_lose_nothing():
    plan = qgemm.plan(Spec(), SQUARE)
    products = [tuned.product_of(plan.problem, plan.target)._replace(m=m) for m in range(24)]
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda product: tuned.remember(product, tuned.Winner(ODD_PINS, 1.0)), products)
        )
    assert set(tuned.winners()) == set(products)


def test_a_folder_that_cannot_be_written_still_serves_this_process(file, monkeypatch):
    file.touch()  # unlike permissions, a file in a folder's place stops root too
    monkeypatch.setenv("QGEMM_TUNING_FILE", str(file / "tuning.json"))
    with pytest.warns(UserWarning, match="could not write"):
        remember()
    assert is_tuned()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "line 2"),
        (lambda text: "", "Expecting value"),
        (lambda text: pickle.dumps(print), "decode"),
        (lambda text: "[" * 100_000, "recursion"),
        (lambda text: qgemm.plan(Spec(), SQUARE).to_json(), 'lacks "format"'),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version is 2"),
        (lambda text: text.replace('"m": 512', '"m": [512]'), "entries.m is"),
        (lambda text: text.replace('"stages"', '"stage"'), "not a pin"),
        (lambda text: text.replace("[64, 48]", '"__import__"'), "two positive integers"),
        (lambda text: json.dumps(json.loads(text) | {"entries": [3]}), "entries is 3"),
    ],
)
def test_a_damaged_or_foreign_file_is_named_and_left_alone(file, damage, cause):
    remember()
    (product,), content = tuned.winners(), damage(file.read_text())
    content = content if isinstance(content, bytes) else content.encode()
    file.write_bytes(content)
    for action in (is_tuned, lambda: tuned.remember(product, tuned.Winner(ODD_PINS, 1.0))):
        with pytest.raises(qgemm.PlanError, match=f"tuning.json is not a usable.*{cause}"):
            action()
    assert file.read_bytes() == content


def test_bad_calls_are_refused():
    with pytest.raises(qgemm.DeviceError, match="needs CUDA tensors"):
        qgemm.autotune(Spec(), SQUARE)
    with pytest.raises(qgemm.PlanError, match="candidates is 0"):
        qgemm.autotune(Spec(), SQUARE, candidates=0)
    with pytest.raises(qgemm.SpecError, match="b is missing"):
        qgemm.autotune(Spec(), {"a": SQUARE["a"]})


def test_replicas_keep_strides_alignment_and_overlaps_and_copy_no_more():
    memory = torch.arange(100_000.0)
    originals = {"a": memory[1:61].view(6, 10).mT, "c": memory[50:70], "far": memory[-8:]}
    originals |= {"out": (memory[69:80:2], None), "none": memory[:0], "alpha": 2}
    copies = replicate(originals, "cpu", only=originals["out"][:1])
    for name in ("a", "c", "far", "none"):
        copy, original = copies[name], originals[name]
        assert torch.equal(copy, original) and copy.stride() == original.stride()
        assert copy.data_ptr() % 16 == original.data_ptr() % 16
    assert copies["far"].data_ptr() == originals["far"].data_ptr() and copies["alpha"] == 2
    assert copies["a"].untyped_storage().nbytes() < 400
    copies["out"][0].fill_(-1)
    assert copies["c"][-1] == -1 and memory[69] == 69


def test_contenders_are_compared_within_a_round_while_the_clock_drifts():
    clocks = [1, 1.0, 1.0, 1.0, 1.0, 1.0, 1.2, 1.2, 1.2, 1.2]
    ours, theirs = [100 * x for x in clocks], [110 * x for x in clocks]
    ours[5] = 120  # the clock fell between its turn and the other's
    times = take_turns({"ours": iter(ours).__next__, "theirs": iter(theirs).__next__})
    assert times["theirs"] / times["ours"] == pytest.approx(1.1)


def test_a_stall_in_one_turn_moves_no_contender():
    """Each of six stalls once, so that most rounds have a stall."""
    turns = {str(i): [100 + i + 5000 * (turn == i + 1) for turn in range(10)] for i in range(6)}
    times = take_turns({name: iter(us).__next__ for name, us in turns.items()})
    assert list(times.values()) == pytest.approx([100, 101, 102, 103, 104, 105])
