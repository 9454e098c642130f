"""Returned reductions on CPU tensors, against torch."""

import math

import pytest
import torch
from harness import meta

import qgemm
import qgemm.language as ql
from qgemm import Spec

NAN, INF = math.nan, math.inf


def of_tile(function, x, **tensors):
    """Reduces exactly these values."""

    @qgemm.epilogue
    def reduced(acc, x: ql.Tile):
        return function(x)

    varlen = "masked" if "counts" in tensors else "m" if "offs" in tensors else None
    groups = len(next(iter(tensors.values()))) if varlen else 0
    a, b = torch.zeros(*x.shape[:-1], 1), torch.zeros(*[groups] * bool(varlen), 1, x.shape[-1])
    return qgemm.matmul(Spec(epilogue=reduced, varlen=varlen), a=a, b=b, x=x, **tensors)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("min", torch.amin),
        ("mean", torch.mean),
        ("argmax", torch.argmax),
        ("argmin", torch.argmin),
    ],
)
def test_as_in_torch(name, meaning, axis):
    x = torch.randint(3, (2, 9, 7)).float()
    x[0, 2, 3:5], x[0, 4], x[1, 1, 1], x[1, :, 5] = NAN, -INF, INF, -0.0
    assert_same(of_tile(lambda x: getattr(ql, name)(x, axis), x), meaning(x, axis - 2))


def test_a_group_counts_its_own_rows():
    def down(x):
        return ql.mean(x, 0), ql.argmax(x, 0), ql.min(x, 0)

    x = torch.tensor([1.0, 3.0, -INF, 9.0, 9.0])[:, None]
    ragged = of_tile(down, x, offs=torch.tensor([2, 2, 3]))
    slabs = torch.stack([x[:3], x[:3], x[2:]])
    masked = of_tile(down, slabs, counts=torch.tensor([2, 0, 1]))
    for results in (ragged, masked):
        expected = [2.0, NAN, -INF], [1, -1, 0], [1.0, INF, -INF]
        assert_same([x[:, 0] for x in results], list(map(torch.tensor, expected)))


def test_topk_is_sorted_and_breaks_ties_by_index():
    x = torch.tensor([[0.0, 2.0, NAN, -0.0, 2.0, -INF, INF], [-INF] * 7, [-0.0, 0.0] * 3 + [1.0]])
    values, indices = of_tile(lambda x: ql.topk(x, 6), x)
    assert indices.tolist() == [[2, 6, 1, 4, 0, 3], [0, 1, 2, 3, 4, 5], [6, 0, 1, 2, 3, 4]]
    assert_same(values, x.topk(6).values)
    ragged = of_tile(lambda x: ql.topk(x, 2).indices, x, offs=torch.tensor([1]))
    assert ragged.tolist() == [[2, 6], [0, 0], [0, 0]]


@pytest.mark.parametrize("with_indices", [False, True])
def test_topk_passes_its_gradient_to_the_chosen(with_indices):
    @qgemm.epilogue
    def top(acc, bias: ql.PerColumn):
        return ql.topk(ql.silu(acc + bias), 3)[: 1 + with_indices]

    a, b, bias = (torch.randn(x, requires_grad=True) for x in [(2, 5, 4), (4, 9), (9,)])
    ours = qgemm.matmul(Spec(epilogue=top), a=a, b=b, bias=bias)[0]
    theirs, seed = torch.nn.functional.silu(a @ b + bias).topk(3).values, torch.randn(2, 5, 3)
    assert_same(*(torch.autograd.grad(y, (a, b, bias), seed) for y in (ours, theirs)))


def test_integers_are_exact_on_request():
    x = torch.tensor([[2**40 + 1, 2**40 + 2, 2**40, 2**40 + 2]])
    exact = [lambda x, f=f: f(x, 1, dtype=torch.int64) for f in (ql.sum, ql.min, ql.max)]
    results = of_tile(lambda x: [f(x) for f in (*exact, ql.argmax, ql.argmin)], x)
    assert [r.item() for r in results] == [2**42 + 5, 2**40, 2**40 + 2, 1, 2]
    assert {r.dtype for r in results} == {torch.int64}
    assert of_tile(lambda x: ql.max(x, 1), x).dtype == torch.float32
    assert of_tile(lambda x: ql.sum(x > 2**40, 1, dtype=torch.int64), x).tolist() == [3]


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("needs integers or booleans", lambda x: ql.sum(x, 1, dtype=torch.int64)),
        ("dtype is torch.int32", lambda x: ql.max(x, 1, dtype=torch.int32)),
        ("k is 33", lambda x: ql.topk(x, 33)),
        ("k = 9, but its value has 8 columns", lambda x: ql.topk(x, 9)),
        ("ql.argmax can only be returned", lambda x: x + ql.argmax(x)),
    ],
)
def test_mistakes(message, function):
    with pytest.raises(qgemm.SpecError, match=message):
        of_tile(function, torch.ones(2, 8))


@pytest.mark.parametrize("varlen", [None, "m", "masked"])
def test_gradients(varlen):
    @qgemm.epilogue
    def reduced(acc):
        return ql.mean(acc * acc, 0), ql.mean(acc, 1), ql.min(acc, 0), ql.min(acc, 1)

    groups = {"m": {"offs": torch.tensor([1, 4])}, "masked": {"counts": torch.tensor([9, 2])}}
    a = torch.randn(*[2] * (varlen != "m"), 5, 2, dtype=torch.float64, requires_grad=True)
    b = torch.randn(2, 2, 3, dtype=torch.float64, requires_grad=True)
    spec = Spec(epilogue=reduced, varlen=varlen)
    assert torch.autograd.gradcheck(
        lambda a, b: qgemm.matmul(spec, a=a, b=b, **groups.get(varlen, {})), (a, b), fast_mode=True
    )


@qgemm.epilogue
def nearest(acc, squares: ql.PerColumn):
    return ql.argmin(squares - 2 * acc), ql.mean(acc, 0), ql.topk(acc, 32)


@pytest.mark.parametrize("target", ["h100", "b200", "rtx5090"])
@pytest.mark.sampled(1)
def test_they_compile_without_spills(target):
    tensors = {"a": meta(4096, 128), "b": meta(4096, 128).mT, "squares": meta(4096)}
    plan = qgemm.plan(Spec(epilogue=nearest), tensors, target, tile=(128, 64))
    assert qgemm.Plan.from_json(plan.to_json()) == plan
    assert qgemm.compile(plan).resources == (plan.config.launch_registers, 0, plan.smem_bytes)
