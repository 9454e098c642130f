"""Loaders that ask for stages no faster than the tensor cores take them."""

import pytest
import torch
from harness import meta
from test_placement import planned

import qgemm
from qgemm import Spec
from qgemm.planner.config.pacing import is_paced
from qgemm.planner.cost import tensor_rate


def paced_operands(plan):
    return "".join(load.name for load in plan.config.loads if is_paced(plan.config, load))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("tile", [(128, 80), (128, 256), (96, 128), (128, 192)], ids=str)
def test_the_interval_is_just_under_the_tensor_cores_time_for_a_stage(tile, dtype):
    a, b = (meta(4096, 4096).to(dtype) for _ in "ab")
    plan = qgemm.plan(Spec(), {"a": a, "b": b.mT}, "h100", tile=tile, split_k=1)
    m, n, k = plan.tile
    cycles = m * n * k * dtype.itemsize / tensor_rate(plan.problem.desc, plan.target)
    assert 0.95 * cycles < plan.sizes.load_interval < cycles
    assert f"a stage every {plan.sizes.load_interval} cycles" in plan.explain()


def test_a_trim_shortens_it():
    whole, trimmed = (planned(640, 2304, 8192, tile=(m, 128), schedule=None) for m in (160, 136))
    assert whole.config == trimmed.config
    assert (whole.sizes.load_interval, trimmed.sizes.load_interval) == (620, 527)


@pytest.mark.parametrize(
    "pins",
    [{"tile": (128, 64)}, {"target": "b200", "schedule": None}, {"target": "rtx5090"}],
    ids=str,
)
def test_small_tiles_and_blackwell_are_not_paced(pins):
    plan = planned(640, 2304, 8192, **pins)
    assert not paced_operands(plan) and plan.sizes.load_interval == 0
    assert "paced" not in plan.explain()


def test_a_loader_with_many_boxes_is_not_paced():
    tensors = {"a": meta(4096, 4096), "b": meta(4096, 4096)}
    plans = (
        qgemm.plan(Spec(), tensors, "h100", tile=(128, n), cluster=(1, 1), swap_ab=False)
        for n in (112, 128)
    )
    assert list(map(paced_operands, plans)) == ["a", "ab"]


def test_a_paced_kernel_reads_the_clock_and_records_nothing():
    kernel = qgemm.compile(planned(640, 2304, 8192))
    assert "%clock" in kernel.ptx and "%globaltimer" not in kernel.ptx
    assert kernel.resources.spill_bytes == 0
