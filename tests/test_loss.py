"""The loss head's rounding, and its labels out of range."""

from functools import partial

import pytest
import torch
from harness import DEVICE
from loss_heads import HEADS, assert_a_wrong_label_poisons, assert_rounds_no_worse_than_torch

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's share")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", HEADS)
def test_no_gradient_is_further_from_float64_than_torchs(name, reduction):
    assert_rounds_no_worse_than_torch(name, reduction)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("label", [1003, -1, 2**32 + 5])
def test_a_label_out_of_range_makes_the_gradients_nan(label, reduction, dtype):
    assert_a_wrong_label_poisons(label, reduction, dtype)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_so_it_does_when_compiled(reduction):
    torch.compiler.reset()
    wrap = partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_a_wrong_label_poisons(1003, reduction, torch.bfloat16, wrap)
