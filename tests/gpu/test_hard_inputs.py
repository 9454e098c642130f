"""Hard inputs that the tests of each mode leave out."""

import pytest
import torch
from harness import DEVICE, assert_close, offsets, rand, run

from qgemm import Spec

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("varlen", ["m", "k"])
def test_nan_and_infinity_stay_in_their_own_group(varlen):
    sizes = [1, 6, 123, 70, 129]
    x, spans = rand(sum(sizes), 136), torch.arange(sum(sizes), device=DEVICE).split(sizes)
    b = rand(5, 136, 72) if varlen == "m" else rand(sum(sizes), 72)
    for group, value in ((1, torch.nan), (3, torch.inf)):
        x[spans[group]] = b[group if varlen == "m" else spans[group]] = value
    tensors = {"a": x if varlen == "m" else x.mT, "b": b, "cu_seqlens": offsets(sizes)}
    result = run(Spec(varlen=varlen), tensors)
    for group in (0, 2, 4):
        rows = spans[group]
        if varlen == "m":
            assert_close(result[rows], x[rows].double() @ b[group].double())
        else:
            assert_close(result[group], x[rows].double().mT @ b[rows].double())


@pytest.mark.runtime
@pytest.mark.parametrize("far", ["rows", "batches", "groups"])
def test_strides_of_more_than_two_billion_elements(far):
    stride, size = 2**31 + 64, 64 * 64
    memory = torch.empty(stride + 4 * size, dtype=torch.bfloat16, device=DEVICE)
    shape, strides = ((2, 64), (stride, 1)) if far == "rows" else ((2, 64, 64), (stride, 64, 1))
    a, b, c, out = (memory.as_strided(shape, strides, i * size).normal_() for i in range(4))
    if far == "groups":
        a = rand(100, 64)
        result = run(Spec(varlen="m"), {"a": a, "b": b, "cu_seqlens": offsets([50, 50])})
        assert_close(result, (a.view(2, 50, 64).double() @ b.double()).flatten(0, 1))
    else:
        b = rand(64, 64) if far == "rows" else b
        expected = a.double() @ b.double() + c
        assert_close(run(Spec(), {"a": a, "b": b, "c": c, "out": out}), expected)
