"""The height of the bands in which a launch visits its tiles."""

import random

import pytest
from harness import meta
from test_placement import PINS, planned

import qgemm
from qgemm import Spec
from qgemm.backends.common.scheduler.raster import serpentine


def tiled(down, across, tile=PINS["tile"], **pins):
    return planned(down * tile[0], across * tile[1], 8192, tile=tile, **pins)


def busiest_gpc(down, across, band):
    """The tiles of A and of B that it loads, if GPCs take runs of 16."""
    tiles = [serpentine(i, down, across, band) for i in range(down * across)]
    runs = [zip(*tiles[first : first + 16], strict=True) for first in range(0, len(tiles), 16)]
    return max(len(set(rows)) + len(set(columns)) for rows, columns in runs)


@pytest.mark.parametrize(("down", "band"), [(11, 11), (12, 6), (13, 7), (23, 8), (64, 11)])
def test_the_bands_of_several_waves_are_about_equal(down, band):
    assert tiled(down, 64).swizzle == band


@pytest.mark.parametrize("target", ["h100", "b200", "rtx5090"])
def test_the_last_band_lacks_less_than_a_row_for_each_band(target):
    for down in random.Random(0).sample(range(1, 200), 30):
        band = tiled(down, 256, target=target).swizzle
        assert -down % band < -(-down // band)


@pytest.mark.parametrize(("down", "across"), [(11, 12), (16, 8), (15, 8), (32, 4), (8, 16)])
def test_a_single_wave_of_lone_tiles_gives_each_gpc_about_a_square(down, across):
    plan = tiled(down, across)
    assert plan.swizzle == 4
    assert busiest_gpc(down, across, 4) < busiest_gpc(down, across, min(down, 11))
    assert plan.estimate.hbm_bytes == tiled(down, across, swizzle=down).estimate.hbm_bytes


@pytest.mark.parametrize(
    ("down", "across", "pins"),
    [
        (5, 24, {}),
        (9, 14, {}),
        (6, 20, {"tile": (128, 256)}),
        (11, 12, {"cluster": (1, 2)}),
        (11, 12, {"target": "b200"}),
    ],
    ids=str,
)
def test_a_thin_last_band_wide_tiles_clusters_and_other_gpus_keep_one_band(down, across, pins):
    assert tiled(down, across, **pins).swizzle == down


def test_a_batch_of_such_matrices_is_no_single_wave():
    a, b = meta(3, 11 * 128, 8192), meta(3, 12 * 128, 8192).mT
    assert qgemm.plan(Spec(), {"a": a, "b": b}, "h100", **PINS).swizzle == 11


def test_a_single_wave_reads_a_large_b_once_in_any_order():
    a, b = meta(1024, 32768), meta(2048, 32768).mT
    plan = qgemm.plan(Spec(), {"a": a, "b": b}, "h100", swizzle=2, **PINS)
    assert plan.estimate.hbm_bytes == a.nbytes + b.nbytes + 2 * 1024 * 2048
