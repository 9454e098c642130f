"""Launches that give the tiles of each part of K to one GPC."""

import pytest
from harness import meta

import qgemm
from qgemm import Spec
from qgemm.backends.common.scheduler.placement import own_place

PINS = {"tile": (128, 128), "cluster": (1, 1), "schedule": "cooperative", "split_k": 8}
# Some of the sets of SMs that shared clusters on an H200.
GPCS = [
    (0, 1, 16, 17, 32, 33, 48, 49),
    (2, 3, 18, 19, 34, 35, 50, 51, 64, 65, 78, 79, 92, 93, 106, 107),
    (10, 11, 26, 27, 42, 43, 58, 59, 72, 73, 86, 87, 100, 101, 114, 115),
    (14, 15, 30, 31, 46, 47, 62, 63, 76, 77, 90, 91, 104, 105, 118, 119),
]


def planned(m, n, k, target="h100", **pins):
    return qgemm.plan(Spec(), {"a": meta(m, k), "b": meta(n, k).mT}, target, **pins)


def test_each_sm_has_a_place_of_its_own_beside_those_of_its_gpc():
    assert sorted(map(own_place, range(132))) == list(range(132))
    assert [{own_place(sm) // 16 for sm in gpc} for gpc in GPCS] == [{0}, {1}, {5}, {7}]
    assert all(0 <= own_place(sm) < 132 for sm in range(132, 256))


def test_many_long_parts_are_placed_and_launch_a_cta_for_every_sm():
    plan = planned(512, 512, 65536, **PINS)
    assert (plan.is_placed, plan.work_ids, plan.clusters) == (True, 128, 132)
    assert "8 parts each, placed by GPC" in plan.explain()
    assert qgemm.Plan.from_json(plan.to_json()).sizes == plan.sizes
    assert qgemm.compile(plan).resources.spill_bytes == 0


@pytest.mark.parametrize(
    ("sizes", "pins"),
    [
        ((512, 512, 16384), {}),
        ((128, 2048, 65536), {}),
        ((640, 512, 65536), {}),
        ((512, 512, 65536), {"max_sms": 131}),
        ((512, 512, 65536), {"cluster": (2, 1)}),
        ((512, 512, 65536), {"split_k": "stream"}),
        ((512, 512, 65536), {"scheduler": "dynamic"}),
        ((512, 512, 65536), {"target": "b200", "max_sms": 132, "schedule": None}),
    ],
    ids=str,
)
def test_other_launches_are_not(sizes, pins):
    plan = planned(*sizes, **PINS | pins)
    assert not plan.is_placed and plan.clusters <= plan.work_ids


def test_the_model_knows_that_placed_requests_merge():
    placed, dealt = (planned(512, 512, 65536, **PINS, max_sms=sms) for sms in (132, 131))
    assert placed.estimate.modelled_us < 0.95 * dealt.estimate.modelled_us
