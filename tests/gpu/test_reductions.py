import math

import pytest
import torch
from harness import check, check_allocated, ints, offsets, operands, rand

import qgemm
import qgemm.language as ql
from qgemm import Spec, epilogues
from qgemm.testing.reductions import indexed, top

pytestmark = [pytest.mark.gpu, pytest.mark.other_pins]

SMALL = {"tile": (128, 32), "cluster": (1, 1)}


def with_hard_rows(m, n):
    """Ties everywhere, and a row each of NaN after inf, of -inf, of signed zeros, and rising."""
    tile = rand(m, n, dtype=torch.float32)
    tile[0, 1], tile[0, -2:], tile[1] = math.inf, math.nan, -math.inf
    tile[2], tile[2, 3::2], tile[3] = -0.0, 0.0, torch.arange(n)
    return tile


@qgemm.epilogue
def extremes(acc, tile: ql.Tile):
    first, second = ql.split_halves(ql.round(tile))
    swapped = ql.join_halves(second, first)  # a tile's columns are then not in order
    return ql.argmax(tile), ql.argmin(swapped), ql.min(tile, 1), ql.topk(swapped, 5)


def test_ties_nan_and_padding_go_as_in_torch():
    check(
        Spec(epilogue=extremes), operands(70, 204, 8) | {"tile": with_hard_rows(70, 204)}, **SMALL
    )


def test_groups_count_their_own_rows_under_split_k():
    tensors = operands(200, 72, 512, b_batch=(3,)) | {"tile": rand(200, 72)}
    tensors["cu_seqlens"] = offsets([150, 0, 17], start=9)
    check_allocated(Spec(epilogue=indexed, varlen="m"), tensors, split_k=2, **SMALL)


def test_topk_of_few_tiles_and_of_many_moves_with_its_rows():
    for n in (40, 9000):
        tensors = operands(50, n, 8) | {"tile": with_hard_rows(50, n), "k": 32}
        tensors["out_index"] = ints(list(range(48, -2, -1)))
        check(Spec(epilogue=top, scatter=True), tensors, out_rows=60, **SMALL)


@qgemm.epilogue
def along_both(acc):
    return ql.argmax(acc), ql.logsumexp(acc, 1), ql.sum(acc * acc, 0), ql.argmin(acc, 0)


@pytest.mark.parametrize(("m", "n"), [(20, 40_008), (9000, 40)])
def test_a_blocks_warps_share_many_partial_results(m, n):
    check(Spec(epilogue=along_both), operands(m, n, 72), **SMALL)


def test_a_norm_of_each_head_with_rotary():
    angles = rand(100, 24, dtype=torch.float32)
    tensors = operands(100, 5 * 48, 72) | {"cos": angles.cos(), "sin": angles.sin()}
    tensors |= {"head_dim": 48, "halves": True, "columns": 4 * 48, "norm_weight": rand(5 * 48)}
    check(Spec(epilogue=epilogues.rms_norm_rotary), tensors, tile=(128, 96))


HOLDERS = {
    "tile": (28, SMALL),
    "tile, split K": (28, SMALL | {"split_k": 3}),
    "swapped tile": (120, {"tile": (24, 128), "cluster_k": 2}),
    "cluster": (56, SMALL | {"cluster": (2, 2), "max_sms": 4}),
    "cluster with idle CTAs": (168, {"tile": (64, 32), "cluster": (1, 8), "max_sms": 8}),
    "passes": (200, SMALL),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_layer_norm_far_from_zero(holder):
    """Each CTA takes several tiles, so that its barriers go through both phases."""
    n, pins = HOLDERS[holder]
    tensors = operands(900, n, 200, b_batch=(3,)) | {"cu_seqlens": offsets([700, 0, 77], start=5)}
    tensors |= {"residual": rand(900, n, dtype=torch.float32) + 300, "keep_preactivation": True}
    check(Spec(epilogue=epilogues.layer_norm, varlen="m"), tensors, **pins)


@qgemm.epilogue
def softmax_of_blocks(acc, bias: ql.PerColumn):
    """No tile holds blocks of 20."""
    return epilogues.softmax(acc - ql.max(acc, block=20), bias=bias)


def test_passes_reduce_odd_blocks_and_masked_columns():
    bias = rand(300, dtype=torch.float32).masked_fill_(rand(300) > 0, -math.inf)
    bias[:64] = -math.inf
    check_allocated(
        Spec(epilogue=softmax_of_blocks), operands(40, 300, 72) | {"bias": bias}, **SMALL
    )
