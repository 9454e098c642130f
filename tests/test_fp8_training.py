"""The FP8 modules' backward pass: which products are narrow, and who quantises for them."""

from unittest import mock

import pytest
import torch
from harness import DEVICE, meta, offsets, rand
from plain_layers import compare_layer
from training import assert_near, launches, plan_of

import qgemm
import qgemm.torch as qt
from qgemm import Spec
from qgemm.torch import fp8
from qgemm.torch.products import product

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's share")


def rounded(x, axis, kind="1x128"):
    return qgemm.dequantize(*qgemm.quantize(x, kind, "e4m3", axis), kind, axis=axis)


@pytest.mark.parametrize("by_columns", [False, True])
def test_a_weights_gradient_takes_the_input_in_square_blocks(by_columns):
    x, d_y, b = torch.randn(300, 200), torch.randn(300, 16), torch.randn(200, 16)
    b = (b.mT.contiguous().mT if by_columns else b).requires_grad_()
    (d_b,) = torch.autograd.grad(product(Spec(), {"a": x, "b": b}, fp8=True), b, d_y)
    assert_near({"b": d_b}, {"b": rounded(x, 0, "128x128").T @ rounded(d_y, 0)}, 1e-6)
    assert d_b.stride() == b.stride()


def test_each_experts_blocks_start_at_its_first_token():
    x, b, d_y = torch.randn(50, 24), torch.randn(4, 24, 16).requires_grad_(), torch.randn(430, 16)
    index, bounds = torch.randint(-1, 50, (430,)), offsets([130, 0, 256, 30], start=5)
    tensors = {"a": x, "b": b, "a_index": index, "cu_seqlens": bounds}
    product(Spec(varlen="m", gather=True), tensors, fp8=True).backward(d_y)
    rows = x[index] * (index >= 0)[:, None]
    spans = map(slice, bounds[:-1], bounds[1:])
    wanted = torch.stack([rounded(rows[i], 0).T @ rounded(d_y[i], 0) for i in spans])
    assert_near({"b": b.grad}, {"b": wanted}, 1e-6)


@pytest.mark.parametrize("kind", ["GatedMLP", "Experts"])
def test_epilogues_that_quantise_follow_plain_torch(kind):
    compare_layer(kind, True, torch.bfloat16, 0.1, tokens=70, hidden=40, inner=128)


def test_quantising_in_the_epilogue_keeps_the_forward_bits_and_compiles():
    layer, x = qt.GatedMLP(40, 128, fp8=True, dtype=torch.bfloat16), rand(9, 40).requires_grad_()
    with torch.no_grad():
        inference = layer(x)
    torch.compiler.reset()
    fast = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    eager, compiled = (
        (y := run(x), *torch.autograd.grad(y, [x, *layer.parameters()], inference))
        for run in (layer, fast)
    )
    assert torch.equal(eager[0], inference)
    assert all(map(torch.equal, eager, compiled))


def test_a_second_derivative_passes_straight_through():
    ours, x = qt.Linear(24, 16, fp8=True), torch.randn(30, 24, requires_grad=True)

    def penalty(y):
        (d_x,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return {"w": torch.autograd.grad(d_x.square().sum(), ours.weight)[0]}

    assert_near(penalty(ours(x)), penalty(x @ ours.weight.T + ours.bias), 0.1)


def step(layer, *inputs):
    """Its products, and the shapes of what a pass of its own quantised."""
    spy = mock.patch.object(fp8, "quantize_for_product", wraps=fp8.quantize_for_product)
    with launches() as calls, spy as quantize:
        y = layer(*inputs)
        y.backward(torch.empty_like(y))
    return calls, [x.args[0].shape for x in quantize.call_args_list if x.args[1] == "1x128"]


@pytest.mark.parametrize("target", ["h100", "b200", "rtx5090"])
def test_an_mlp_multiplies_only_in_fp8_and_quantises_its_hidden_rows_as_it_makes_them(target):
    layer = qt.GatedMLP(1024, 3072, fp8=True, device="meta", dtype=torch.bfloat16)
    calls, quantized = step(layer, meta(4096, 1024).requires_grad_())
    assert len(calls) == 6 and all(call.spec.a_scale for call in calls)
    assert (4096, 3072) not in quantized
    assert not any(plan_of(call, target).problem.copies for call in calls[2:])


def test_the_scales_of_a_stage_lie_side_by_side():
    layer = qt.Linear(1024, 512, fp8=True, device="meta", dtype=torch.bfloat16)
    calls, _ = step(layer, meta(4096, 1024).requires_grad_())
    scaled = [call.arguments for call in calls if call.spec.a_scale]
    assert [x["a_scale"].stride(0) for x in scaled] == [1, 1, 1]
    assert scaled[-1]["b_scale"].stride(1) == 1
