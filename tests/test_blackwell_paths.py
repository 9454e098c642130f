"""The paths that only Blackwell takes: when the planner chooses each, and what it compiles to."""

import pytest
from harness import meta
from scaled import E4M3, scaled_product
from test_compile_blackwell import assert_matches_plan, large

import qgemm
from qgemm import Spec


def planned(formats, mode, target, sizes=None, **pins):
    fields, tensors, *_ = scaled_product(formats, mode, **(sizes or {}))
    return qgemm.plan(Spec(**fields), tensors, target, **pins)


@pytest.mark.parametrize("formats", ["fp8 tensor", "fp8 blocks"])
def test_geforce_multiplies_fp8_with_unit_scales(formats):
    plan = planned(formats, "dense", "rtx5090", tile=(64, 16), split_k=1)
    ptx = assert_matches_plan(plan, str(0x7F7F7F7F)).ptx
    assert ptx.count("mma.sync") == ptx.count("kind::mxf8f6f4.block_scale.scale_vec::1X") > 0


def test_fp8_is_predicted_at_the_rate_of_mxfp8_on_geforce():
    spec, tensors = large(E4M3, "mx", 32)
    pins = {"tile": (128, 128), "schedule": "cooperative", "split_k": 1}
    scaled = qgemm.plan(spec, tensors, "rtx5090", **pins)
    plain = qgemm.plan(Spec(), {name: tensors[name] for name in "ab"}, "rtx5090", **pins)
    assert plain.estimate.limits[0] == scaled.estimate.limits[0]


@pytest.mark.parametrize(
    ("product", "n", "second"),
    [
        (large("e2m1", "nvfp4", 16), 256, 208),
        (large(E4M3, "mx", 32), 256, 240),
        (large("e2m1", "nvfp4", 16), 128, 128),
    ],
)
def test_a_second_accumulator_overlaps_the_first_only_where_it_must(product, n, second):
    config = qgemm.plan(*product, "b200", tile=(256, n)).config
    first, other, a_scales, b_scales = config.tmem
    assert (first.offset, other.offset, a_scales.offset) == (0, second, second + n)
    assert a_scales.offset + a_scales.nbytes == b_scales.offset <= 512 - b_scales.nbytes
    assert config.pipeline["accumulator"].stages == (1 if second < n else 2)


def test_b_has_a_loader_of_its_own_on_sm100_so_that_a_constant_one_need_not_wait():
    tensors = {"a": meta(16, 4096), "b": meta(4096, 4096).mT}
    plan = qgemm.plan(Spec(constant_b=True), tensors, "b200")
    assert plan.config.role["loader"].warps == 2 and plan.sizes.constant_b
