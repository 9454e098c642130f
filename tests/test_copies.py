"""What a copy costs, and how to do without it."""

import pytest
import torch
from harness import meta
from torch._dispatch.python import enable_python_dispatcher

import qgemm
from qgemm import Spec
from qgemm.planner.plan import candidates


def test_the_time_includes_a_copy_that_the_remedy_removes():
    m, n, k = 8192, 768, 50257
    copied = qgemm.plan(Spec(), {"a": meta(m, k), "b": meta(k, n)})
    padded = qgemm.plan(Spec(), {"a": meta(m, k + 7)[:, :k], "b": meta(k, n)})
    assert "copy" not in padded.explain() and copied.config == padded.config
    extra = copied.predicted_us - padded.predicted_us
    assert extra == pytest.approx(2 * 2 * m * k / 3e6, rel=0.01)
    assert candidates(copied, 1)[0].predicted_us > candidates(padded, 1)[0].predicted_us + 500
    assert qgemm.Plan.from_json(copied.to_json()).predicted_us == copied.predicted_us
    assert f"{copied.predicted_us:.1f} us, bound by" in copied.explain()
    assert "to avoid it, store a row-major" in copied.explain()


def fp8(*shape):
    return torch.empty(shape, dtype=torch.float8_e4m3fn, device="meta")


OFFSETS = torch.empty(4, dtype=torch.int32, device="meta")
PERMUTED = meta(3, 2, 64, 64).transpose(0, 1)


@pytest.mark.parametrize(
    ("spec", "tensors", "remedy"),
    [
        (Spec(), {"a": fp8(64, 64), "b": fp8(64, 64)}, "store b column-major"),
        (Spec(), {"a": meta(64, 0), "b": meta(0, 64)}, "skip the call"),
        (Spec(), {"a": PERMUTED, "b": meta(2, 3, 64, 64)}, "order the batch dimensions of a"),
        (Spec(varlen="k"), {"a": fp8(64, 256), "b": fp8(256, 64), "offs": OFFSETS}, "use bf16"),
    ],
)
def test_each_copy_has_its_remedy(spec, tensors, remedy):
    plan = qgemm.plan(spec, tensors)
    assert f"to avoid it, {remedy}" in plan.explain()
    assert plan.explain().count("to avoid it") == len(plan.problem.copies)


def test_an_output_is_copied_both_ways():
    tensors = {"a": meta(2, 3, 64, 64), "b": meta(2, 3, 64, 64)}
    one_way = qgemm.plan(Spec(), tensors | {"a": PERMUTED})
    assert qgemm.plan(Spec(), tensors | {"out": PERMUTED}).copies_us == 2 * one_way.copies_us > 0


@pytest.mark.parametrize("name", ["a", "c", "out"])
def test_a_batch_that_is_no_tall_matrix_stays_a_batch_on_meta_tensors_too(name):
    def planned(device):
        shapes = {"a": (16, 8, 24), "b": (24, 32), "c": (16, 8, 32), "out": (16, 8, 32)}
        tensors = {x: torch.empty(shapes[x], dtype=torch.bfloat16, device=device) for x in shapes}
        tensors[name] = tensors[name].transpose(0, 1).contiguous().transpose(0, 1)
        return qgemm.plan(Spec(), tensors, "h100")

    with enable_python_dispatcher():  # as in Inductor's passes
        plan = planned("meta")
    assert plan == planned("cpu") and plan.problem.batches == 16
