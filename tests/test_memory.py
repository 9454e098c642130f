"""Tensors whose memory is not their value, and outputs that share theirs."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import qgemm
import qgemm.language as ql
from qgemm import Spec, SpecError
from qgemm.frontend.call import check_call
from qgemm.runtime.dispatch import fingerprint
from qgemm.runtime.overlap import Footprints

BOTH = Spec(epilogue=qgemm.epilogue(lambda acc: (acc, ql.relu(-acc) + 1)))
ONES = {"a": torch.ones(4, 8), "b": torch.ones(8, 8)}


def negated(value):
    return torch._neg_view(-value)


def freed(*shape):
    tensor = torch.ones(2, *shape)[1]
    tensor.untyped_storage().resize_(0)
    return tensor


def test_a_launch_is_not_shared_with_a_tensor_that_only_looks_alike():
    def key(name, tensor):
        return fingerprint(Spec(), [(name, (tensor,) if name == "out" else tensor)], [])

    for name in ("a", "out"):
        for odd in (negated(torch.ones(8, 8)), torch._efficientzerotensor((8, 8)), freed(8, 8)):
            assert key(name, odd) != key(name, torch.ones(8, 8))


def test_copies_stand_in_for_negated_views_and_zero_tensors():
    from qgemm.frontend.memory import needs_materializing, on_plain_memory

    def kernel(tensors):
        """It sees only memory."""
        assert not needs_materializing(tensors)
        tensors["out"][0].numpy()[:2] = (tensors["a"].numpy() + tensors["c"].numpy())[:2]
        return tensors["out"][0], torch.ones(1)

    out = negated(torch.full((3,), 7.0))
    tensors = {"a": negated(torch.ones(3)), "c": torch._efficientzerotensor(3), "out": (out, None)}
    assert needs_materializing(tensors)
    assert on_plain_memory(kernel, tensors)[0] is out
    assert out.tolist() == [1, 1, 7]


@pytest.mark.parametrize("name", ["a", "b", "c", "out"])
@pytest.mark.parametrize("tracked", [False, True])
def test_a_freed_tensor_is_refused(name, tracked):
    tensors = {key: torch.ones(8, 8) for key in "abc"} | {name: freed(8, 8)}
    tensors["a"].requires_grad_(tracked and name != "out")
    with pytest.raises(SpecError, match=f"{name}.* was freed"):
        qgemm.matmul(Spec(), tensors)


def test_the_reference_reads_values():
    codes = torch.ones(8, 8, dtype=torch.int8)
    assert (qgemm.matmul(Spec(), a=negated(codes), b=codes) == 8).all()
    offs = torch._efficientzerotensor(1, dtype=torch.int32)
    assert not qgemm.matmul(Spec(varlen="m"), a=ONES["a"], b=ONES["b"][None], offs=offs).any()
    with pytest.raises(SpecError, match="no memory of its own"):
        qgemm.matmul(Spec(), ONES, out=torch._efficientzerotensor((4, 8)))


def test_an_operator_writes_a_negated_out():
    out = negated(torch.zeros(4, 8))
    with FlopCounterMode(display=False):
        assert qgemm.matmul(Spec(), ONES, c=negated(torch.ones(4, 8)), out=out) is out
    assert (out == 9).all()


OVERLAPPING = {
    "rows": lambda x: (x[:4, :8], x[3:7, :8]),
    "columns": lambda x: (x[:4, :8], x[:4, 7:15]),
    "transposed": lambda x: (x[:4, 1:9], x.T[:4, :8]),
    "dtypes": lambda x: (x[:4, :8], x.view(torch.bfloat16)[:4, 15:23]),
}
APART = {
    "halves": lambda x: (x[:4, :8], x[:4, 8:]),
    "alternate columns": lambda x: (x[:4, ::2], x[:4, 1::2]),
    "alternate rows": lambda x: (x[:8:2, :8], x[1:8:2, :8]),
}


@pytest.mark.parametrize("views", OVERLAPPING)
def test_outputs_that_partly_overlap_are_refused(views):
    buffer = torch.zeros(16, 16)
    out = OVERLAPPING[views](buffer)
    with pytest.raises(SpecError, match=r"out\[0\] and out\[1\] are the same memory"):
        qgemm.matmul(BOTH, ONES, out=out)
    with pytest.raises(SpecError, match="same memory"):  # as a repeated launch checks them
        Footprints(check_call(BOTH, ONES | {"out": out}), []).separate([], list(out))
    assert not buffer.any()


@pytest.mark.parametrize("views", APART)
def test_outputs_may_interleave(views):
    out = APART[views](torch.zeros(16, 16))
    qgemm.matmul(BOTH, ONES, out=out)
    Footprints(check_call(BOTH, ONES | {"out": out}), []).separate([], list(out))
    assert (out[0] == 8).all()
    assert (out[1] == 1).all()
