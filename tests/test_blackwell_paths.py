"""The paths that only Blackwell takes: when the planner chooses each, and what it compiles to."""

import re
from itertools import accumulate

import pytest
import torch
from harness import meta
from scaled import E4M3, scaled_product
from test_compile_blackwell import assert_matches_plan, large

import qgemm
from qgemm import PlanError, Spec
from qgemm.backends.sm100 import descriptors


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


def decoding(rows=16, n=4096, k=14336):
    """An MXFP4 weight."""
    b, b_scale = (meta(n, k // each, dtype=torch.uint8).mT for each in (2, 32))
    return Spec(b_dtype="e2m1", b_scale="mx"), {"a": meta(rows, k), "b": b, "b_scale": b_scale}


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        ("b200", ("tcgen05.st.sync.aligned.16x128b.x8", "tcgen05.wait::st", "st.async")),
        ("rtx5090", ("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32",)),
    ],
)
def test_few_rows_by_narrow_weights_swap_and_decode_in_registers(target, instructions):
    plan = qgemm.plan(*decoding(), target)
    assert plan.swap_ab and plan.tile[0] == 16 and "widener" not in plan.config.role
    assert qgemm.Plan.from_json(plan.to_json()) == plan
    ptx = assert_matches_plan(plan, *instructions).ptx
    from_tensor_memory = re.findall(r"tcgen05\.mma\S+ \[%r\d+\], \[%r\d+\], %rd", ptx)
    assert len(from_tensor_memory) == (target == "b200") * plan.tile[2] // 16


@pytest.mark.parametrize("rows", range(16, 129, 16))
def test_decoded_weights_lie_beside_the_accumulators(rows):
    plan = qgemm.plan(*decoding(), "b200", tile=(rows, 128), swap_ab=True)
    regions = plan.config.tmem
    assert [region.nbytes for region in regions] == [rows, rows, *[plan.tile[2] // 2] * 2]
    ends = list(accumulate(region.nbytes for region in regions))
    assert [region.offset for region in regions] == [0, *ends[:-1]] and ends[-1] <= 512


def test_a_swapped_instruction_takes_its_rows_from_b():
    config = planned("mxfp8 by mxfp4", "dense", "b200", tile=(48, 128), swap_ab=True).config
    bits = descriptors.instruction(config)
    assert (bits >> 7 & 7, bits >> 10 & 7) == (5, 0)  # e2m1, and then e4m3
    assert (bits >> 27 & 3) << 7 == 128 and (bits >> 17 & 63) << 3 == 48


@pytest.mark.parametrize(
    ("formats", "mode", "pins", "reason"),
    [
        ("bf16 by fp8 blocks", "dense", {}, "takes no blocks of 128 scales"),
        ("bf16", "k", {}, "neither symmetric=True nor varlen='k'"),
        ("bf16", "dense", {"cluster": (1, 2)}, r"need cluster=\(1, 1\)"),
    ],
)
def test_what_a_swapped_tile_refuses(formats, mode, pins, reason):
    with pytest.raises(PlanError, match=reason):
        planned(formats, mode, "b200", swap_ab=True, **pins)
