"""`a2 @ b2` in the kernel."""

import pytest
import torch
from groups import ragged_m
from harness import assert_close, check, operands, rand, run
from scaled import scaled_product
from second_products import with_second

import qgemm
from qgemm import Spec, epilogues

pytestmark = [pytest.mark.gpu, pytest.mark.other_pins]

WIDE = Spec(out_dtype=torch.float32)


def test_any_rank_and_layout():
    """Part of an instruction, several, a padded copy and a transposed one; two strips a warp."""
    for rank in (4, 16, 40, 5, 0):
        tensors = with_second(WIDE, operands(300, 203, 72), rank)
        check(WIDE, tensors, tile=(256, 80), split_k=1)
        check(WIDE, tensors | {"b2": tensors["b2"].contiguous()}, tile=(256, 80), split_k=1)


@pytest.mark.parametrize("pins", [{"split_k": 3}, {"cluster_k": 2}], ids=str)
def test_a_split_tile_adds_it_once(pins):
    tensors = with_second(WIDE, operands(20, 136, 1024), dtype=torch.float16)
    check(WIDE, tensors, tile=(24, 64), schedule="swapped", **pins)


def test_each_group_takes_its_own_b2_into_folded_columns():
    spec = Spec(varlen="m", gather=True, epilogue=epilogues.swiglu, out_dtype=torch.float32)
    tensors = ragged_m([90, 0, 217, 1], n=400, before=3, after=5, gather=True) | {"halves": True}
    tensors = with_second(spec, tensors)
    tensors["a2"][:3] = tensors["a2"][-5:] = torch.nan
    check(spec, tensors, tile=(128, 160), split_k=1, slack=4)


def test_outer_scales_do_not_reach_it():
    fields, tensors, plain, decoded = scaled_product("int8 channel", "batched")
    fields["b_scale"], tensors["b_scale"] = "channel", rand(4, 1, tensors["b"].shape[-1]).float()
    decoded["b"] = tensors["b"] * tensors["b_scale"].double()
    spec = Spec(out_dtype=torch.float32, **fields)
    tensors = with_second(spec, tensors)
    expected = qgemm.reference(Spec(**plain), decoded | {x: tensors[x] for x in ("a2", "b2")})
    assert_close(run(spec, tensors, tile=(128, 32), split_k=1), expected)


def test_fp32_takes_it_as_tf32():
    tensors = with_second(WIDE, operands(70, 72, 40, dtype=torch.float32), 10, torch.float32)
    exact = {name: x.half().float() for name, x in tensors.items()}
    check(WIDE, exact, tile=(128, 32), split_k=1)
