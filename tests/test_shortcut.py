import pytest
import torch

from qgemm.runtime.shortcut import guarded


def call(**changes):
    return {"a": torch.ones(4, 16), "b": torch.ones(16, 8), "out": torch.ones(4, 8)} | changes


def freed():
    tensor = torch.ones(4, 8)
    tensor.untyped_storage().resize_(0)
    return tensor


def test_other_tensors_of_the_same_kind_repeat_the_launch():
    again = call()
    assert guarded(lambda tensors: tensors["out"], call())(again) is again["out"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(4, 9),
        lambda: torch.ones(8, 4).T,
        lambda: torch.ones(4, 8).half(),
        lambda: torch.ones(33)[1:].view(4, 8),
        lambda: torch.ones(4, 8)._neg_view(),
        lambda: torch.ones(4, 8, requires_grad=True),
        lambda: (torch.ones(4, 8),),
        lambda: None,
        freed,
    ],
)
def test_any_other_goes_the_long_way(make):
    assert guarded(lambda tensors: "launched", call())(call(out=make())) is None


def test_a_number_has_no_shortcut():
    assert guarded(lambda tensors: "launched", call(alpha=2.0)) is None
