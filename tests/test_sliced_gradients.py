"""The backward pass of an epilogue that returns only reductions never holds the whole matrix."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from harness import DEVICE, meta, rand
from training import MODES, assert_near, gradients, launches, leaves, product_in, random_product

import qgemm
import qgemm.language as ql
from qgemm import Spec, epilogues
from qgemm.frontend import slicing
from qgemm.frontend.ir.program import Columns

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="float64 runs on the CPU alone")
wide = partial(rand, dtype=torch.float64)


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(slicing, "_LEAST_BYTES", 0)


def check_sliced(spec, tensors, function=qgemm.matmul, tolerance=1e-9):
    expected = gradients(partial(qgemm.reference, spec), leaves(tensors))
    with launches() as calls:
        assert_near(gradients(partial(function, spec), leaves(tensors)), expected, tolerance)
    return any(max(call.shapes[:3]) == 256 for call in calls)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("axis", [0, 1])
def test_random_reductions_in_every_mode(small_slices, mode, axis):
    seed, sizes = 2 * MODES.index(mode) + axis, [{"m": 600}, {"n": 640}][axis]
    spec, tensors = random_product(seed, mode, **sizes)
    program, turn = spec.epilogue.program, MODES.index(mode)
    choices = [("logsumexp", axis), ("max", 1 - axis), ("mean", axis), ("logsumexp", 1 - axis)]
    outputs = tuple(
        replace(output, dtype="float32", reduction=name, axis=along)
        for i, output in enumerate(program.outputs)
        for name, along in [choices[(turn + i) % 4]]
    )
    traced = replace(spec.epilogue, program=replace(program, outputs=outputs))
    halved = any(0 in (x.columns or Columns()).folds for x in program.nodes)
    assert check_sliced(replace(spec, epilogue=traced), tensors) == (axis == 0 or not halved)


@qgemm.epilogue
def placed(acc, scale: ql.Blocks(48, 96), target: ql.PerRow):
    gate, up = ql.split_halves(ql.dropout(acc * scale, 0.25, 7), block=32)
    return *epilogues.cross_entropy(gate * up, target), ql.argmax(acc, axis=1)


@pytest.mark.parametrize(("m", "n"), [(800, 64), (9, 800)])
def test_positions_count_on_across_slices_and_second_derivatives_follow(small_slices, m, n):
    tensors = product_in("dense", m, n, 8)[1] | {"scale": wide(-(-m // 48), -(-n // 96))}
    tensors["target"], spec = torch.randint(n // 2, (m,)), Spec(epilogue=placed)

    def slope(matmul, spec, tensors):
        logsumexp, chosen, _ = matmul(spec, tensors)
        wanted = tensors["a"], tensors["b"]
        return torch.autograd.grad((logsumexp - chosen).square().sum(), wanted, create_graph=True)

    expected = gradients(partial(slope, qgemm.reference, spec), leaves(tensors, "ab"))
    with launches() as calls:
        actual = gradients(partial(slope, qgemm.matmul, spec), leaves(tensors, "ab"))
    assert_near(actual, expected, 1e-9)
    assert any(max(call.shapes[:2]) == 768 for call in calls)


def test_slices_under_torch_compile(small_slices):
    torch.compiler.reset()
    compiled = torch.compile(qgemm.matmul, fullgraph=True, backend="aot_eager")
    tensors = product_in("dense", 24, 640, 8, torch.float32)[1]
    tensors["target"] = torch.randint(640, (24,))
    assert check_sliced(Spec(epilogue=epilogues.cross_entropy), tensors, compiled, 1e-5)


@pytest.mark.parametrize(
    "function",
    [lambda acc: ql.logsumexp(acc, 1), lambda acc: ql.max(acc, 1), lambda acc: ql.sum(acc**2, 0)],
    ids=["logsumexp", "max", "column sums"],
)
def test_a_vocabulary_is_held_a_sixteenth_at_a_time(function):
    m, n = 32768, 151936
    a, weight = meta(m, 64).requires_grad_(), meta(n, 64).requires_grad_()
    with launches() as calls:
        qgemm.matmul(Spec(epilogue=qgemm.epilogue(function)), a=a, b=weight.T).sum().backward()
    assert max(torch.Size(x.shape).numel() for call in calls for x in call.results) < m * n / 15
    assert weight.grad.shape == weight.shape


@pytest.mark.parametrize(("m", "n"), [(600, 64), (9, 640)])
@pytest.mark.parametrize("weight", ["mxfp4", "int4", "fp8 blocks"])
def test_a_frozen_quantised_weight_with_an_adapter(small_slices, weight, m, n):
    spec, w = Spec(epilogue=epilogues.cross_entropy), rand(n, 128, scale=0.1)
    if weight == "fp8 blocks":
        b, scale = qgemm.quantize(w, "128x128", torch.float8_e4m3fn)
        spec, frozen = replace(spec, b_scale="128x128"), {"b": b.T, "b_scale": scale.T}
        exact = qgemm.dequantize(b, scale, "128x128")
    else:
        frozen = {"b": qgemm.PackedWeight.quantize(w, weight)}
        exact = frozen["b"].dequantize()
    tensors = {"a": rand(m, 128), "a2": rand(m, 8), "b2": rand(8, n, scale=0.1)}
    tensors["target"] = torch.randint(n, (m,))

    def plain(given):
        return qgemm.reference(Spec(epilogue=spec.epilogue), given | {"b": exact.double().T})

    expected = gradients(plain, leaves(tensors, dtype=torch.float64))
    with launches() as calls:
        actual = gradients(lambda given: qgemm.matmul(spec, given | frozen), leaves(tensors))
    assert_near(actual, expected, 1e-2)
    assert any(max(call.shapes[:2]) == 256 for call in calls)


@pytest.mark.parametrize(
    "function",
    [
        lambda acc: ql.topk(acc, 4),
        lambda acc: ql.sum(acc * ql.exp(acc - ql.logsumexp(acc, axis=1, keepdim=True)), axis=1),
    ],
    ids=["topk", "keepdim"],
)
def test_what_needs_whole_rows_is_sliced_by_rows(small_slices, function):
    fields, tensors = product_in("m", 300, 320, 8)
    spec = Spec(epilogue=qgemm.epilogue(function), **fields)
    expected = gradients(partial(qgemm.reference, spec), leaves(tensors))
    with launches() as calls:
        assert_near(gradients(partial(qgemm.matmul, spec), leaves(tensors)), expected, 1e-9)
    assert 256 in [call.shapes.m for call in calls]
