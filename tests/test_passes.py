"""What the one-pass kernels are launched with, recorded in place of a GPU."""

import pytest
import torch

from qgemm import compat
from qgemm.planner.target import TARGETS
from qgemm.runtime import passes
from qgemm.values import BoundedCache


@pytest.fixture
def launched(monkeypatch):
    """The recipes that were looked up, and each launch's recipe, pointers and views."""
    recipes, launches = [], []

    def launcher_for(recipe):
        recipes.append(recipe)
        return lambda pointers, views, stream: launches.append((recipe, pointers, views))

    monkeypatch.setattr(passes, "_prepared", BoundedCache())
    monkeypatch.setattr(passes, "launcher_for", launcher_for)
    monkeypatch.setattr(passes, "target_of", lambda index: TARGETS["h100"])
    monkeypatch.setattr(compat, "current_device", lambda: None)
    monkeypatch.setattr(compat, "current_stream", lambda index: 0)
    return recipes, launches


def test_a_repeated_pass_is_prepared_once_and_takes_new_addresses(launched):
    recipes, launches = launched
    pairs = [(torch.empty(6, 8), torch.empty(3, 8)) for _ in range(2)]
    for y, out in pairs:
        passes.run_pass("combine", 2, {"y": y, "weights": None, "out": out})
    views = [6, 8, 8, 1, 1, 0, 1, 3, 8, 8, 1, 1, 0, 1]
    assert len(recipes) == 1
    assert launches == [(recipes[0], [y.data_ptr(), out.data_ptr()], views) for y, out in pairs]


def test_another_alignment_stride_or_dtype_is_another_launch(launched):
    recipes, memory = launched[0], torch.empty(100)
    y = memory[:48].view(6, 8)
    for each in (y, memory[1:49].view(6, 8), memory[:48].view(8, 6).T, y.half()):
        passes.run_pass("combine", 2, {"y": each}, vectors=("row",))
    assert [(x.dtype, x.order, x.aligned) for recipe in recipes for x in recipe.storages] == [
        ("float32", "row", True), ("float32", "row", False), ("float32", "strided", False),
        ("float16", "row", True),
    ]  # fmt: skip


def test_batches_that_need_a_copy_get_one_at_every_call(launched):
    x = torch.empty(2, 3, 4, 8).transpose(0, 1)
    for _ in range(2):
        passes.run_pass("quantize", None, {"x": x})
    assert [pointers != [x.data_ptr()] for _, pointers, _ in launched[1]] == [True, True]
