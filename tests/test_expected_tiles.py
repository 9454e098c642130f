"""What the cost model expects of ragged rows, beside routings that are drawn."""

import numpy as np
import pytest
import torch
from harness import meta

import qgemm
from qgemm import Spec
from qgemm.planner.cost.routing import busy_groups, evenly_routed, mean_waves, tiles_down


def heights(groups, rows):
    """Of each group, in many routings."""
    return np.random.default_rng(0).multinomial(rows, np.full(groups, 1 / groups), 2000)


@pytest.mark.parametrize("rows", [20, 100, 128, 140, 221, 256, 1536])
@pytest.mark.parametrize("span", [64, 128, 200])
def test_the_tiles_of_an_even_routing(rows, span):
    drawn = np.ceil(heights(64, 64 * rows) / span).mean()
    assert evenly_routed(rows, span) == pytest.approx(drawn, abs=0.07)


@pytest.mark.parametrize(("groups", "rows"), [(128, 8), (128, 128), (32, 32), (8, 4096)])
def test_the_groups_that_get_any_rows(groups, rows):
    drawn = np.count_nonzero(heights(groups, rows), axis=1).mean()
    assert busy_groups(groups, rows) == pytest.approx(drawn, abs=1)


@pytest.mark.parametrize(("tiles", "waves"), [(1, 1), (132, 1), (133, 2), (264, 2), (265, 3)])
def test_a_certain_number_of_tiles_takes_whole_waves(tiles, waves):
    assert mean_waves(np.array(tiles), np.array(0), np.array(132)) == pytest.approx(waves)


def test_a_wave_that_is_just_full_is_as_likely_to_spill_as_not():
    waves = mean_waves(np.array([100, 132, 164]), np.array(10), np.array(132))
    assert waves == pytest.approx([1, 1.5, 2], abs=0.02)


def test_a_group_that_one_tile_is_sure_to_hold_has_no_deviation():
    assert tiles_down(8, 128, np.array(128), most=np.array(1)) == (1, 0)


@pytest.mark.parametrize("target", ["h100", "b200"])
def test_the_weights_of_idle_experts_are_not_counted(target):
    tensors = {"a": meta(128, 2048), "b": meta(128, 1536, 2048).mT}
    tensors["cu_seqlens"] = meta(129, dtype=torch.int32)
    read = qgemm.plan(Spec(varlen="m"), tensors, target).estimate.hbm_bytes
    busy = np.count_nonzero(heights(128, 128), axis=1).mean()
    assert read == pytest.approx(busy * 1536 * 2048 * 2, rel=0.02)


def test_decoding_4_bit_experts_keeps_its_wide_tiles():
    """On an H200, a tile 64 wide takes 24.3 us, and one 256 wide 19.6."""
    weights = qgemm.PackedWeight.quantize(meta(128, 2048, 768), "int4")
    tensors = {"a": meta(64, 768), "b": weights, "cu_seqlens": meta(129, dtype=torch.int32)}
    assert qgemm.plan(Spec(varlen="m"), tensors, "h200").tile[1] > 64
