"""A program written against a release keeps working: its names, parameters and flags remain."""

import json

import pytest
from golden.surface import breaks, surface
from test_golden import RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_nothing_public_was_removed_or_changed(release):
    released = json.loads((release / "surface.json").read_text())
    assert {"qgemm.matmul()", "qgemm::matmul", "$ qgemm cache build"} <= released.keys()
    assert list(breaks(released, surface())) == []


@pytest.mark.parametrize(
    ("members", "broken"),
    [
        ({"x": "0, required", "y": "1 = 2", "z": "2 = None"}, False),
        ({"x": "0 = None", "y": "1 = 2"}, False),
        ({"x": "0, required"}, True),
        ({"x": "0, required", "y": "1 = 3"}, True),
        ({"x": "0, required", "z": "1 = None", "y": "2 = 2"}, True),
        ({"x": "0, required", "y": "1 = 2", "z": "keyword, required"}, True),
        (None, True),
    ],
)
def test_only_optional_additions_pass(members, broken):
    released = {"f()": {"x": "0, required", "y": "1 = 2"}}
    assert any(breaks(released, {"f()": members} if members else {})) == broken
