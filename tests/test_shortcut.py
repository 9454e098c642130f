import pytest
import torch

from qgemm import Spec
from qgemm.runtime import shortcut
from qgemm.runtime.dispatch import fingerprint


def guarded(launch, tensors):
    return shortcut.guarded(launch, tensors, lambda items: fingerprint(Spec(), items, []))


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


def test_a_number_may_change_unless_that_changes_the_kernel():
    numbers = {"alpha": 2.0, "beta": 1.0, "bias": None}
    repeat = guarded(lambda tensors: tensors["alpha"], call(**numbers))
    assert repeat(call(**numbers | {"alpha": 3.0})) == 3
    for change in ({"alpha": torch.ones(())}, {"alpha": 3}, {"beta": 0.0}, {"bias": torch.ones(8)}):
        assert repeat(call(**numbers | change)) is None


def test_a_parameter_repeats_the_launch():
    b = torch.nn.Parameter(torch.ones(16, 8))
    with torch.no_grad():
        assert guarded(lambda tensors: "launched", call(b=b))(call(b=b)) == "launched"
