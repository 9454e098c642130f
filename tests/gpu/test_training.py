"""The kernels' gradients against torch's, in float64. Few shapes, since each costs compilations."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ints, operands, rand
from plain_layers import EXPERTS, TOP_K, compare_layer, qwen3_losses
from torch.utils.checkpoint import checkpoint
from training import assert_near, gradients, leaves, product_in, random_product

import qgemm
import qgemm.torch as qt
from qgemm import Spec, epilogues

pytestmark = [pytest.mark.gpu, pytest.mark.runtime]
M, N, K = 200, 128, 136
TOKENS, HIDDEN, INNER = 100, 136, 128


def check(spec, tensors, tolerance=1e-2):
    expected = gradients(partial(qgemm.reference, spec), leaves(tensors, dtype=torch.float64))
    assert_near(gradients(partial(qgemm.matmul, spec), leaves(tensors)), expected, tolerance)


@pytest.mark.parametrize("mode", ["dense", "m_gather", "k_gather", "masked"])
def test_a_gate_with_a_bias(mode):
    fields, tensors = product_in(mode, M, N, K, torch.bfloat16)
    check(Spec(epilogue=epilogues.swiglu, **fields), tensors | {"bias": rand(N)})


# The first trains a table, whose backward epilogue outgrows sm120's shared memory.
@pytest.mark.parametrize("seed", [pytest.param(3, marks=pytest.mark.own_backend), 12])
def test_a_random_epilogue(seed):
    # A rounded preactivation puts a few elements on the other side of a kink.
    check(*random_product(seed, "dense", M, N, K, torch.bfloat16), tolerance=0.1)


def test_reductions_repeat_the_product():
    tensors = product_in("dense", M, N, K, torch.bfloat16)[1]
    check(Spec(epilogue=epilogues.cross_entropy), tensors | {"target": ints([5, -100] * (M // 2))})


def test_an_expanded_gradient_with_poison_in_unowned_rows():
    fields, tensors = product_in("m", M, N, K, torch.bfloat16)
    spec, exact = Spec(**fields), leaves(tensors, dtype=torch.float64)
    qgemm.reference(spec, exact).sum().backward()
    tensors["a"][0] = tensors["a"][-20:] = torch.nan
    tensors = leaves(tensors)
    qgemm.matmul(spec, tensors).sum().backward()
    assert_near({x: tensors[x].grad for x in "ab"}, {x: exact[x].grad for x in "ab"}, 1e-2)
    assert not (tensors["a"].grad[-20:].any() or tensors["b"].grad[1].any())


def test_combine():
    routing = qgemm.route(torch.randint(-1, EXPERTS, (TOKENS, TOP_K), device=DEVICE), EXPERTS)
    tensors = {"y": rand(TOKENS * TOP_K, HIDDEN), "weights": rand(TOKENS, TOP_K)}

    def plain(t):
        weights = t["weights"] * (routing.positions >= 0)
        return (t["y"][routing.positions] * weights[..., None]).sum(1)

    ours = gradients(lambda t: qgemm.combine(t["y"], routing, t["weights"]), leaves(tensors))
    assert_near(ours, gradients(plain, leaves(tensors, dtype=torch.float64)), 5e-3)


@pytest.mark.parametrize(
    ("kind", "fp8"), [(kind, fp8) for kind in ("GatedMLP", "Experts") for fp8 in (False, True)]
)
def test_a_module(kind, fp8):
    compare_layer(kind, fp8, torch.bfloat16, 0.09 if fp8 else 1e-2, TOKENS, HIDDEN, INNER)


def test_linear_cross_entropy_over_chunks_and_an_odd_vocabulary():
    target = torch.randint(1001, (2304,), device=DEVICE)
    target[::5] = -100
    tensors = {"x": rand(2304, K), "weight": rand(1001, K, scale=0.1)}

    def ours(t):
        return qt.linear_cross_entropy(t["x"], t["weight"], target)

    def plain(t):
        return F.cross_entropy(F.linear(t["x"], t["weight"]), target)

    rounded, exact = leaves(tensors), leaves(tensors, dtype=torch.float64)
    assert_near({"loss": ours(rounded)}, {"loss": plain(exact)}, 1e-4)
    assert_near(gradients(ours, rounded), gradients(plain, exact), 1e-2)


def test_newton_schulz_on_a_tall_batch():
    x = rand(2, 264, 128)
    assert_near({"x": qt.newton_schulz(x).cpu()}, {"x": qt.newton_schulz(x.cpu().double())}, 0.05)


def experts_step(run, layer, seed):
    torch.manual_seed(seed)
    x, weights = (rand(2 * TOKENS, width).requires_grad_() for width in (HIDDEN, TOP_K))
    y = run(x, torch.randint(EXPERTS, weights.shape, device=DEVICE), weights)
    inputs = {"x": x, "weights": weights} | dict(layer.named_parameters())
    found = torch.autograd.grad(y, list(inputs.values()), rand(*y.shape))
    return {name: t.detach().clone() for name, t in (*zip(inputs, found, strict=True), ("y", y))}


@pytest.fixture
def experts():
    return qt.Experts(EXPERTS, HIDDEN, INNER, device=DEVICE, dtype=torch.bfloat16)


def test_a_training_step_never_waits_and_runs_only_our_products(experts):
    expected = experts_step(experts, experts, 0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = experts_step(experts, experts, 0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    assert_near(found, expected, 0)
    names = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert sum("qgemm" in name for name in names) >= 6
    assert not [
        name for name in names if "qgemm" not in name and ("gemm" in name or "nvjet" in name)
    ]


def test_checkpointing(experts):
    again = partial(checkpoint, experts, use_reentrant=False)
    assert_near(experts_step(again, experts, 0), experts_step(experts, experts, 0), 0)


@pytest.mark.parametrize("options", [{"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_torch_compile(experts, options):
    torch.compiler.reset()
    fast = torch.compile(experts, fullgraph=True, **options)
    for seed in range(4):  # CUDA graphs warm up, record, and then replay
        torch.compiler.cudagraph_mark_step_begin()
        assert_near(experts_step(fast, experts, seed), experts_step(experts, experts, seed), 1e-3)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_autocast():
    tensors = operands(M, N, K, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert qgemm.matmul(Spec(), tensors).dtype == torch.bfloat16
        found = gradients(partial(qgemm.matmul, Spec()), leaves(tensors))
    exact = gradients(lambda t: t["a"] @ t["b"], leaves(tensors, dtype=torch.float64))
    assert found["a"].dtype == torch.float32
    assert_near(found, exact, 1e-2)


def test_qwen3_moe_follows_the_originals_loss_under_autocast():
    pytest.importorskip("transformers")
    theirs, ours = qwen3_losses(steps=50, autocast=True)
    assert theirs[-1] < 0.7 * theirs[0]
    torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0.02)
