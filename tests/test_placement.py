"""Launches that keep neighbouring tiles in one GPC."""

from itertools import groupby

import pytest
from harness import meta

import qgemm
from qgemm import Spec
from qgemm.backends.common.scheduler.placement import number_by_gpc
from qgemm.planner.config.placement import releases_before_epilogue
from qgemm.planner.cost.grid import Grid
from qgemm.planner.plan import make_plan

PINS = {"tile": (128, 128), "cluster": (1, 1), "schedule": "cooperative", "split_k": 1}


def planned(m, n, k, target="h100", **pins):
    return qgemm.plan(Spec(), {"a": meta(m, k), "b": meta(n, k).mT}, target, **PINS | pins)


@pytest.mark.parametrize("size", range(2, 9))
def test_every_cluster_has_a_number_of_its_own(size):
    for clusters in range(1, 150):
        numbers = [number_by_gpc(cluster, clusters, size) for cluster in range(clusters)]
        assert sorted(numbers) == list(range(clusters))


@pytest.mark.parametrize(
    ("size", "gpcs", "stretches"),
    [
        (4, "345670123456701234567123456712", 8),
        (2, "9ab801234567012345670123456701234567123456712345671234567123456767", 14),
    ],
)
def test_the_clusters_of_a_gpc_get_neighbouring_numbers(size, gpcs, stretches):
    """Each cluster's GPC, as an idle H200 dealt them. The last four stand for single TPCs."""
    order = sorted(range(len(gpcs)), key=lambda cluster: number_by_gpc(cluster, len(gpcs), size))
    assert len(list(groupby(gpcs[cluster] for cluster in order))) == stretches


def test_a_launch_whose_tiles_share_many_loads_is_placed():
    plan = planned(640, 2304, 8192)
    assert plan.is_placed and plan.sizes.placed == 1 and "90 CTAs, placed by GPC" in plan.explain()
    assert qgemm.Plan.from_json(plan.to_json()).sizes == plan.sizes
    assert qgemm.compile(plan).resources.spill_bytes == 0


@pytest.mark.parametrize(
    ("sizes", "pins"),
    [
        ((640, 2304, 1024), {}),
        ((640, 2304, 3072), {"cluster": (2, 1)}),
        ((16, 16384, 16384), {}),
        ((640, 2304, 8192), {"max_sms": 131}),
        ((640, 2304, 8192), {"target": "b200", "max_sms": 132, "schedule": None}),
    ],
    ids=str,
)
def test_short_ones_those_that_stream_b_and_other_gpus_are_not(sizes, pins):
    plan = planned(*sizes, **pins)
    assert plan.sizes.placed == 0 and "placed" not in plan.explain()


def test_small_tiles_that_multicast_a_are_placed_sooner_and_prefetch_nothing():
    pins = {"tile": (104, 64), "schedule": "swapped"}
    placed, other = (planned(400, 2048, 2048, cluster=x, **pins) for x in ((1, 2), (2, 1)))
    assert placed.is_placed and not other.is_placed
    assert placed.sizes.prefetched_stages == 0 < other.sizes.prefetched_stages


def test_one_that_decodes_packed_weights_is_not_placed():
    weight = qgemm.PackedWeight.quantize(meta(14336, 4096), "int4")
    plan = qgemm.plan(Spec(), {"a": meta(256, 4096), "b": weight}, "h100")
    assert plan.estimate.l2_bytes > 4 * plan.estimate.hbm_bytes > 1e8 and not plan.is_placed


@pytest.mark.parametrize(("parts", "together"), [(8, True), (9, False), ("stream", False)])
def test_parts_run_together_only_if_each_has_a_cluster(parts, together):
    assert planned(512, 512, 65536, split_k=parts).sizes.parts_run_together == together


@pytest.mark.parametrize(("cluster", "merges"), [((1, 1), True), ((2, 1), False)])
def test_the_model_counts_that_the_tiles_of_one_part_share_a_gpc(cluster, merges, monkeypatch):
    plan = planned(512, 512, 65536, "h200", split_k=8, cluster=cluster)

    def modelled_us():
        return make_plan(plan.problem, plan.target, plan.pins, plan.candidate).estimate.modelled_us

    counted = modelled_us()
    monkeypatch.setattr(Grid, "separate_parts", lambda *_: 1)
    assert counted < modelled_us() if merges else counted == modelled_us()


def test_only_clusters_that_multicast_b_walk_in_stripes():
    clusters = (2, 1), (1, 2), (1, 1)
    striped = ["stripes of 4" in planned(640, 2304, 8192, cluster=x).explain() for x in clusters]
    assert striped == [True, False, False]


@pytest.mark.parametrize("schedule", ["swapped", "pingpong"])
def test_a_cluster_adds_up_its_parts_before_it_releases_the_next_grid(schedule):
    """A grid that finds SMs still busy is dealt out in another order, which cost up to a third."""
    plan = planned(128, 4096, 14336, tile=(64, 128), cluster_k=2, split_k=2, schedule=schedule)
    ptx = qgemm.compile(plan).ptx
    after_the_mainloop = ptx[ptx.rindex("wgmma.mma_async") :]
    assert plan.is_placed and releases_before_epilogue(plan.config)
    assert after_the_mainloop.rindex("add.f32") < after_the_mainloop.index("launch_dependents")
