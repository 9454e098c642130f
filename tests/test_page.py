import re
from html.parser import HTMLParser

import pytest
import torch
from harness import meta

import qgemm
from qgemm import Spec
from qgemm.cli import main
from qgemm.planner.report.page import render, roofline, tiles
from qgemm.planner.target import TARGETS

SQUARE = {"a": meta(4096, 4096), "b": meta(4096, 4096)}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_shows_every_target(tmp_path):
    command, path = "plan --m 999 --n 512 --k 256 --target all --html", tmp_path / "plan.html"
    assert main([*command.split(), str(path)]) == 0
    page = Page(path.read_text(encoding="utf-8"))
    assert not page.tags & {"script", "link", "img"} and "url(" not in page.text
    assert not {"src", "href"} & {name for name, _ in page.attributes}
    assert all(f"on {target} (" in page.text for target in TARGETS)
    for heading in ("Warp roles and barriers", "Order of tiles", "Roofline", "Best candidates"):
        assert page.text.count(heading) == len(TARGETS)


def test_a_notebook_shows_the_rings_and_tensor_memory():
    plan = qgemm.plan(Spec(), SQUARE, "b200")
    text = Page(plan._repr_html_()).text
    assert all(f"{ring.name}: {ring.stages} slot" in text for ring in plan.config.pipelines)
    assert "Tensor memory" in text and "of 512 columns" in text


def test_users_text_stays_text():
    def function(acc):
        return acc

    function.__name__ = "</pre><script>alert(1)</script>{{ 6 * 7 }}"
    page = Page(render(qgemm.plan(Spec(epilogue=qgemm.epilogue(function)), SQUARE)))
    assert "script" not in page.tags and function.__name__ in page.text


@pytest.mark.parametrize(
    ("spec", "tensors"),
    [
        (Spec(), {"a": meta(0, 64), "b": meta(64, 64)}),
        (Spec(), {"a": meta(1, 0), "b": meta(0, 1)}),
        (Spec(), {"a": meta(2**20, 64), "b": meta(64, 2**20)}),
        (
            Spec(varlen="m"),
            {"a": meta(9, 8), "b": meta(0, 8, 8), "offs": meta(0, dtype=torch.int32)},
        ),
    ],
    ids=["no rows", "no k", "huge", "no groups"],
)
def test_extreme_products_make_small_sound_pages(spec, tensors):
    html = render(qgemm.plan(spec, tensors))
    assert len(html) < 400_000
    assert not [value for _, value in Page(html).attributes if re.search("nan|inf", value or "")]


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_tiles_drawn_are_those_launched(symmetric):
    plan = qgemm.plan(Spec(symmetric=symmetric), SQUARE, tile=(128, 128), cluster=(2, 1))
    corners = list(tiles.corners(plan))
    assert len(set(corners)) == len(corners) == plan.estimate.tiles
    assert all(column < row + 256 for row, column in corners) == symmetric


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("m", [1, 4096])
def test_no_prediction_is_above_the_roof(m, target):
    roof = roofline.roofline(qgemm.plan(Spec(), SQUARE | {"a": meta(m, 4096)}, target))
    assert 0.2 * roof.ceiling < roof.rate <= roof.ceiling
    assert (roof.ceiling == roof.peak) == (m > 1)
