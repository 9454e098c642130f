"""The modules, the loss head and the passes, as training code really calls them."""

import copy

import pytest
import torch
from children import Wrapper, changed_twins, negated, outcome
from harness import DEVICE, ints, rand
from loss_heads import assert_a_wrong_label_poisons, assert_rounds_no_worse_than_torch
from torch._dynamo.testing import CompileCounterWithBackend
from training import assert_near

import qgemm
import qgemm.torch as qt

pytestmark = [pytest.mark.gpu, pytest.mark.runtime]
TOKENS, HIDDEN, INNER = 200, 136, 128
ON_DEVICE = {"device": DEVICE, "dtype": torch.bfloat16}


class Routed(qt.Experts):
    def forward(self, x):
        ids = torch.arange(2 * x.shape[0], device=x.device).reshape(x.shape[0], 2) % 3
        return super().forward(x, ids, x[:, :2])


def layer_of(kind):
    if kind == "Experts":
        return Routed(4, HIDDEN, INNER, **ON_DEVICE)
    return getattr(qt, kind)(HIDDEN, INNER, **ON_DEVICE)


@pytest.mark.parametrize(
    ("change", "fp8"), [("hook", False), ("pruning", False), ("lora", False), ("hook", True)]
)
def test_a_changed_child_is_called(change, fp8):
    if change == "lora":
        pytest.importorskip("peft")
    layer = qt.GatedMLP(HIDDEN, INNER, fp8=fp8, **ON_DEVICE)
    (ours, plain), x = changed_twins(layer, change, "down_proj"), rand(TOKENS, HIDDEN)
    assert_near(outcome(ours, x), outcome(plain, x), 0.15 if fp8 else 2e-2)


def test_equal_blocks_compile_once():
    torch.compiler.reset()
    backend, x = CompileCounterWithBackend("aot_eager"), rand(TOKENS, HIDDEN)
    for _ in range(12):
        layer = layer_of("GatedMLP")
        fast = torch.compile(layer, fullgraph=True, backend=backend)
        assert_near(outcome(layer, x, run=fast), outcome(layer, x), 1e-3)
    assert backend.frame_count == 1


@pytest.mark.parametrize("kind", ["Linear", "GatedMLP", "Experts"])
def test_rows_that_a_mask_chooses(kind):
    torch.compiler.reset()
    layer, x = layer_of(kind), rand(TOKENS, HIDDEN)

    def masked(x, keep):
        return layer(x[keep.nonzero()[:, 0]])

    fast = torch.compile(masked, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for rows in (TOKENS, 0):
            keep = torch.arange(TOKENS, device=DEVICE) < rows
            found, eager = (outcome(layer, x, keep, run=run) for run in (fast, masked))
            assert_near(found, eager, 5e-3)


@pytest.mark.parametrize("name", ["untrained", "trained"])
def test_the_loss_head_rounds_no_worse_than_torch(name):
    assert_rounds_no_worse_than_torch(name, "mean")


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_label_out_of_range_makes_the_gradients_nan(reduction):
    assert_a_wrong_label_poisons(1003, reduction, torch.bfloat16)


def test_the_loss_head_never_waits_and_repeats_its_bits():
    tensors = rand(2304, 128).requires_grad_(), rand(1003, 128, scale=0.1).requires_grad_()
    target = torch.randint(5, (2304,), device=DEVICE)

    def step():
        return torch.autograd.grad(qt.linear_cross_entropy(*tensors, target), tensors)

    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("disguise", [negated, Wrapper])
def test_the_passes_read_values(disguise):
    x, routing = rand(6, 256), qgemm.route(ints([[0, 2], [2, -1], [1, 0]]), 3)

    def run(view):
        values, scales = qgemm.quantize(view(x), "1x128", "e4m3")
        wide = qgemm.dequantize(values, view(scales), "1x128")
        summed = qgemm.combine(view(x), routing, x[:3, :2].contiguous())
        return [getattr(result, "wrapped", result) for result in (wide, summed)]

    assert all(map(torch.equal, run(disguise), run(torch.clone)))


def test_combine_takes_a_zero_tensor():
    routing = qgemm.route(ints([[0, 2], [2, -1], [1, 0]]), 3)
    assert not qgemm.combine(torch._efficientzerotensor(6, 256, **ON_DEVICE), routing).any()


@pytest.mark.parametrize("kind", ["Linear", "GatedMLP", "Experts"])
def test_a_gradient_penalty(kind):
    def penalized(layer, x):
        y = layer(x.requires_grad_())
        # abs passes a ZeroTensor back; the shift keeps rounding from changing a sign.
        (slope,) = torch.autograd.grad((y + 64).abs().sum(), x, create_graph=True)
        weights = [p for p in layer.parameters() if p.dim() > 1]
        found = torch.autograd.grad(slope.square().sum(), weights)
        return {i: gradient.cpu() for i, gradient in enumerate(found)}

    layer, x = layer_of(kind), rand(TOKENS, HIDDEN)
    exact = penalized(copy.deepcopy(layer).cpu().double(), x.cpu().double())
    assert_near(penalized(layer, x), exact, 3e-2)
