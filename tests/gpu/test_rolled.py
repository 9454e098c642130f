"""Long epilogues, which are one loop over a warp's sub-tiles."""

from dataclasses import replace

import pytest
import torch
from groups import GROUPINGS, ragged_m
from harness import check, operands, rand

import qgemm
import qgemm.language as ql
from qgemm import Spec

pytestmark = [pytest.mark.gpu, pytest.mark.own_backend]

PINS = [
    {"tile": (128, 128), "schedule": "pingpong"},
    {"tile": (192, 64), "schedule": "pingpong"},
    {"tile": (128, 256), "schedule": "cooperative"},
    {"tile": (152, 128), "schedule": "swapped"},
]


@qgemm.epilogue
def activated(acc, bias: ql.PerColumn, weight: ql.PerRow):
    return ql.gelu(acc + bias) * weight + ql.column_index() * 0.01


@qgemm.epilogue
def with_its_best(acc):
    return ql.tanh(acc), ql.logsumexp(acc, axis=1), ql.max(acc, axis=1)


@qgemm.epilogue
def gated_and_summed(acc):
    gate, up = ql.split_halves(acc)
    y = ql.gelu(gate) * up
    return y, ql.sum(y, axis=0)


def product(name):
    tensors = operands(600, 680, 200)
    if name == "activated":
        return Spec(epilogue=activated), tensors | {"bias": rand(680), "weight": rand(600)}
    return Spec(epilogue=with_its_best), tensors


@pytest.mark.parametrize("pins", PINS, ids=str)
@pytest.mark.parametrize("name", ["activated", "reduced"])
def test_each_turn_takes_its_own_sums(name, pins):
    spec, tensors = product(name)
    pins = pins | {"cluster": (1, 1), "split_k": 1, "max_sms": 4}
    assert qgemm.plan(spec, tensors, **pins).config.rolls_epilogue
    check(spec, tensors, **pins)


def test_halves_and_reductions_of_ragged_rows():
    tensors = ragged_m(GROUPINGS[1], n=512)
    spec, pins = (
        Spec(varlen="m", epilogue=gated_and_summed),
        {"tile": (128, 192), "schedule": "cooperative"},
    )
    assert qgemm.plan(spec, tensors, **pins).config.rolls_epilogue
    check(spec, tensors, **pins)


@pytest.mark.runtime
@pytest.mark.parametrize("name", ["activated", "reduced"])
def test_the_loop_changes_no_bit(name):
    spec, tensors = product(name)
    rolled = qgemm.plan(spec, tensors, **PINS[0])
    unrolled = replace(rolled, config=replace(rolled.config, rolls_epilogue=False))
    results = (qgemm.matmul(spec, tensors, plan=plan) for plan in (rolled, unrolled))
    torch.testing.assert_close(*results, rtol=0, atol=0)
