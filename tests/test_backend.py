"""`torch.compile(backend="qgemm")` on CPU tensors, where the reference runs each fused product."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import assert_near, launches

from qgemm.testing.graph_fuzz import judge_program
from qgemm.torch.backend.inductor import Backend

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's")


@pytest.fixture(autouse=True)
def fresh_graphs():
    torch.compiler.reset()


def compiled(function, always=True):
    """The function, and a list that fills with what became of each product."""
    outcomes = []
    backend = Backend(always, generates_code=False, on_outcomes=outcomes.extend)
    return torch.compile(function, backend=backend, fullgraph=True), outcomes


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(6)
def test_a_random_program_follows_eager_torch(seed):
    assert judge_program(seed, "cpu", generates_code=False).fault is None


def test_a_lucky_eager_sum_is_not_held_against_the_backend():
    """A scalar's gradient through a LayerNorm: 10,752 terms that cancel."""
    assert judge_program(7181, "cpu", generates_code=False).fault is None


def test_it_is_found_by_name_and_passes_options_to_inductor():
    def function(x, w):
        return (x @ w).relu()

    x, w, seen = torch.randn(256, 8), torch.randn(8, 64), []
    options = {"post_grad_custom_pre_pass": lambda graph: seen.append(graph)}
    with launches() as calls:
        y = torch.compile(function, backend="qgemm", options=options)(x, w)
    torch.testing.assert_close(y, function(x, w))
    assert len(seen) == 1 and [call.epilogue.name for call in calls] == ["fused_relu"]


def test_a_block_is_fused_in_both_passes():
    def block(x, gate, up, down, bias):
        return x + F.linear(F.silu(x @ gate) * (x @ up), down, bias)

    shapes = (24, 32), (32, 48), (32, 48), (32, 48), (32,)
    inputs = [(torch.randn(shape) / 4).requires_grad_() for shape in shapes]
    ours, outcomes = compiled(block)
    found = [
        dict(enumerate([y := f(*inputs), *torch.autograd.grad(y.square().sum(), inputs)]))
        for f in (ours, block)
    ]
    assert_near(*found, 1e-5)
    assert len(outcomes) == 9 and all(x.operations is not None for x in outcomes)
    forward, backward = (
        {op for x in part for op in x.operations} for part in (outcomes[:3], outcomes[3:])
    )
    assert {"bias", "mul", "add"} <= forward and {"mul", "add"} <= backward


def test_a_norms_factor_moves_past_the_next_product():
    def block(x, first, gain, second):
        z = x @ first
        return (z * (z.square().mean(-1, True) + 1e-6).rsqrt() * gain) @ second

    inputs = torch.randn(9, 16), torch.randn(16, 512), torch.randn(512), torch.randn(512, 32)
    with launches() as calls:
        y = compiled(block)[0](*inputs)
    assert_near({"y": y}, {"y": block(*inputs)}, 1e-5)
    assert any(output.reduction for output in calls[0].program.outputs)
    assert any(x.op == "per_row" for x in calls[-1].program.arguments.values())


def test_a_grouped_product_takes_its_gather_and_its_gate():
    def experts(x, index, w, offs):
        gate, up = F.grouped_mm(x[index], w, offs=offs).chunk(2, -1)
        return F.silu(gate) * up

    x, w = torch.randn(10, 32).bfloat16(), torch.randn(3, 32, 64).bfloat16() / 4
    inputs = x, torch.randint(-10, 10, (24,)), w, torch.tensor([8, 8, 24], dtype=torch.int32)
    with launches() as calls:
        y = compiled(experts)[0](*inputs)
    assert_near({"y": y}, {"y": experts(*inputs)}, 1e-2)
    assert [(call.spec.varlen, call.spec.gather) for call in calls] == [("m", True)]


def test_a_scaled_product_takes_its_activation():
    def function(a, b, a_scale, b_scale):
        return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.float32).tanh()

    a, b = torch.randn(2, 32, 32).to(torch.float8_e4m3fn)
    inputs = a, b.T, torch.tensor(0.5), torch.tensor(0.25)
    with launches() as calls:
        y = compiled(function)[0](*inputs)
    assert_near({"y": y}, {"y": (a.float() @ b.float().T / 8).tanh()}, 1e-5)
    assert [call.spec.a_scale for call in calls] == ["tensor"]


@pytest.mark.parametrize(
    ("dtype", "reason"), [(torch.bfloat16, "no gain"), (torch.float64, "dtype torch.float64")]
)
def test_what_it_would_not_speed_up_stays_inductors(dtype, reason):
    x = torch.randn(1024, 1024, dtype=dtype)
    ours, outcomes = compiled(lambda x: x @ x, always=False)
    with launches() as calls:
        assert torch.equal(ours(x), x @ x)
    assert not calls and reason in str(outcomes[0]) and outcomes[0].operations is None


@pytest.mark.parametrize("trains", [False, True])
def test_weights_are_constant_only_in_inference_after_a_kernel_of_inductors(trains):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh())
    with launches() as calls, torch.set_grad_enabled(trains):
        compiled(model)[0](torch.randn(4, 16))
    assert [call.spec.constant_b for call in calls] == [False, not trains]


def noting_causal_attention():
    """A backend, and a list that fills with whether each attention does without a mask."""
    flags, backend = [], Backend(generates_code=False)

    def spying(graph, inputs):
        run = backend(graph, inputs)
        nodes = (node for x in graph.modules() for node in x.graph.nodes)
        attentions = (node for node in nodes if node.target is F.scaled_dot_product_attention)
        flags.extend(bool(node.kwargs.get("is_causal")) for node in attentions)
        return run

    return spying, flags


CAUSAL = "causal", "method", "added", "beside vmap", "checkpointed"


@pytest.mark.parametrize(
    "mask", [*CAUSAL, "window", "finite", "written", "written data", "given", "dynamic"]
)
def test_only_a_constant_causal_mask_becomes_is_causal(mask):
    def attend(q, given):
        rows = torch.arange(q.shape[2])
        seen = given if mask == "given" else rows[:, None] >= rows
        if mask.startswith("written"):
            (seen if mask == "written" else seen.data)[3].fill_(True)
        seen = seen & (rows[:, None] < rows + 4) if mask == "window" else seen
        seen = seen.__and__(rows.__eq__(rows)) if mask == "method" else seen
        q = torch.vmap(torch.sin)(q) if mask == "beside vmap" else q
        if mask in ("added", "finite"):
            seen = torch.zeros(9, 9).masked_fill(~seen, -torch.inf if mask == "added" else -2.0)
        arguments = q, q, q, seen.expand(2, 1, -1, -1)
        if mask == "checkpointed":
            return checkpoint(F.scaled_dot_product_attention, *arguments, use_reentrant=False)
        return F.scaled_dot_product_attention(*arguments, scale=0.3)

    spying, flags = noting_causal_attention()
    q, given = torch.randn(2, 3, 9, 8, requires_grad=True), torch.ones(9, 9).tril().bool()
    ours = torch.compile(attend, backend=spying, dynamic=mask == "dynamic", fullgraph=True)
    found = [(y := f(q, given), *torch.autograd.grad(y.square().sum(), q)) for f in (ours, attend)]
    torch.testing.assert_close(*found)
    assert flags == [mask in CAUSAL]


def test_a_mask_without_values_stays():
    def attend(q):
        seen = torch.ones(9, 9, dtype=torch.bool, device=q.device).tril()
        return F.scaled_dot_product_attention(q, q, q, seen)

    spying, flags = noting_causal_attention()
    q = torch.empty(2, 3, 9, 8, device="meta")
    assert torch.compile(attend, backend=spying)(q).shape == q.shape and flags == [False]


def test_a_stock_decoder_attends_without_a_mask():
    pytest.importorskip("transformers")
    from tiny_models import tiny_model, training_step

    model = tiny_model("llama", num_hidden_layers=1)
    spying, flags = noting_causal_attention()
    run = torch.compile(model, backend=spying)
    unpadded = {"attention_mask": None, "use_cache": False}
    assert_near(training_step(model, run, **unpadded), training_step(model, **unpadded), 2e-4)
    assert flags == [True]


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@pytest.mark.sampled(1)
def test_a_stock_decoder(family):
    pytest.importorskip("transformers")
    from tiny_models import tiny_model, training_step

    model = tiny_model(family, num_hidden_layers=1, layer_types=["full_attention"])
    run, outcomes = compiled(model)
    assert_near(training_step(model, run, use_cache=False), training_step(model), 2e-4)
    assert sum(bool(outcome.operations) for outcome in outcomes) >= 8
