"""The cost model's learned correction."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import meta

import qgemm
from qgemm import Spec
from qgemm.planner.cost import forecast
from qgemm.planner.cost.constants import CONSTANTS
from qgemm.planner.cost.correction import ACTIVATION_STEPS, WEIGHT_STEPS, network
from qgemm.planner.features import CostFeatures
from qgemm.planner.search import workload

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
NETWORKS = "dense", "experts"


def times(plan, candidates, corrected, target=None):
    target, features = target or plan.target, CostFeatures.of(candidates)
    given = plan.problem.desc, features, workload(plan.problem), target, plan.max_sms
    made = forecast(*given)
    return (made.us if corrected else made.modelled_us)[:, 0]


def over_the_best(case, us, corrected=True):
    """Of the plan that is predicted to be fastest, by the times `us`."""
    return us[times(case.plan, case.candidates, corrected).argmin()] / us.min()


def untrained_on(*sweeps):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARKS)
        paths = [BENCHMARKS / f"sweeps/{name}.jsonl.bz2" for name in sweeps]
        return import_module("fit").read_cases(paths, lambda name: not name.startswith("random."))


@pytest.fixture(scope="module")
def unseen():
    return untrained_on("h100", "h200")


def test_it_chooses_better_on_timed_shapes_that_it_was_not_trained_on(unseen):
    before, after = (
        np.mean([over_the_best(x, x.us, on) for x in unseen]) - 1 for on in (False, True)
    )
    assert len(unseen) > 100 and after < min(0.015, 0.6 * before)


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_it_chooses_better_for_experts_that_it_was_not_trained_on(card):
    cases = untrained_on(f"{card}_experts")
    before, after = (
        np.mean([over_the_best(x, x.typical_us, on) for x in cases]) - 1 for on in (False, True)
    )
    assert len(cases) > 100 and after < min(0.025, 0.6 * before)


def test_refining_starts_from_the_stored_network(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    script, stored = import_module("fit_correction"), network("experts")
    monkeypatch.setattr(script, "TEACHERS", 2)
    cases = untrained_on("h100_experts")[:2]
    brief = script.TRAININGS["experts"]._replace(teacher_steps=4, student_steps=40)
    refined = script.fit(brief, cases, stored)
    given = script.described(cases[0])[1]
    assert refined.ranges == stored.ranges
    assert refined.factor(given) == pytest.approx(stored.factor(given), rel=0.02)


def test_a_sweep_that_does_not_say_how_its_plans_were_launched_still_opens(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    plan = qgemm.plan(Spec(), {"a": meta(600, 4096), "b": meta(1536, 4096).mT})
    row = {"case": "stored", "plan": plan.to_json(), "tilings": [plan.tiling], "us": [20.0]}
    case = import_module("fit").read_case(json.dumps(row))
    assert (case.us.tolist(), case.placed.tolist(), case.swizzles) == ([20.0], [False], None)


def test_the_fit_of_the_constants_sees_each_plan_with_the_band_that_it_was_timed_in(unseen):
    case = next(x for x in unseen if x.swizzles is not None and x.plan.problem.m > 2000)
    flat, unsaid = (case._replace(swizzles=x) for x in (np.ones_like(case.swizzles), None))
    sweep = import_module("fit").Sweep([case, flat, unsaid])
    timed, in_rows, by_default = np.split(sweep.predict(CONSTANTS), 3)
    assert (timed != in_rows).any()
    assert by_default == pytest.approx(times(case.plan, case.candidates, corrected=False))


@pytest.mark.parametrize("name", NETWORKS)
def test_no_sum_of_a_network_can_be_rounded(name):
    ranges, layers = network(name)
    largest = np.full(len(ranges), float(ACTIVATION_STEPS))
    for number, (weights, biases) in enumerate(layers, 1):
        assert (weights % 1 == 0).all() and (biases % 1 == 0).all()
        largest = largest @ np.abs(weights) + np.abs(biases)
        assert largest.max() < (2**53 if number == len(layers) else 2**24)
        largest = np.ceil(largest / WEIGHT_STEPS)


@pytest.mark.parametrize(
    ("tensors", "pins", "corrected"),
    [
        ({}, {}, True),
        ({"bias": meta(1536)}, {}, True),
        ({"c": meta(600, 1536)}, {}, True),
        ({"b": meta(4096, 1536)}, {}, False),
        ({}, {"max_sms": 100}, False),
        ({}, {"target": "b200"}, False),
        ({"a": meta(3, 600, 4096), "b": meta(3, 4096, 1536)}, {}, False),
        ({"a": meta(600, 0), "b": meta(0, 1536)}, {}, False),
        ({"b": meta(1536, 4096, dtype=torch.int8).mT}, {}, False),
    ],
)
def test_it_applies_only_to_products_like_those_that_were_timed(tensors, pins, corrected):
    plan = qgemm.plan(Spec(), {"a": meta(600, 4096), "b": meta(1536, 4096).mT} | tensors, **pins)
    assert (plan.estimate.modelled_us != plan.estimate.us) == corrected
    assert ("correction" in plan.explain()) == corrected
    pcie = replace(plan.target, sms=114)
    assert times(plan, [plan.candidate], True, pcie) == times(plan, [plan.candidate], False, pcie)


@pytest.mark.parametrize(
    ("scales", "corrected"),
    [(("1x128", "128x128"), True), (("1x128", "1x128"), False), (("channel", "channel"), False)],
)
def test_fp8_is_corrected_only_with_the_blocks_that_were_timed(scales, corrected):
    tensors = {"a": meta(600, 4096), "b": meta(1536, 4096).mT}
    for name, kind, axis in zip("ab", scales, (1, 0), strict=True):
        pair = qgemm.quantize(tensors[name], kind, torch.float8_e4m3fn, axis)
        tensors[name], tensors[f"{name}_scale"] = pair
    plan = qgemm.plan(Spec(a_scale=scales[0], b_scale=scales[1]), tensors)
    assert (plan.estimate.modelled_us != plan.estimate.us) == corrected


@pytest.mark.parametrize(("epilogue", "corrected"), [("swiglu", True), ("softmax", False)])
def test_a_long_epilogue_goes_without(epilogue, corrected):
    spec = Spec(epilogue=getattr(qgemm.epilogues, epilogue))
    plan = qgemm.plan(spec, {"a": meta(600, 4096), "b": meta(256, 4096).mT})
    assert (plan.estimate.modelled_us != plan.estimate.us) == corrected


def experts(groups=16, **given):
    offsets = meta(groups + 1, dtype=torch.int32)
    return {"a": meta(4096, 2048), "b": meta(groups, 768, 2048).mT, "cu_seqlens": offsets} | given


ROWS = meta(4096, dtype=torch.int32)
GATED = {"gather": True, "epilogue": qgemm.epilogues.swiglu}


@pytest.mark.parametrize(
    ("fields", "tensors", "pins", "corrected"),
    [
        ({}, experts(), {}, True),
        ({}, experts(b=meta(16, 2048, 768)), {}, True),
        (GATED, experts(a_index=ROWS), {}, True),
        (GATED, experts(a_index=ROWS, keep_preactivation=True), {}, True),
        ({}, experts(groups=1), {}, False),
        ({}, experts(b=meta(16, 768, 2048, dtype=torch.int8).mT), {}, False),
        ({"scatter": True}, experts(out_index=ROWS, out=meta(4096, 768)), {}, False),
        ({}, experts(), {"target": "b200"}, False),
    ],
)
def test_it_applies_only_to_experts_like_those_that_were_timed(fields, tensors, pins, corrected):
    plan = qgemm.plan(Spec(varlen="m", **fields), tensors, **pins)
    assert (plan.estimate.modelled_us != plan.estimate.us) == corrected


@pytest.mark.parametrize(("k", "straddles"), [(4096, 0), (4096 + 16, 1), (4096 + 8, 2)])
def test_rows_straddle_lines_and_then_sectors(k, straddles):
    plan = qgemm.plan(Spec(), {"a": meta(600, k), "b": meta(1536, k).mT})
    assert workload(plan.problem).straddles == straddles


@pytest.mark.parametrize(("m", "tile"), [(1, (16, 64)), (2048, (128, 128))])
def test_a_kernel_gains_nothing_from_a_split_that_it_does_not_make(m, tile):
    tensors = {"a": meta(m, 4096), "b": meta(16896, 4096).mT}
    pins = {"tile": tile, "cluster": (1, 1), "schedule": "swapped" if m == 1 else "pingpong"}
    idle = qgemm.plan(Spec(), tensors, "h200", split_k="auto", **pins)
    plain = qgemm.plan(Spec(), tensors, "h200", split_k=1, stages=idle.stages, **pins)
    assert idle.config.splits and idle.split_k == 1
    assert idle.predicted_us > plain.predicted_us


def test_it_allows_for_the_power_limit(unseen):
    heavy = [case for case in unseen if case.throttled_us is not None]
    regrets = [over_the_best(x, x.throttled_us) for x in heavy]
    assert len(heavy) > 100 and np.mean(regrets) < 1.012


def test_it_seldom_chooses_a_plan_that_is_far_slower_on_a_rested_gpu(unseen):
    heavy = [case for case in unseen if case.is_current and case.throttled_us is not None]
    regrets = np.array([over_the_best(x, x.us) for x in heavy])
    assert len(heavy) > 100 and regrets.mean() < 1.009 and np.mean(regrets > 1.05) < 0.05


@pytest.mark.parametrize("name", NETWORKS)
def test_training_left_nearly_all_of_its_units_alive(name):
    for weights, _ in network(name).layers:
        assert np.mean(np.abs(weights).sum(axis=1) > 0) > 0.9


def test_it_chooses_well_where_the_launch_takes_most_of_the_time(unseen):
    brief = [case for case in unseen if case.name.startswith("unseen.brief")]
    regrets = [over_the_best(x, x.us) for x in brief]
    assert len(brief) > 100 and np.mean(regrets) < 1.012 and max(regrets) < 1.15


def test_its_limits_leave_room_for_what_was_timed(unseen):
    """The model overrates the loads of small placed tiles by over a fifth."""
    timed = [x for x in unseen if x.is_current]
    modelled, corrected = (
        np.concatenate([times(x.plan, x.candidates, on) for x in timed]) for on in (False, True)
    )
    factors, corrections = np.concatenate([x.us for x in timed]) / modelled, corrected / modelled
    assert corrections.min() < np.quantile(factors, 0.01) < 0.8


def test_the_network_wakes_no_thread_of_the_blas():
    """On a busy host those wait for each other, which made planning over ten times as slow."""
    script = """
import time
import numpy as np
from qgemm.planner.cost.correction import network

given = {name: np.zeros(3000) for name in network("dense").ranges}
time.sleep(0.5)  # new threads spin for a while
process, thread = time.process_time(), time.thread_time()
for _ in range(30):
    network("dense").factor(given)
print((time.process_time() - process) / (time.thread_time() - thread))
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    assert float(subprocess.check_output([sys.executable, "-c", script], env=environment)) < 1.2
