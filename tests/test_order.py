"""The schedulers' tile orders, run on Python integers."""

import pytest

from qgemm.backends.common.scheduler.raster import lower_triangle, serpentine, triangular


@pytest.mark.parametrize("band", [1, 3, 8, 1000])
def test_every_tile_is_visited_once(band):
    for down in range(1, 20):
        for across in (1, 2, 7):
            visited = [serpentine(i, down, across, band) for i in range(down * across)]
            assert sorted(visited) == [(r, c) for r in range(down) for c in range(across)]
        visited = [lower_triangle(i, down, band) for i in range(triangular(down))]
        assert sorted(visited) == [(r, c) for r in range(down) for c in range(r + 1)]


def test_bands_turn_round():
    assert [serpentine(i, 3, 2, 2) for i in range(6)] == [
        (0, 0),
        (1, 0),
        (0, 1),
        (1, 1),
        (2, 1),
        (2, 0),
    ]
