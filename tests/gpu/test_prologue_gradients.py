"""The passes and the products that a backward pass through a prologue launches."""

from functools import partial

import pytest
import torch
from harness import DEVICE, offsets, rand
from prologues import normalised, two_bit
from training import assert_near, gradients, leaves

import qgemm
from qgemm import PackedWeight, Spec

pytestmark = [pytest.mark.gpu, pytest.mark.runtime]


def compare(spec, tensors, names=None):
    ours, plain = (
        gradients(partial(f, spec), leaves(tensors, names)) for f in (qgemm.matmul, qgemm.reference)
    )
    assert_near(ours, plain, 1e-2)


@pytest.mark.parametrize("format", ["uint4", "nvfp4"])
def test_a_through_packed_experts(format):
    weight = PackedWeight.quantize(rand(3, 136, 640, scale=0.05), format)
    tensors = {"a": rand(300, 640), "b": weight, "cu_seqlens": offsets([90, 0, 200])}
    compare(Spec(varlen="m"), tensors)


def test_the_scales_and_levels_of_a_new_format():
    codes = torch.randint(256, (136, 64), dtype=torch.uint8, device=DEVICE).T
    tensors = {"a": rand(70, 256), "b": codes, "scale": rand(4, 136), "levels": rand(4).float()}
    compare(Spec(b_dtype="u2", b_prologue=two_bit), tensors)


def test_a_prologue_of_gathered_rows():
    tensors = {"a": rand(50, 72), "b": rand(72, 136), "gain": rand(72), "factor": rand(90)}
    index = torch.randint(-1, 50, (90,), device=DEVICE)
    compare(Spec(gather=True, a_prologue=normalised), tensors | {"a_index": index})
