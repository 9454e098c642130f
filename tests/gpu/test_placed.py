"""Launches that number their clusters by GPC, and release their dependents as they end."""

from itertools import pairwise

import pytest
import torch
from harness import assert_close, check, operands

import qgemm
from qgemm import Spec
from qgemm.testing.repeat import Neighbour, Repeater

pytestmark = [pytest.mark.gpu, pytest.mark.own_backend]


@pytest.mark.parametrize(
    "pins",
    [
        {"cluster": (1, 1), "split_k": 5},
        {"cluster": (2, 1), "split_k": 2},
        {"cluster": (1, 2), "split_k": "stream"},
        {"cluster": (2, 1), "split_k": 1, "scheduler": "dynamic"},
        {"cluster": (1, 4), "split_k": 1, "tile": (64, 64), "schedule": "pingpong"},
        {"cluster": (1, 1), "cluster_k": 3},
        {"cluster": (1, 1), "cluster_k": 2, "tile": (64, 128), "schedule": "swapped"},
    ],
    ids=str,
)
def test_any_number_of_clusters_covers_the_result(pins):
    pins = {"tile": (128, 128), "schedule": "cooperative"} | pins
    for m, n, k in [(250, 1288, 32000), (500, 1400, 16000), (1100, 2568, 4000)]:
        tensors = operands(m, n, k)
        assert qgemm.plan(Spec(), tensors, **pins).is_placed
        check(Spec(), tensors, **pins)


@pytest.mark.runtime
@pytest.mark.parametrize(
    "pins", [{"cluster": (1, 1), "split_k": 2}, {"cluster": (2, 1), "split_k": 1}], ids=str
)
def test_placing_changes_no_bit(pins):
    tensors = operands(500, 1400, 16000)
    pins = {"tile": (128, 128), "schedule": "cooperative"} | pins
    placed, other = (qgemm.plan(Spec(), tensors, max_sms=sms, **pins) for sms in (None, 131))
    assert placed.is_placed and not other.is_placed and placed.config == other.config
    assert torch.equal(*(qgemm.matmul(Spec(), tensors, plan=plan) for plan in (placed, other)))


@pytest.mark.runtime
def test_a_chain_waits_for_each_result_also_on_a_busy_gpu():
    tensors = operands(640, 4096, 4096)
    x, b = tensors["a"], tensors["b"]
    ways = [{"cluster": (1, 1)}, {"cluster": (1, 2)}, {"split_k": 3}, {"max_sms": 100}]
    plans = [qgemm.plan(Spec(), tensors, tile=(128, 128), **pins) for pins in ways]
    assert [plan.is_placed for plan in plans] == [True, True, True, False]

    def chain():
        results = [x]
        for plan in plans * 2:
            results.append(qgemm.matmul(Spec(), a=results[-1], b=b, plan=plan))
        return results[1:]

    repeater = Repeater(chain, ())
    assert repeater.changes(100) == 0 and repeater.changes(300, Neighbour().stay_busy) == 0
    for before, after in pairwise(chain()):
        assert_close(after, before.double() @ b.double())
