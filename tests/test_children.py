"""Modules honour what is done to their children, and equal modules share their work."""

import copy
import pickle

import pytest
import torch
from children import CHANGES, changed_twins, outcome
from harness import DEVICE
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from training import assert_near, launches, plan_of

import qgemm
import qgemm.language as ql
import qgemm.torch as qt
from qgemm import Spec, epilogues

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's share")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_child_is_called(change, name, fp8):
    ours, plain = changed_twins(qt.GatedMLP(16, 24, bias=True, fp8=fp8), change, name)
    x = torch.randn(2, 5, 16)
    with launches() as calls:
        found = outcome(ours, x)
    assert_near(found, outcome(plain, x), 0.15 if fp8 else 1e-5)
    assert {"gate", "gate_gradient"} <= {call.epilogue.name for call in calls}
    assert any(call.spec.a_scale for call in calls) == fp8


@pytest.mark.parametrize(
    ("change", "name", "fp8"),
    [
        ("lora", "down_proj", False),
        ("lora", "gate_up_proj", True),
        ("hook", "gate_up_proj", False),
        ("own_forward", "down_proj", False),
        ("weight_norm", "down_proj", False),
        ("subclass_weight", "down_proj", False),
    ],
)
@pytest.mark.sampled(3)
def test_a_changed_child_compiles(change, name, fp8):
    (ours, plain), x = changed_twins(qt.GatedMLP(16, 24, fp8=fp8), change, name), torch.randn(5, 16)
    fast = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_near(outcome(ours, x, run=fast), outcome(plain, x), 0.15 if fp8 else 1e-5)


def test_global_hooks_see_the_children():
    layer, seen = qt.GatedMLP(16, 24), []
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: seen.append(module)):
        layer(torch.randn(16))
    assert seen == [layer.gate_up_proj, layer.down_proj, layer]


def test_fp8_can_be_switched_later():
    layer, _ = changed_twins(qt.GatedMLP(16, 24), "lora", "down_proj")
    layer.fp8 = True
    with launches() as calls:
        layer(torch.randn(5, 16))
    assert [bool(call.spec.a_scale) for call in calls] == [True, False, True]


def test_the_gate_alone_compiles_in_both_directions():
    layer = qt.GatedMLP(256, 512, device="meta", dtype=torch.bfloat16)
    CHANGES["hook"](layer, "down_proj")
    with launches() as calls:
        outcome(layer, torch.empty(300, 256, device="meta", dtype=torch.bfloat16))
    passes = [call for call in calls if call.shapes.k == 0]
    assert [qgemm.compile(plan_of(call)).resources.spill_bytes for call in passes] == [0, 0]


def test_adapters_on_linear_and_on_experts_train():
    import peft

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = qt.Linear(16, 4), qt.Experts(4, 16, 12)

        def forward(self, x):
            weights, ids = self.router(x).softmax(-1).topk(2)
            return self.experts(x, ids, weights)

    config = peft.LoraConfig(
        r=2,
        target_modules=["router"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    model, x = peft.get_peft_model(Block(), config), torch.randn(9, 16)
    found = outcome(model, x)
    assert len(found) == 8 and all(gradient.any() for gradient in found.values())
    torch.testing.assert_close(model.merge_and_unload()(x), found["y"])


def scaling(factor):
    return lambda x: x * ql.sigmoid(factor * x)


class OwnSpec(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 16))
        self.spec = Spec(epilogue=qgemm.epilogue(lambda acc: ql.tanh(factor * acc)))

    def forward(self, x):
        return qgemm.matmul(self.spec, a=x, b=self.weight)


class Routed(qt.Experts):
    def forward(self, x):
        weights, ids = x[:, :4].topk(2)
        return super().forward(x, ids, weights)


EQUAL = {
    "default": lambda: qt.GatedMLP(16, 24),
    "copied": lambda: copy.deepcopy(qt.GatedMLP(16, 24, scaling(2))),
    "pickled": lambda: pickle.loads(pickle.dumps(qt.GatedMLP(16, 24, epilogues.geglu))),
    "experts": lambda: Routed(4, 16, 8, scaling(2)),
    "own_spec": lambda: OwnSpec(2),
}


def compile_each(blocks):
    backend, x = CompileCounterWithBackend("aot_eager"), torch.randn(5, 16)
    for block in blocks:
        expected = outcome(block, x)
        fast = torch.compile(block, fullgraph=True, backend=backend)
        assert_near(outcome(block, x, run=fast), expected, 1e-5)
    return backend.frame_count


@pytest.mark.parametrize("kind", EQUAL)
def test_equal_blocks_compile_once(kind):
    assert compile_each(EQUAL[kind]() for _ in range(12)) == 1


@pytest.mark.parametrize("make", [OwnSpec, lambda factor: qt.GatedMLP(16, 24, scaling(factor))])
def test_blocks_that_differ_only_in_a_closure_compile_apart(make):
    assert compile_each(map(make, (2, 3, 2, 3))) == 2


def test_epilogues_that_agree_for_some_arguments_only_are_told_apart():
    def spec(factor):
        def biased(acc, bias: ql.PerColumn | None = None):
            return acc if bias is None else acc + factor * bias

        return Spec(epilogue=qgemm.epilogue(biased))

    ones, specs = torch.ones(2, 2), (spec(1), spec(3))
    fast = torch.compile(
        lambda s, bias: qgemm.matmul(s, a=ones, b=ones, bias=bias), fullgraph=True, backend="eager"
    )
    assert [fast(s, bias)[0, 0] for bias in (None, ones[0]) for s in specs] == [2, 2, 3, 5]


@pytest.mark.parametrize("kind", ["default", "copied", "pickled", "experts"])
def test_equal_modules_share_their_launches(kind):
    """A launch is remembered by its spec's identity."""
    with torch.no_grad(), launches() as calls:
        for _ in range(3):
            EQUAL[kind]()(torch.randn(5, 16))
    assert len(calls) == 6 and len({id(call.spec) for call in calls}) == 2
