"""The selftest and the stress tools without a GPU. The reference stands where a kernel would."""

import itertools
import re
from dataclasses import replace

import pytest
import torch

import qgemm
from qgemm.cli import main
from qgemm.frontend.formats.scale_kinds import SCALE_KINDS
from qgemm.planner.plan import candidates
from qgemm.planner.target import TARGETS
from qgemm.runtime.workers import Failure
from qgemm.testing import fuzz, repeat, sanitize, session
from qgemm.testing.cases import Reach, Subject
from qgemm.testing.draw import draw_subject
from qgemm.testing.families import EVERY_PLAN, families, settled
from qgemm.testing.fuzz import Judged, fuzz_kernel
from qgemm.testing.judge import Trial, mismatch, with_exact_weights
from qgemm.testing.selftest import run_checks
from qgemm.testing.session import Report
from qgemm.tuning.replicas import memory_of

ONE_OF_EACH_ARCH = sorted(
    {target.arch: name for name, target in reversed(TARGETS.items())}.values()
)
SMALL = Reach(200, 200, 200)
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="is about having no GPU")


def family(name, target="h100"):
    (found,) = families(target, [name])
    return settled(found) if isinstance(found, Subject) else found


@pytest.mark.parametrize("target", ONE_OF_EACH_ARCH)
@pytest.mark.sampled(0)
def test_the_families_cover_what_the_target_offers_and_each_has_cases(target):
    subjects = [settled(each) for each in families(target) if isinstance(each, Subject)]
    plans, specs = [each.plan for each in subjects], [each.template.spec for each in subjects]
    offered = candidates(
        families(target, ["layout/in-place"])[0].pinned(split_k=1).plan, EVERY_PLAN
    )
    assert {(p.schedule, p.cluster) for p in offered} <= {(p.schedule, p.cluster) for p in plans}
    assert {"static", "dynamic", "one_tile"} <= {plan.scheduler for plan in plans}
    assert ("clc" in {plan.scheduler for plan in plans}) == (plans[0].arch == "sm100")
    assert {1, 3, "stream"} <= {plan.pins.split_k for plan in plans}
    assert {spec.varlen for spec in specs} == {None, "m", "k", "masked"}
    assert {spec.b_scale for spec in specs} == {None, *SCALE_KINDS}
    for subject in subjects:
        case = subject.case(0)
        assert case.plan(case.metas(), target).config == subject.plan.config


def test_every_family_accepts_the_reference():
    for each in families("h100"):
        assert sanitize.exercise(each, "cpu", wrong_offsets=True) is None, each.name


def drop_the_last_k(trial):
    tensors = trial.tensors
    cut = {"a": tensors["a"][..., :-1], "b": tensors["b"][..., :-1, :]}
    return qgemm.matmul(trial.case.spec, tensors | cut)


def after_a_sound_launch(spoil):
    def launch(trial):
        result = qgemm.matmul(trial.case.spec, trial.tensors)
        spoil(result, trial.tensors)
        return result

    return launch


@pytest.mark.parametrize(
    ("name", "launch", "complaint"),
    [
        ("mode/batched", drop_the_last_k, "values are wrong"),
        ("format/fp8-tensor", drop_the_last_k, "values are wrong"),
        ("mode/batched", lambda trial: trial.tensors["out"], "is nan"),
        ("format/int8", after_a_sound_launch(lambda d, t: d[-1, -1].add_(1)), "1 of"),
        ("decode/bf16", after_a_sound_launch(lambda d, t: d[3, 5].add_(0.25)), "[3, 5]"),
        ("mode/masked", after_a_sound_launch(lambda d, t: d.nan_to_num_()), "not nan"),
        ("decode/bf16", after_a_sound_launch(lambda d, t: memory_of(d)[-9].zero_()), "outside out"),
        ("decode/bf16", after_a_sound_launch(lambda d, t: t["a"][0].zero_()), "the input a"),
        ("quantize-rows", after_a_sound_launch(lambda d, t: d[1][7].mul_(2)), "values are wrong"),
    ],
)
def test_a_wrong_kernel_is_caught(name, launch, complaint):
    trial = Trial(family(name).case(0, SMALL), "cpu")
    trial.launch = lambda: launch(trial)
    assert complaint in trial.fault()


def test_w4a8_is_judged_by_weights_that_are_not_rounded():
    case = family("prologue/int8-by-int4").case(0, SMALL)
    spec, tensors = replace(case.spec, out_dtype=torch.float32), case.tensors() | {"out": None}
    # A power of two scales a weight exactly, so the steps may be split into their bits.
    mantissa, exponent = tensors["step"].float().frexp()
    bits = [(mantissa * 256).trunc().abs().long() & 1 << i for i in range(8)]
    steps = [(mantissa.sign() * bit / 256).ldexp(exponent).bfloat16() for bit in bits]
    exact = sum(qgemm.reference(spec, tensors | {"step": step}) for step in steps)
    assert mismatch(qgemm.reference(spec, with_exact_weights(tensors)), exact, 2e-5) is None
    assert mismatch(qgemm.reference(spec, tensors), exact, 2e-5) is not None


def test_a_row_of_huge_values_hides_no_wrong_tile():
    expected = torch.ones(64, 64, dtype=torch.float64)
    expected[0] = 1e6
    actual = expected.bfloat16()
    assert mismatch(actual, expected, 1e-4) is None
    actual[48:, 48:] *= 1.02
    assert "from [48, 48] to [63, 63]" in mismatch(actual, expected, 1e-4)


@pytest.mark.parametrize("target", ONE_OF_EACH_ARCH)
def test_a_slice_of_the_fuzzer(target):
    kernels = set()
    for seed in range(8):
        steps = [
            s for s in fuzz_kernel(target, "cpu", False, [1, 2], seed) if isinstance(s, Judged)
        ]
        assert [step.fault for step in steps] == [None, None], seed
        assert steps[0].kernel == steps[1].kernel
        kernels.add(steps[0].kernel)
    assert len(kernels) == 8


def test_a_seed_gives_the_same_case_again():
    first, second = (draw_subject(3, "h100").case(2) for _ in range(2))
    assert first == second
    assert torch.equal(*(memory_of(case.tensors()["a"]) for case in (first, second)))


@needs_no_gpu
def test_the_fuzzer_and_the_selftest_compile_and_say_that_nothing_ran(capsys):
    assert main(["stress", "fuzz", "--seed", "2", "--kernels", "1", "--cases", "3"]) == 0
    text = capsys.readouterr().out
    assert "3 cases over 1 distinct kernels" in text and "No kernel ran: no GPU was found" in text
    assert main(["selftest", "decode/bf16"]) == 0
    text = capsys.readouterr().out
    assert f"torch {torch.__version__}" in text and "1 compiled. Nothing ran" in text


def test_a_refusal_is_not_a_failure(capsys):
    assert main(["selftest", "--target", "b300", "format/int8"]) == 0
    assert re.search("refused +format/int8 .*b300 has no int8", capsys.readouterr().out)


class Faulting:
    name = "pass/faulting"

    def fault(self, device):
        raise RuntimeError("CUDA error: an illegal instruction")


def test_the_selftest_reports_each_family(capsys):
    report = Report()
    run_checks([family("epilogue/rotary"), family("pass/combine"), Faulting()], "cpu", 60, report)
    assert not report.close()
    text = capsys.readouterr().out
    assert "1 FAILED, 2 passed" in text and "RuntimeError: CUDA error: an illegal" in text
    assert "qgemm selftest pass/faulting" in text


@pytest.mark.parametrize("name", ["layout/in-place", "epilogue/quantize-rows", "pass/combine"])
def test_repeats_start_from_the_same_memory(name, monkeypatch):
    monkeypatch.setattr(repeat, "_ONE_MATRIX", SMALL)
    repeater, fault = repeat.prepare(family(name), "cpu")
    assert fault is None and repeater.changes(3) == 0


def test_repeats_notice_one_bit_and_a_missing_write():
    out, turns = torch.ones(4), itertools.count()
    launches = {3: lambda: out.fill_(-0.0), 7: lambda: out}
    repeater = repeat.Repeater(lambda: launches.get(next(turns), out.zero_)(), [out])
    assert repeater.changes(10) == 2


START, CLEAN = "========= COMPUTE-SANITIZER\n@ begins x\n", "========= ERROR SUMMARY: 0 errors\n"


@pytest.mark.parametrize(
    ("log", "reasons"),
    [
        (f"{START}@ ends\n@ begins y\n@ ends\n{CLEAN}", [None, None]),
        (f"{START}@ ends\n@ begins y\n@ ends\n", [None, "the sanitizer gave no clean summary"]),
        (f"{START}========= Race\n=========  at\n@ ends\n@ begins y\n@ ends\n", ["Race", None]),
        (f"{START}Traceback\n{CLEAN}", ["it did not finish"]),
        ("========= Error: Device not supported\n", ["Error: Device not supported"]),
    ],
)
def test_the_sanitizers_words_go_to_the_right_family(log, reasons):
    verdicts = sanitize.read_log(log, ["x", "y"])
    assert [failure and failure.reason for failure in verdicts.values()] == reasons


def test_the_sanitizer_goes_on_after_a_fault_and_gives_up_on_a_hang(tmp_path, monkeypatch, capsys):
    script = tmp_path / "compute-sanitizer"
    script.write_text(
        """#!/bin/sh
        for name; do
            case $name in pass/*) echo "@ begins $name" ;; *) continue ;; esac
            case $name in
                pass/quantize) echo "========= Invalid read"; exit 1 ;;
                pass/dequantize) sleep 600 ;;
            esac
            echo "@ ends"
        done"""
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(session, "local_gpu", lambda: TARGETS["h100"])
    assert main(["stress", "sanitize", "--tool", "racecheck", "--timeout", "1", "pass/"]) == 1
    lines = re.findall(r"(?m)^(\w+) +racecheck pass/(\S+) *(.*)", capsys.readouterr().out)
    assert lines == [
        ("FAILED", "quantize", "Invalid read"),
        ("clean", "quantize-blocked", ""),
        ("clean", "quantize-ragged", ""),
        ("FAILED", "dequantize", "timed out after 1 s"),
        *(("FAILED", name, "it was not reached") for name in ("combine", "route", "route-many")),
    ]


def test_the_fuzzer_prints_a_command_for_each_failure(monkeypatch, capsys):
    def steps(work, seeds, processes, seconds):
        endings = [Judged("x", None), Judged("x", "wrong"), Failure("timed out")]
        for number, ending in enumerate(endings):
            yield from ((7, fuzz.Begun(number, "a product")), (7, ending))

    monkeypatch.setattr(fuzz, "run_jobs", steps)
    assert not fuzz.run_fuzzer("b200", [7], range(3), 1, 1)
    text = capsys.readouterr().out
    assert "qgemm stress fuzz --target b200 --seed 7 --kernels 1 --case 1\n" in text
    assert "--seed 7 --kernels 1 --case N, for N in 2" in text and "2 failed" in text
