"""The comparison and the guard bands that the tests share with the selftest."""

import math

import pytest
import torch
from harness import Guarded, assert_close

from qgemm.testing.judge import mismatch


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8, torch.bool])
@pytest.mark.parametrize("order", ["row", "col"])
@pytest.mark.parametrize("past", [-1, 5])
def test_a_write_beside_an_output_is_found(dtype, order, past):
    guard = Guarded((2, 5, 5), dtype, order)
    guard.tensor.zero_()
    guard.assert_guards_intact()
    guard.tensor.as_strided((1,), (1,), guard.tensor.storage_offset() + past).zero_()
    with pytest.raises(AssertionError, match="written outside the output"):
        guard.assert_guards_intact()


@pytest.mark.parametrize("value", [1.01, math.nan, math.inf])
def test_one_wrong_value_is_found_in_a_corner(value):
    expected = torch.ones(2, 33, 17)
    actual = expected.clone()
    actual[1, 32, 16] = value
    with pytest.raises(AssertionError, match=r"1 of 1,122 values are wrong, from \[1, 32, 16\]"):
        assert_close(actual, expected)


def test_a_tile_is_wrong_by_the_values_that_it_overlaps():
    expected = torch.ones(1, 32)
    expected[0, 0] = 1e9  # so that the first tile passes
    actual = expected.clone()
    actual[0, 12] = 2
    assert mismatch(actual, expected, 0.0, 1e-3) is None
    assert "from [0, 16] to [0, 31]" in mismatch(actual, expected, 0.0, 1e-3, overlap=8)


def test_integers_are_compared_in_all_their_bits():
    assert mismatch(torch.tensor([2**60 + 1]), torch.tensor([2**60]), 0.0)
