"""1-D operands, as torch.matmul takes them."""

import pytest
import torch
from torch.testing import assert_close

import qgemm
import qgemm.language as ql
from qgemm import Spec, SpecError, epilogues

SHAPES = [((8,), (8,)), ((8,), (8, 5)), ((3, 8), (8,)), ((8,), (2, 1, 8, 1)), ((2, 3, 8), (8,))]


@qgemm.epilogue
def with_sums(acc, gain: ql.PerRow, bias: ql.PerColumn):
    y = acc * gain + bias
    return y, ql.sum(y, axis=1), ql.sum(y, axis=0)


@pytest.mark.parametrize(("left", "right"), [*SHAPES, ((0,), (0,))])
def test_every_entry_point(left, right):
    a, b = torch.randn(left), torch.randn(right)
    c = torch.randn_like(a @ b)
    tensors, expected, out = {"a": a, "b": b, "c": c}, a @ b + c, torch.empty_like(c)
    plan = qgemm.plan(Spec(), tensors)
    assert_close(qgemm.matmul(Spec(), tensors), expected)
    assert_close(qgemm.reference(Spec(), tensors), expected)
    assert_close(qgemm.matmul(plan.problem.spec, tensors, plan=plan), expected)
    assert qgemm.matmul(Spec(), tensors, out=out) is out
    assert_close(out, expected)
    assert qgemm.matmul(Spec(), a=a.to("meta"), b=b.to("meta")).shape == c.shape


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_gradients(left, right, compiled):
    def product(a, b):
        return qgemm.matmul(Spec(epilogue=epilogues.silu), a=a, b=b)

    if compiled:
        torch.compiler.reset()
        product = torch.compile(product, backend="aot_eager", fullgraph=True)
    operands = [torch.randn(shape, requires_grad=True) for shape in (left, right)]
    results = product(*operands), torch.nn.functional.silu(torch.matmul(*operands))
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.square().sum(), operands) for y in results))


def test_vectors_and_reductions_lack_the_same_axes():
    spec, x, w = Spec(epilogue=with_sums), torch.randn(8), torch.randn(2, 8, 5)
    each, line = torch.randn(2), torch.randn(5)
    y = x @ w * each[:, None] + line
    assert_close(qgemm.matmul(spec, a=x, b=w, gain=each, bias=line), (y, y.sum(1), y))
    y = w.mT @ x * line + each[:, None]
    assert_close(qgemm.matmul(spec, a=w.mT, b=x, gain=line, bias=each), (y, y, y.sum(1)))


def test_a_vector_meets_quantised_weights():
    x, (w, scales) = torch.randn(32).bfloat16(), qgemm.quantize(torch.randn(32, 4), "mx", "e4m3", 0)
    product = qgemm.matmul(Spec(b_scale="mx"), a=x, b=w, b_scale=scales)
    assert_close(product, qgemm.matmul(Spec(b_scale="mx"), a=x[None], b=w, b_scale=scales)[0])


@pytest.mark.parametrize(
    ("fields", "name", "cause"),
    [
        ({"varlen": "m"}, "a", "varlen='m'"),
        ({"gather": True}, "a", "gather=True"),
        ({"symmetric": True}, "b", "symmetric=True"),
        ({"a_scale": "channel"}, "a", "a_scale='channel'"),
        ({"epilogue": epilogues.swiglu}, "b", "splits or joins"),
    ],
)
def test_refusals(fields, name, cause):
    tensors = {"a": torch.ones(8, 8), "b": torch.ones(8, 8), name: torch.ones(8)}
    with pytest.raises(SpecError, match=rf"{name} has shape \(8,\); with .*{cause}"):
        qgemm.matmul(Spec(**fields), tensors)
