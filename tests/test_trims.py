"""One kernel that serves several heights of a swapped tile."""

import re

import pytest
import torch
from harness import meta
from sass import is_serialized

import qgemm
import qgemm.language as ql
from qgemm import Spec
from qgemm.planner.pins import Pins
from qgemm.planner.portfolio import MAX_KERNELS, portfolio_for

TENSORS = {"a": meta(600, 4096), "b": meta(4096, 4096).mT}
SWAPPED = {"swap_ab": True, "cluster": (1, 1), "split_k": 1}


@qgemm.epilogue
def with_column_sums(acc):
    return acc, ql.sum(acc, axis=0)


@qgemm.epilogue
def quantized_down_columns(acc):
    return ql.quantize(acc, "1x128", torch.float8_e4m3fn, axis=0)


def planned(rows, spec=None, tensors=TENSORS, **pins):
    return qgemm.plan(spec or Spec(), tensors, "h100", tile=(rows, 128), **SWAPPED | pins)


def test_four_heights_share_a_kernel_and_keep_their_own_tiles():
    plans = [planned(rows) for rows in (136, 144, 152, 160)]
    assert len({plan.config for plan in plans}) == 1
    assert [plan.tile[0] for plan in plans] == [136, 144, 152, 160]
    assert [plan.tile_limit for plan in plans] == [5 * 32, 5 * 32, 4 * 32, 4 * 32]
    assert plans[2].predicted_us < plans[3].predicted_us
    for plan in plans:
        assert qgemm.Plan.from_json(plan.to_json()) == plan
        assert qgemm.plan(Spec(), TENSORS, "h100", **plan.decisions).candidate == plan.candidate


@pytest.mark.parametrize("tile", [(160, 128), (192, 256)], ids=str)
def test_the_kernel_has_an_instruction_for_each_height(tile):
    kernel = qgemm.compile(qgemm.plan(Spec(), TENSORS, "h100", tile=tile, **SWAPPED))
    assert kernel.resources.spill_bytes == 0
    assert all(f"m64n{tile[0] - trim}k16" in kernel.ptx for trim in (0, 8, 16, 24))


@pytest.mark.parametrize("split", [{"split_k": 2}, {"split_k": 1}, {"cluster_k": 2}], ids=str)
@pytest.mark.parametrize("cluster", [(2, 1), (1, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("tile", [(192, 192), (160, 128), (256, 128)], ids=str)
@pytest.mark.sampled(3)
def test_ptxas_neither_spills_nor_serializes_four_mainloops(tile, cluster, split):
    pins = {"tile": tile, "cluster": cluster, "swap_ab": True} | split
    kernel = qgemm.compile(qgemm.plan(Spec(), TENSORS, "h100", **pins))
    assert kernel.resources.spill_bytes == 0 and not is_serialized(kernel.sass)
    assert kernel.sass.count("R2UR") < 100, "the descriptors have left the uniform registers"


@pytest.mark.parametrize(
    ("tile", "pins", "stages"),
    [
        ((152, 192), {}, "3, and 2 over the output slots"),
        ((184, 192), {}, "3, and 1 over the output slots"),
        ((152, 192), {"split_k": "stream"}, "3"),
        ((152, 192), {"max_sms": 64}, "3"),
        ((152, 192), {"stages": 2}, "2"),
        ((184, 128), {}, "4, and 1 over the output slots"),
        ((152, 128), {"stages": 5}, "5"),
    ],
)
def test_one_wave_of_a_tile_with_few_stages_gets_more(tile, pins, stages):
    plan = qgemm.plan(Spec(out_dtype=torch.float32), TENSORS, "h100", tile=tile, **SWAPPED | pins)
    assert re.search(f"stages +{stages}\n", plan.explain())
    config, slots = plan.config, plan.config.region["output slots"]
    staged = (config.stages + config.extra_stages) * sum(x.stage_bytes for x in config.loads)
    assert staged <= slots.offset + slots.nbytes


@pytest.mark.parametrize(
    ("tile", "pins", "stages", "slots"),
    [
        ((184, 128), {}, 5, 6),
        ((184, 128), {"stages": 4}, 4, 8),
        ((184, 192), {}, 4, 5),
        ((152, 256), {}, 4, 2),
        ((216, 128), {}, 4, 8),  # a fifth stage would leave one slot
        ((152, 128), {}, 5, 8),  # a sixth gains nothing
    ],
)
def test_a_bare_product_trades_output_slots_for_a_stage(tile, pins, stages, slots):
    plan = qgemm.plan(Spec(), TENSORS, "h100", tile=tile, **SWAPPED | pins)
    assert (plan.stages, plan.config.output_slots) == (stages, slots)
    assert plan.config.output_bytes == 16 * tile[1] * 2 and plan.smem_bytes <= 232_448


@pytest.mark.parametrize("rows", [72, 152])
def test_tma_stores_half_a_strip(rows):
    plan = planned(rows)
    assert plan.config.has_half_strips and "st.global" not in qgemm.compile(plan).ptx


def test_only_a_bare_product_takes_a_tile_too_large_for_strips():
    pins = {"tile": (144, 256), "swap_ab": True}
    assert qgemm.plan(Spec(), TENSORS, "h100", **pins).config.stores_transposed
    with pytest.raises(qgemm.PlanError, match="accumulator registers"):
        qgemm.plan(Spec(out_dtype=torch.float32), TENSORS, "h100", **pins)


@pytest.mark.parametrize(
    ("rows", "spec", "portions"),
    [(64, None, 1), (72, None, 5), (256, None, 8), (128, Spec(epilogue=quantized_down_columns), 1)],
)
def test_a_large_split_tile_has_a_portion_for_each_warp_that_finishes_it(rows, spec, portions):
    assert planned(rows, spec, split_k=4).config.portions == portions


def test_stages_that_fit_only_the_shorter_tile_get_a_kernel_of_its_own():
    spec = Spec(out_dtype=torch.float32)
    assert planned(168, spec).stages == 4
    plan = planned(168, spec, stages=5)
    assert (plan.stages, plan.trim, plan.config.tile[0]) == (5, 0, 168)


@pytest.mark.parametrize(
    ("spec", "rows", "cause"),
    [
        (Spec(epilogue=with_column_sums), 120, "whole strips of 16 rows"),
        (Spec(epilogue=quantized_down_columns), 112, "quantising down columns"),
    ],
)
def test_a_trim_makes_no_illegal_height_legal(spec, rows, cause):
    assert planned(128, spec).tile[0] == 128
    with pytest.raises(qgemm.PlanError, match=cause):
        planned(rows, spec)


def test_a_column_major_result_is_trimmed_only_by_whole_strips():
    assert [planned(rows, Spec(out_layout="col")).trim for rows in (112, 120)] == [16, 0]


def test_a_portfolio_counts_kernels_and_not_heights():
    plan = qgemm.plan(Spec(), TENSORS, "h100")
    portfolio = portfolio_for(plan.problem, plan.target, Pins())
    assert len(portfolio.configs) <= MAX_KERNELS < len(portfolio.entries)


def test_a_kernel_that_splits_k_is_trimmed_too():
    plan = qgemm.plan(Spec(), {"a": meta(400, 77056), "b": meta(640, 77056).mT}, "h200")
    assert plan.split_k > 1 and plan.trim > 0
    assert qgemm.Plan.from_json(plan.to_json()).sizes == plan.sizes


def test_three_warpgroups_refuse_what_they_cannot_take():
    weights = TENSORS | {"b": meta(4096, 4096, dtype=torch.int8).mT}
    with pytest.raises(qgemm.PlanError, match="n = 192 needs"):
        qgemm.plan(Spec(), weights, "h100", tile=(128, 192), swap_ab=True)
