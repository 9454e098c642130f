"""Operators, torch.compile, autocast, checkpointing and inference mode."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from harness import DEVICE, ints, operands, rand
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from training import assert_near, gradients, launches, leaves, product_in

import qgemm
import qgemm.language as ql
import qgemm.torch as qt
from qgemm import Spec, epilogues
from qgemm.frontend.call import check_call
from qgemm.torch.operators import encode

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/gpu has the GPU's share")
single = partial(rand, dtype=torch.float32)


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | options)


@pytest.mark.parametrize(
    ("mode", "epilogue"), [("m_gather", epilogues.swiglu), ("shared_b", epilogues.cross_entropy)]
)
def test_the_product_passes_opcheck(mode, epilogue):
    fields, tensors = product_in(mode, 6, 8, 7)
    tensors["bias"] = rand(8, dtype=torch.float64)
    if epilogue is epilogues.cross_entropy:
        tensors["target"] = ints([1] * 6)
    call = check_call(Spec(epilogue=epilogue, **fields), leaves(tensors))
    assert set(torch.library.opcheck(torch.ops.qgemm.matmul, encode(call)).values()) == {"SUCCESS"}


def test_the_other_operators_pass_opcheck():
    positions = qgemm.route(ints([[0, 2], [2, -1], [1, 0]]), 3).positions
    y, weights = single(6, 5).requires_grad_(), single(3, 2).requires_grad_()
    into = *encode(check_call(Spec(), operands(4, 8, 3) | {"alpha": 0.5})), [rand(4, 8)]
    narrow, factors = qgemm.quantize(rand(6, 5), "channel", torch.int8, axis=0)
    loss = single(6, 5), single(9, 5), None, ints([1] * 6), single(6), [True, True, False]
    for name, arguments in {
        "combine": (y, positions, weights),
        "matmul_into": into,
        "quantize": (rand(2, 130, 200).mT, "128x128", "int8", "ceil", None, None),
        "dequantize": (narrow.mT, factors.mT, "channel", "int8", None, None),
        "cross_entropy_gradients": loss,
    }.items():
        report = torch.library.opcheck(getattr(torch.ops.qgemm, name), arguments)
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("mode", ["shared_b", "gather", "m_gather", "k_gather", "masked"])
def test_a_compiled_product_serves_any_size(mode):
    fields, _ = product_in(mode, 6, 8, 7)
    backend = CompileCounterWithBackend("aot_eager")

    def function(tensors):
        spec = Spec(epilogue=epilogues.geglu, **fields)
        return 2 * qgemm.matmul(spec, tensors, halves=True)

    fast = compiled(function, backend=backend, dynamic=True)
    for m in (6, 13):
        tensors = product_in(mode, m, 8, 7)[1]
        assert_near(gradients(fast, leaves(tensors)), gradients(function, leaves(tensors)), 1e-12)
    assert backend.frame_count == 1


def test_a_spec_with_the_default_epilogue_compiles():
    a, b = single(4, 3), single(3, 8)
    torch.testing.assert_close(compiled(lambda: qgemm.matmul(Spec(), a=a, b=b))(), a @ b)


def test_compiled_code_notices_another_spec_constant_or_number():
    def scaled_by(factor):
        @qgemm.epilogue
        def scaled(acc, shift: ql.Scalar, power: ql.constexpr):
            return factor * acc**power + shift

        return Spec(epilogue=scaled)

    tensors = operands(4, 8, 3, dtype=torch.float32)
    fast = compiled(lambda spec, **more: qgemm.matmul(spec, tensors, **more))
    double, triple = scaled_by(2), scaled_by(3)
    for spec, shift, power in [
        (double, 0.5, 1), (triple, 0.5, 1), (triple, 0.5, 2), (triple, 1.5, 2), (triple, 2.5, 3),
    ]:  # fmt: skip
        more = {"shift": shift, "power": power}
        torch.testing.assert_close(fast(spec, **more), qgemm.reference(spec, tensors | more))


def test_compiled_code_tells_closures_apart():
    @qgemm.epilogue
    def applying(acc, function: ql.constexpr):
        return function(acc)

    def times(factor):
        return lambda x: factor * x

    spec, ones = Spec(epilogue=applying), torch.ones(2, 2)
    fast = compiled(lambda function: qgemm.matmul(spec, a=ones, b=ones, function=function))
    assert [fast(function)[0, 0] for function in (times(1), times(3))] == [2, 6]


def test_a_compiled_product_writes_out():
    tensors, total = operands(4, 8, 3, dtype=torch.float32), single(4, 8)
    expected = total + tensors["a"] @ tensors["b"]
    spec = Spec()
    compiled(lambda out: qgemm.matmul(spec, tensors, c=out, out=out))(total)
    torch.testing.assert_close(total, expected)


class Model(torch.nn.Module):
    def __init__(self, fp8=False):
        super().__init__()
        self.router, self.mlp = qt.Linear(16, 4, fp8=fp8), qt.GatedMLP(16, 24, ql.gelu, fp8=fp8)
        self.experts, self.head = qt.Experts(4, 16, 8, fp8=fp8), qt.Linear(16, 30)

    def forward(self, x, target):
        weights, ids = self.router(x).softmax(-1).topk(2)
        x = self.mlp(x + self.experts(x, ids, weights))
        return qt.linear_cross_entropy(x, self.head.weight, target, self.head.bias)


def parameter_gradients(model, run, tokens=9):
    torch.manual_seed(tokens)
    loss = run(single(tokens, 16), torch.randint(30, (tokens,)))
    parameters = dict(model.named_parameters())
    return dict(zip(parameters, torch.autograd.grad(loss, [*parameters.values()]), strict=True))


@pytest.mark.parametrize("fp8", [False, True])
def test_a_whole_model_compiles_once_for_every_token_count(fp8):
    model, backend = Model(fp8), CompileCounterWithBackend("aot_eager")
    fast = compiled(model, backend=backend, dynamic=True)
    for tokens in (9, 21, 50):
        eager = parameter_gradients(model, model, tokens)
        assert_near(parameter_gradients(model, fast, tokens), eager, 1e-5)
    # Dynamo drops its first trace, once it finds that the loss's floats must be constants.
    assert sum(bool(module.graph.nodes) for module in backend.graphs) == 1


def test_inductor_takes_the_operators():
    layer, x = qt.GatedMLP(16, 24), single(5, 16)
    fast = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    ours, eager = (gradients(lambda t, f=f: f(t["x"]), leaves({"x": x})) for f in (fast, layer))
    assert_near(ours, eager, 1e-6)


def test_an_exported_program_runs_in_another_process(tmp_path):
    layer, x = qt.GatedMLP(16, 24, ql.tanh), single(5, 16)
    torch.export.save(torch.export.export(layer.requires_grad_(False), (x,)), tmp_path / "mlp.pt2")
    torch.save((x, layer(x)), tmp_path / "case.pt")
    script = """
import sys, torch, qgemm
qgemm.matmul(qgemm.Spec(), a=torch.ones(2, 2), b=torch.ones(2, 2))
assert not {"qgemm.torch", "torch._dynamo"} & sys.modules.keys()
import qgemm.torch
x, y = torch.load("case.pt")
print(torch.allclose(torch.export.load("mlp.pt2").module()(x), y, atol=1e-6))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"True\n"


@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["eager", "compiled"])
def test_autocast(wrap):
    layer, x = qt.GatedMLP(16, 24, bias=True), single(5, 16)
    with torch.autocast("cpu", torch.bfloat16), launches() as calls:
        y = wrap(layer)(x)
        found = torch.autograd.grad(y.sum(), layer.gate_up_proj.weight)[0]
        assert qgemm.matmul(Spec(), a=x.double(), b=x.T.double()).dtype == torch.float64
    assert (y.dtype, found.dtype) == (torch.bfloat16, torch.float32)
    assert {call.arguments["a"].dtype for call in calls[:-1]} == {torch.bfloat16}
    exact = torch.autograd.grad(layer(x).sum(), layer.gate_up_proj.weight)[0]
    assert_near({"weight": found}, {"weight": exact}, 2e-2)


def test_autocast_casts_only_wide_operands_and_not_with_out_or_a_plan():
    tensors = operands(4, 8, 16, dtype=torch.float32) | {"bias": single(8)}
    spec, plan = Spec(out_dtype=torch.float32), qgemm.plan(Spec(), tensors)
    exact = qgemm.matmul(spec, tensors)
    rounded = qgemm.matmul(spec, tensors | {name: tensors[name].bfloat16() for name in "ab"})
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(qgemm.matmul(spec, tensors), rounded)
        assert torch.equal(qgemm.matmul(spec, tensors, out=single(4, 8)), exact)
        assert torch.equal(qgemm.matmul(Spec(), tensors, plan=plan), exact)
        assert torch.equal(qgemm.reference(spec, tensors), exact)


def keep_products(context, operator, *arguments, **keywords):
    kept = operator is torch.ops.qgemm.matmul.default
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("selective", [False, True])
def test_checkpointing(selective):
    model, options = Model(), {"use_reentrant": False}
    if selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, keep_products)
    with launches() as plain:
        expected = parameter_gradients(model, model)
    with launches() as repeated:
        found = parameter_gradients(model, partial(checkpoint, model, **options))
    assert_near(found, expected, 0)
    layers_again = sum(call.epilogue.name == "gate" for call in repeated) - 2
    assert layers_again == (0 if selective else 2) and len(repeated) >= len(plain)


def test_inference_mode_stores_no_preactivation():
    model, x, target = Model(), single(9, 16), ints([3] * 9)
    with torch.inference_mode(), launches() as calls:
        loss = model(x, target)
    assert not loss.requires_grad
    assert all(sum(output.is_matrix for output in call.program.outputs) <= 1 for call in calls)
    torch.testing.assert_close(loss, model(x, target).detach())
