"""Tensors whose memory is not their value, through the passes, the modules and the loss."""

from unittest import mock

import pytest
import torch
from children import PlainMLP, Wrapper, negated
from harness import DEVICE, ints
from training import assert_near

import qgemm
import qgemm.torch as qt
from qgemm import SpecError, compat
from qgemm.runtime import passes

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's share")


@pytest.mark.parametrize("disguise", [negated, Wrapper])
def test_the_passes_read_values(disguise):
    x, ids = torch.randn(6, 256), ints([[0, 2], [2, -1], [1, 0]])
    ragged = {"cu_seqlens": ints([0, 100, 256]), "index": torch.randperm(256)}

    def run(view):
        more = {name: view(tensor) for name, tensor in ragged.items()}
        values, scales = qgemm.quantize(view(x), "1x128", torch.int8, **more)
        wide = qgemm.dequantize(view(values), view(scales), "1x128", cu_seqlens=more["cu_seqlens"])
        routed = qgemm.route(view(ids), 3)
        summed = qgemm.combine(view(x), routed, view(x[:3, :2]))
        loss = qt.linear_cross_entropy(view(x), view(x[:4]), view(ints([1] * 6)))
        return [getattr(result, "wrapped", result) for result in (wide, summed, loss, *routed)]

    torch.testing.assert_close(run(disguise), run(torch.clone), rtol=0, atol=0)


def test_combines_kernel_is_given_memory_that_holds_the_values():
    routed = qgemm.route(ints([[0, 2], [2, -1], [1, 0]]), 3)
    y = torch.randn(6, 8, dtype=torch.complex64).conj().imag
    with mock.patch.object(passes, "combine_in_torch", wraps=passes.combine_in_torch) as spy:
        qgemm.combine(y, routed, torch._efficientzerotensor(3, 2))
    assert all(map(compat.is_materialized, spy.call_args.args))


def test_a_freed_tensor_is_refused():
    x = torch.randn(6, 128)
    x.untyped_storage().resize_(0)
    with pytest.raises(SpecError, match="freed"):
        qgemm.quantize(x, "1x128", "e4m3")


@pytest.mark.parametrize("hooked", [False, True])
def test_a_gradient_penalty(hooked):
    ours, x = qt.GatedMLP(16, 24, bias=True), torch.randn(5, 16, requires_grad=True)
    if hooked:
        ours.down_proj.register_forward_hook(lambda *_: None)

    def penalized(mlp):
        (slope,) = torch.autograd.grad(mlp(x).abs().sum(), x, create_graph=True)
        found = torch.autograd.grad(
            slope.square().sum(), [*mlp.parameters()], materialize_grads=True
        )
        return dict(enumerate(found))

    assert_near(penalized(ours), penalized(PlainMLP(ours)), 1e-5)
