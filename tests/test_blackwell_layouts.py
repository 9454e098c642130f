"""Layouts that Blackwell reads in its own way: bytes across K, and scales that a pass tiles."""

import json
from dataclasses import replace

import pytest
import torch
from harness import meta
from scaled import E4M3, scaled_product
from test_compile_blackwell import assert_matches_plan, large

import qgemm
from qgemm import Plan, PlanError, Spec, epilogues
from qgemm.backends.sm100 import descriptors
from qgemm.frontend.call import check_call
from qgemm.planner.pins import Pins
from qgemm.runtime import tuned
from qgemm.runtime.cache import binary_for
from qgemm.runtime.problems import choose_problem, fit_plan
from qgemm.runtime.rehearsal import copying_kernels
from qgemm.serialization.tuning import Winner

PAIR = {"tile": (256, 128), "cluster": (2, 1), "split_k": 1}
ONE = {"tile": (128, 128), "cluster": (1, 1), "split_k": 1, "swap_ab": False}
TILED = {"tiled_scales": "ab"}


def product(formats, mode, **options):
    fields, tensors, *_ = scaled_product(formats, mode, **options)
    return Spec(**fields), tensors


def copied(plan):
    return " ".join(copy.name for copy in plan.problem.copies)


def refitted(plan, spec, tensors):
    """What a call makes of the plan, once that has been stored."""
    return fit_plan(Plan.from_json(plan.to_json()), check_call(spec, tensors))[0]


@pytest.mark.parametrize(
    ("formats", "mode", "across", "target", "pins", "transposed", "copies"),
    [
        ("fp8", "dense", "ab", "b200", PAIR, "ab", ""),
        ("fp8", "dense", "ab", "rtx5090", ONE, "", "a b"),
        ("fp8", "dense", "ab", "b200", PAIR | {"tile": (256, 80)}, "a", "b"),
        ("int8 channel", "dense", "ab", "b200", ONE | {"tile": (128, 80)}, "ab", ""),
        ("fp8 blocks", "gather m", "ab", "b200", PAIR, "b", "a"),
        ("fp8 rows", "k", "ab", "b200", PAIR, "ab", ""),
        ("fp8 rows", "k", "a", "b200", PAIR, "ab", "b"),
        ("fp8 rows", "k", "ab", "b200", PAIR | {"tile": (256, 80)}, "", "a b"),
        ("mxfp8 by mxfp4", "dense", "ab", "b200", PAIR, "a", "b a_scale b_scale"),
        ("mxfp8 by mxfp4", "k", "a", "b200", PAIR, "", "a b a_scale b_scale"),
        ("fp16 by int8", "dense", "b", "b200", ONE, "", "b"),
    ],
)
def test_sm100_reads_bytes_across_k_where_it_can(
    formats, mode, across, target, pins, transposed, copies
):
    spec, tensors = product(formats, mode, across=across, k=512)
    plan = qgemm.plan(spec, tensors, target, **pins | {"tiled_scales": "ab" * ("mx" in formats)})
    desc = plan.problem.desc
    assert (desc.transposed_operands, copied(plan)) == (transposed, copies)
    assert desc.spreads_groups == (mode == "k" and not transposed)
    assert refitted(plan, spec, tensors) == plan


@pytest.mark.parametrize(("n", "copies"), [(288, ""), (272, "b")])
def test_the_halves_of_a_row_major_b_need_16_bytes(n, copies):
    spec, tensors = product("fp8", "dense", across="b", n=n)
    spec, tensors = replace(spec, epilogue=epilogues.swiglu), tensors | {"halves": True}
    assert copied(qgemm.plan(spec, tensors, "b200", **PAIR)) == copies


@pytest.mark.parametrize(
    ("n", "pitch", "leading", "stride"), [(256, 128, 16384, 1024), (96, 16, 128, 2048)]
)
def test_the_descriptors_of_bytes_across_k(n, pitch, leading, stride):
    """A CTA of a pair has 128 or 48 columns: one 128-byte swizzle, or three runs without any."""
    config = qgemm.plan(*product("fp8", "dense", across="b"), "b200", tile=(256, n)).config
    b = config.loads[1]
    assert descriptors.instruction(config) >> 15 & 3 == 0b10
    assert descriptors.matrix_strides(b) == (leading, stride)
    assert b.box.pitch == pitch


def plain_nvfp4(rows):
    spec, tensors = large("e2m1", "nvfp4", 16)
    a_scale, b_scale = (meta(each, 512, dtype=torch.uint8) for each in (rows, 8192))
    tensors |= {"a": tensors["a"][:rows], "a_scale": a_scale, "b_scale": b_scale.mT}
    return replace(spec, scale_layout="plain"), tensors


def test_plain_scales_are_tiled_where_that_is_predicted_to_pay():
    many, few = (qgemm.plan(*plain_nvfp4(rows), "b200") for rows in (8192, 16))
    blocked = qgemm.plan(*large("e2m1", "nvfp4", 16), "b200")
    assert (copied(many), copied(few)) == ("a_scale b_scale", "")
    assert many.predicted_us < 1.05 * blocked.predicted_us
    assert "pass a_scale in the blocked layout" in many.explain()
    assert qgemm.plan(*plain_nvfp4(8192), "b200", **many.decisions).config == many.config
    assert refitted(many, *plain_nvfp4(16)).config == many.config


@pytest.mark.parametrize(
    ("n", "width", "route"),
    [(512, 256, ("tma", 2)), (384, 256, ("copy", 1)), (512, 128, ("copy", 1))],
)
def test_tma_loads_the_scales_of_halves_that_are_whole_tiles(n, width, route):
    spec, tensors = product("nvfp4", "dense", blocked=True, n=n, k=512)
    spec, tensors = replace(spec, epilogue=epilogues.swiglu), tensors | {"halves": True}
    plan = qgemm.plan(spec, tensors, "b200", **PAIR | {"tile": (256, width)})
    _, b = plan.config.microscale_loads
    assert (b.by, b.boxes) == route


def test_plain_scales_are_tiled_for_halves_too():
    spec, tensors = plain_nvfp4(8192)
    spec, tensors = replace(spec, epilogue=epilogues.swiglu), tensors | {"halves": True}
    plan = qgemm.plan(spec, tensors, "b200", tile=(256, 256))
    assert [load.by for load in plan.config.microscale_loads] == ["tma", "tma"]


def test_decisions_keep_scales_untiled():
    plan = qgemm.plan(*plain_nvfp4(8192), "b200", **PAIR, tiled_scales="")
    assert qgemm.plan(*plain_nvfp4(8192), "b200", **plan.decisions).config == plan.config


def test_a_pin_that_whole_tiles_left_idle_holds_for_other_sizes():
    plan = qgemm.plan(*product("mxfp8", "dense", blocked=True, k=512), "b200", **PAIR, **TILED)
    shorter = refitted(plan, *product("mxfp8", "dense", blocked=True, k=480))
    assert (copied(plan), copied(shorter)) == ("", "a_scale b_scale")


def test_a_tuning_entry_keeps_scales_tiled_without_the_pin(monkeypatch, tmp_path):
    monkeypatch.setenv("QGEMM_TUNING_FILE", str(path := tmp_path / "tuning.json"))
    plan = qgemm.plan(*plain_nvfp4(16), "b200", **PAIR, **TILED)
    winner = Winner(Pins.parse(plan.decisions), 1.0)
    tuned.remember(tuned.product_of(plan.problem, plan.target), winner)
    assert qgemm.plan(*plain_nvfp4(16), "b200").config == plan.config
    assert "tiled_scales" not in path.read_text()


@pytest.mark.parametrize(
    ("mode", "blocked", "k", "tiled", "copies"),
    [
        ("m", True, 512, "a", ""),
        ("m", True, 332, "ab", "a_scale b_scale"),
        ("gather m", True, 512, "a", "a_scale"),
        ("batched", True, 512, "", ""),
        ("k", False, 512, "ab", "a_scale b_scale"),
    ],
)
def test_only_scales_that_are_not_whole_tiles_are_copied(mode, blocked, k, tiled, copies):
    spec, tensors = product("mxfp8", mode, blocked=blocked, k=k, across="ab" * (mode == "k"))
    plan = qgemm.plan(spec, tensors, "b200", **PAIR, tiled_scales="ab")
    assert (plan.problem.desc.tiled_scales, copied(plan)) == (tiled, copies)
    assert [load.by for load in plan.config.microscale_loads] == ["tma", "tma"]
    assert refitted(plan, spec, tensors) == plan


def test_plans_and_tuning_entries_that_copy_by_torch_go_on_doing_so(monkeypatch, tmp_path):
    spec, tensors = product("mxfp8", "m", blocked=True, k=512)
    turned = product("mxfp8", "m", blocked=True, k=512, across="b")[1]
    old = qgemm.plan(spec, tensors, "b200", **PAIR, tiled_scales="")
    assert [copy.rearrangement for copy in old.problem.copies] == ["unblock"]
    assert copied(refitted(old, spec, turned)) == "b a_scale"

    stored = json.loads(old.to_json())
    stored["problem"]["copies"][0]["reason"], stored["estimate"]["swizzle"] = "as it was put", 37
    assert fit_plan(Plan.from_json(json.dumps(stored)), check_call(spec, tensors))[0].swizzle == 37

    monkeypatch.setenv("QGEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    winner = Winner(Pins.parse(old.decisions), 1.0)
    tuned.remember(tuned.product_of(old.problem, old.target), winner)
    assert qgemm.plan(spec, turned, "b200").config == old.config


def test_what_the_pin_refuses():
    spec, tensors = product("mxfp8", "dense")
    with pytest.raises(PlanError, match="needs Blackwell"):
        qgemm.plan(spec, tensors, "h100", tiled_scales="a")
    with pytest.raises(PlanError, match="needs to be one of"):
        qgemm.plan(spec, tensors, "b200", tiled_scales=True)
    a, scales = meta(2, 3, 64, 128, dtype=E4M3), meta(3, 2, 64, 4, dtype=torch.uint8)
    permuted = {"a_scale": scales.transpose(0, 1), "b_scale": scales.transpose(0, 1).mT}
    with pytest.raises(PlanError, match="batches have one stride"):
        qgemm.plan(spec, {"a": a, "b": a.mT} | permuted, "b200", tiled_scales="a")


@pytest.mark.parametrize(
    ("formats", "mode", "options", "target", "pins", "instruction"),
    [
        ("fp8 rows", "k", {"across": "ab"}, "b200", PAIR, "kind::f8f6f4"),
        ("fp8", "gather k", {"across": "ab"}, "b300", PAIR | {"tile": (256, 256)}, "cp.async.cg"),
        ("int8 channel", "m", {"across": "b"}, "b200", ONE | {"tile": (128, 48)}, "kind::i8"),
        ("fp8", "dense", {"across": "ab"}, "b200", {"tile": (32, 128)}, "kind::f8f6f4"),
        ("mxfp8", "k", {"across": "ab"}, "b200", PAIR | {"tile": (256, 256)}, "kind::mxf8f6f4"),
        ("nvfp4", "m", {"blocked": True}, "b200", PAIR | {"tile": (256, 256)}, "redux.sync"),
        ("nvfp4", "gather m", {}, "b200", PAIR | {"tile": (256, 256)}, "tcgen05.cp"),
        ("nvfp4", "m", {"blocked": True}, "rtx5090", ONE, "redux.sync"),
        ("mxfp8", "gather m", {}, "rtxpro6000", ONE, "redux.sync"),
        ("nvfp4", "k", {"blocked": True}, "spark", ONE, "kind::mxf4nvf4"),
    ],
)
@pytest.mark.sampled(1)
def test_each_compiles_without_spills(formats, mode, options, target, pins, instruction):
    spec, tensors = product(formats, mode, k=512, **options)
    scaled = spec.a_scale in ("mx", "nvfp4")
    pins = pins | {"tiled_scales": "ab" * scaled}
    plan, call = qgemm.plan(spec, tensors, target, **pins), check_call(spec, tensors)
    assert plan.problem.desc.transposed_operands == options.get("across", "")
    ptx = assert_matches_plan(plan, instruction).ptx
    assert not scaled or "cp.async.ca" not in ptx
    placed = choose_problem(call, plan.target, plan.pins)[1]
    recipes = list(copying_kernels(call, placed, plan.target))
    assert len(recipes) == sum(copy.order == "tiled" for copy in plan.problem.copies)
    for recipe in recipes:
        ptx = binary_for(recipe).ptx.decode()
        assert ptx.count("st.global.v4") == 1 and ".local" not in ptx
