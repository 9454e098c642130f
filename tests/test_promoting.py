"""Hopper's promoting mainloops, whose speed depends on the order that ptxas leaves them in."""

import pytest
import torch
from harness import meta
from sass import is_serialized, promoting_loop

import qgemm
from qgemm import Spec


def planned(tile, b_scale="128x128", dtype=torch.float8_e4m3fn, **pins):
    a, b = (meta(4096, 4096, dtype=dtype) for _ in "ab")
    columns = 32 if b_scale == "128x128" else 4096
    scales = meta(4096, 32, dtype=torch.float32), meta(32, columns, dtype=torch.float32)
    tensors = {"a": a, "b": b.mT, "a_scale": scales[0], "b_scale": scales[1]}
    spec = Spec(a_scale="1x128", b_scale=b_scale)
    return qgemm.plan(spec, tensors, "h100", tile=tile, **{"schedule": "cooperative"} | pins)


def test_other_tiles_shallower_stages_and_scales_for_each_column_keep_their_fetcher():
    roles = planned((128, 256)).config.role
    assert "fetcher" not in roles and roles["consumer"].duty.startswith("loads scales")
    for plan in [
        planned((256, 128)),
        planned((128, 256), dtype=torch.bfloat16),
        planned((128, 256), "1x128"),
    ]:
        assert "fetcher" in plan.config.role


@pytest.mark.parametrize("split_k", [1, 2])
def test_no_factor_waits_for_the_next_stages_loads(split_k):
    kernel = qgemm.compile(planned((128, 256), cluster=(2, 1), split_k=split_k))
    loop = promoting_loop(kernel.sass)
    assert loop.count("LDG") == 4 and "FMUL" not in loop[loop.index("LDG") :]
    assert "R2UR" not in loop, "moving a scale to a uniform register waits for its load"
    assert kernel.resources.spill_bytes == 0


@pytest.mark.parametrize("cluster", [(1, 1), (1, 2)], ids=str)
def test_three_warpgroups_issue_a_stage_before_they_load_its_scales(cluster):
    plan = planned((192, 128), schedule="cooperative", cluster=cluster, split_k=1)
    order = [x for x in promoting_loop(qgemm.compile(plan).sass) if x in ("QGMMA", "LDS")]
    assert order[:5] == [*["QGMMA"] * 4, "LDS"]


@pytest.mark.parametrize(
    ("tile", "schedule", "waits_ahead", "double_buffers"),
    [
        ((64, 128), "pingpong", True, True),
        ((128, 128), "cooperative", True, True),
        ((16, 64), "swapped", True, True),
        ((128, 144), "cooperative", True, False),
        ((128, 64), "pingpong", True, False),
        ((192, 64), "cooperative", False, False),
    ],
)
def test_what_a_tile_hides_behind_its_wgmmas(tile, schedule, waits_ahead, double_buffers):
    config = planned(tile, schedule=schedule).config
    assert (config.waits_a_stage_ahead, config.double_buffers_sums) == (waits_ahead, double_buffers)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.bfloat16], ids=str)
@pytest.mark.parametrize("b_scale", ["128x128", "1x128"])
@pytest.mark.sampled(2)
def test_ptxas_neither_spills_nor_serializes_two_sets_of_sums(b_scale, dtype):
    plan = planned((128, 128), b_scale, dtype, cluster=(2, 1), split_k=2, cluster_k=1)
    kernel = qgemm.compile(plan)
    assert plan.config.double_buffers_sums
    assert kernel.resources.spill_bytes == 0 and not is_serialized(kernel.sass)
