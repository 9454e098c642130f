"""Which operands are transposed, by the pass or within the kernel."""

import numpy as np
import pytest
import torch
from harness import meta
from strided import TRANSPOSED_SOURCES

import qgemm
from qgemm import Spec
from qgemm.backends.common.smem import block_offset
from qgemm.backends.sm90.transposing_wgmma import word_offsets
from qgemm.frontend.call import check_call
from qgemm.planner.target import TARGETS
from qgemm.runtime import tuned
from qgemm.runtime.cache import binary_for
from qgemm.runtime.problems import fit_plan
from qgemm.runtime.transpose import plan_transposition


def copy_of_b(b, target="h100"):
    a = b.new_empty((2, 3, 8, b.shape[-2])).fill_(0)
    return qgemm.plan(Spec(), {"a": a, "b": b}, target).problem.copies[-1]


@pytest.mark.parametrize("layout", TRANSPOSED_SOURCES)
def test_only_aligned_sources_are_read_in_vectors(layout):
    x = TRANSPOSED_SOURCES[layout](lambda *shape: torch.zeros(shape, dtype=torch.int8))
    planned = plan_transposition(copy_of_b(x), x, TARGETS["h100"])
    assert planned.recipe.storages[0].aligned == (layout not in ("odd", "offset", "strided"))


def test_a_copy_that_keeps_its_layout_is_left_to_torch():
    b = torch.empty(64, 33).mT
    assert plan_transposition(copy_of_b(b), b, TARGETS["h100"]) is None


@pytest.mark.parametrize("order", ["row", "col"])
def test_an_output_is_copied_in_its_own_layout(order):
    out = torch.empty(3, 2, 64, 64, dtype=torch.bfloat16).transpose(0, 1)
    tensors = {"a": out.contiguous(), "b": out.contiguous()}
    plan = qgemm.plan(Spec(), tensors | {"out": out if order == "row" else out.mT})
    assert [copy.order for copy in plan.problem.copies] == [order]


def test_its_kernel_releases_and_then_waits_before_any_access():
    b = torch.empty(64, 64, dtype=torch.int8)
    ptx = binary_for(plan_transposition(copy_of_b(b), b, TARGETS["h100"]).recipe).ptx.decode()
    steps = "griddepcontrol.launch_dependents", "griddepcontrol.wait", "ld.global.v4", "st.global"
    assert sorted(steps, key=ptx.index) == list(steps)


def fp32(a_order, b_order, m=256, n=512, k=128):
    a, b = meta(m, k, dtype=torch.float32), meta(k, n, dtype=torch.float32)
    ordered = {"row": lambda x: x, "col": lambda x: x.mT.contiguous().mT}
    return {"a": ordered[a_order](a), "b": ordered[b_order](b)}


@pytest.mark.parametrize(
    ("tensors", "options", "transposed", "copied"),
    [
        (fp32("row", "row"), {}, "b", ""),
        (fp32("col", "col"), {}, "a", ""),
        (fp32("col", "row"), {}, "b", "a"),
        (fp32("col", "row", m=1024), {}, "a", "b"),
        (fp32("row", "row", n=511), {}, None, "b"),
        (fp32("row", "row"), {"schedule": "pingpong"}, None, "b"),
        (fp32("row", "row"), {"target": "b200"}, None, "b"),
    ],
)
def test_hopper_transposes_one_fp32_operand_in_its_kernel(tensors, options, transposed, copied):
    plan = qgemm.plan(Spec(), tensors, **options)
    assert plan.problem.desc.transposed_operand == transposed
    assert "".join(copy.name for copy in plan.problem.copies) == copied
    stored = qgemm.Plan.from_json(plan.to_json())
    assert fit_plan(stored, check_call(Spec(), tensors))[0] == plan
    for other in (fp32("row", "col"), fp32("col", "row")):
        assert fit_plan(stored, check_call(Spec(), other))[0].tile == plan.tile


def test_a_tuning_entry_for_the_copy_still_serves(monkeypatch, tmp_path):
    monkeypatch.setenv("QGEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    tensors = fp32("row", "row")
    copied = qgemm.plan(Spec(), tensors, schedule="pingpong", tile=(64, 48))
    tuned.remember(tuned.product_of(copied.problem, copied.target), tuned.Winner(copied.pins, 1.0))
    assert qgemm.plan(Spec(), tensors) == copied


@pytest.mark.parametrize("first_row", range(0, 128, 16))
def test_fragments_load_the_right_words_without_bank_conflicts(first_row):
    load, lane = (
        qgemm.plan(Spec(), fp32("row", "row"), tile=(64, 128)).config.loads[1],
        np.arange(32),
    )
    # As TMA lays a stage out: boxes of 32 rows, in which line k swaps its chunks by k % 8.
    row, k = np.meshgrid(np.arange(128), np.arange(32), indexing="ij")
    staged = row // 32 * 4096 + k * 128 + (row % 32 * 4 ^ k % 8 * 16)
    offsets = word_offsets(load, first_row, lane)
    for i, offset in enumerate(offsets):
        assert len(set(offset // 4 % 32)) == 32
        for block in range(4):
            found = np.where(lane & 1, offsets[i ^ 2], offset) + block_offset(load, block)
            wanted = staged[first_row + lane // 4 + i % 2 * 8, 8 * block + lane % 4 + i // 2 * 4]
            assert (found == wanted).all()
