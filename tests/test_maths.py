"""The language's functions and random numbers, through the reference."""

import math

import pytest
import torch
from extremes import FUNCTIONS, assert_like_torch, extremes
from harness import DEVICE, meta, offsets, operands

import qgemm
import qgemm.language as ql
from qgemm import Spec, SpecError
from qgemm.testing.epilogues import noisy


def over(function, x, **arguments):
    """`function` of a matrix and a seed, as an epilogue."""

    @qgemm.epilogue
    def applied(acc, x: ql.Tile, seed: ql.Scalar = 0):
        return function(x, seed)

    a, b = (x.detach().new_zeros(shape) for shape in ((*x.shape[:-1], 8), (8, x.shape[-1])))
    return qgemm.matmul(Spec(epilogue=applied), a=a, b=b, x=x, **arguments)


def rand(seed, *shape):
    return over(lambda x, seed: ql.rand(seed), torch.empty(shape, device=DEVICE), seed=seed)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_torchs_at_the_extremes(name):
    (ours, torchs), x = FUNCTIONS[name], extremes()["x"].requires_grad_()
    y, exact = over(lambda x, _: ours(x), x), x.detach().double().requires_grad_()
    assert_like_torch(name, y.detach(), x.detach())
    (actual,), (wanted,) = (
        torch.autograd.grad(y.sum(), x),
        torch.autograd.grad(torchs(exact).sum(), exact),
    )
    torch.testing.assert_close(actual, wanted.float(), rtol=1e-5, atol=2e-6, equal_nan=True)


def test_rounding_leaves_integers_exact():
    big = torch.full((1, 8), -(2**60) - 1, device=DEVICE)

    @qgemm.epilogue
    def rounded(acc, x: ql.Tile):
        return (ql.floor(ql.ceil(ql.round(x))) * ql.sign(x)).detach().to(torch.int64)

    a = torch.ones(8, 8, device=DEVICE)
    assert torch.equal(qgemm.matmul(Spec(epilogue=rounded), a=a[:1], b=a, x=big), -big)


def test_random_numbers_keep_their_bits():
    """A stored seed must give the same dropout in every release."""
    assert (rand(2**40 + 7, 2, 2, 2) * 2**32).long().flatten().tolist() == [
        1010825664,
        904717696,
        77003728,
        3443966720,
        3773230848,
        4246224640,
        3355392000,
        1719787008,
    ]


def test_random_numbers_depend_on_their_place_alone():
    whole = rand(5, 3, 40, 72)
    assert torch.equal(rand(torch.tensor([5], device=DEVICE), 2, 9, 33), whole[:2, :9, :33])
    a, b = torch.ones(40, 8, device=DEVICE), torch.ones(3, 8, 72, device=DEVICE)
    spec = Spec(varlen="m", epilogue=qgemm.epilogue(lambda acc: ql.rand(5)))
    ragged = qgemm.matmul(spec, a=a, b=b, cu_seqlens=offsets([7, 0, 33]))
    assert torch.equal(ragged, torch.cat([whole[0, :7], whole[2, 7:]]))


def test_random_numbers_are_uniform_and_unrelated():
    def score(x, y):  # a standard normal, if they are unrelated
        return abs(((x - 0.5) * (y - 0.5)).mean()) * 12 * math.sqrt(x.numel())

    u = rand(0, 2, 256, 1024)
    counts = torch.histc(u, 256, 0, 1)
    assert u.min() > 0 and u.max() < 1 and 170 < ((counts - 2048) ** 2 / 2048).sum() < 350
    pairs = [(u[0], u[1]), (u[:, 1:], u[:, :-1])]
    pairs += [(u[..., lag:], u[..., :-lag]) for lag in (1, 2, 8, 233, 256)]
    seeds = [*(2**bit for bit in range(63)), -(2**63)]
    pairs += [(u[0, :16, :256], rand(seed, 16, 256)) for seed in seeds]
    assert max(score(*pair) for pair in pairs) < 4


@pytest.mark.parametrize("p", [0, 0.3, 1])
@pytest.mark.parametrize("traced", [False, True])
def test_dropout_draws_its_mask_again_and_saves_none(p, traced):
    x, saved = torch.randn(32, 64, device=DEVICE, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = over(lambda x, seed: ql.dropout(x, seed * 0 + p if traced else p, seed), x, seed=9)
    scale = torch.where(rand(9, 32, 64) >= p, 1 / (1 - p or 1), 0)
    torch.testing.assert_close(y, x * scale)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], scale)
    assert saved == []


@pytest.mark.parametrize(
    ("dtype", "low", "step"),
    [
        (torch.bfloat16, 1.0, 2**-7),
        (torch.bfloat16, -3.0, -(2**-6)),
        (torch.float16, 1000.0, 0.5),
        (torch.float16, -(2**-22), -(2**-24)),
        (torch.int8, -5, 1),
    ],
    ids=str,
)
def test_stochastic_rounding_has_no_bias_even_after_a_dropout(dtype, low, step):
    x = torch.full((128, 512), low + 0.2 * step, device=DEVICE)
    y = over(lambda x, seed: x.to(dtype, seed=seed), x, seed=3)
    assert y.dtype == dtype and set(y.unique().tolist()) == {low, low + step}
    assert (y[rand(3, 128, 512) >= 0.5] != low).float().mean() == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_stochastic_rounding_keeps_exact_values_and_passes_gradients(dtype):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(dtype).float().reshape(256, 256)
    y = over(lambda x, seed: x.to(dtype, seed=seed), x.requires_grad_(), seed=1)
    torch.testing.assert_close(y.float(), x, rtol=0, atol=0, equal_nan=True)
    assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("seed is a float", lambda x, seed: ql.rand(seed * 0.5)),
        ("p is 1.5", lambda x, seed: ql.dropout(x, 1.5, seed)),
        ("no meaning for bool", lambda x, seed: x.to(torch.bool, seed=seed)),
        ("no 'sofplus'; the nearest that it has is ql.softplus", lambda x, _: ql.sofplus(x)),
        ("the nearest is ql.max", lambda x, _: x.amax(1)),
        (r"the nearest is x.to\(torch.float16\)", lambda x, _: x.half()),
        ("no 'clip'; the nearest that it has is ql.clamp", lambda x, _: ql.clip(x, 0, 1)),
    ],
)
def test_mistakes(message, function):
    with pytest.raises(SpecError, match=message):
        over(function, torch.ones(8, 8, device=DEVICE))


@pytest.mark.parametrize("target", ["h100", "b200", "rtx5090"])
def test_the_functions_compile_without_spills(target):
    plan = qgemm.plan(
        Spec(epilogue=noisy), {"a": meta(64, 64), "b": meta(64, 64), "seed": 1}, target
    )
    assert qgemm.compile(plan).resources[1] == 0


@pytest.mark.parametrize("halves", [False, True])
def test_rotary_leaves_the_columns_of_v_alone(halves):
    angles, spec = torch.randn(8, 8, device=DEVICE), Spec(epilogue=qgemm.epilogues.rotary)
    tensors = operands(8, 48, 16) | {"cos": angles.cos(), "sin": angles.sin()}
    tensors |= {"head_dim": 16, "halves": halves}
    q_and_k, v = qgemm.matmul(spec, tensors, columns=32).split(32, dim=1)
    assert torch.equal(q_and_k, qgemm.matmul(spec, tensors)[:, :32])
    assert torch.equal(v, qgemm.matmul(Spec(), a=tensors["a"], b=tensors["b"])[:, 32:])
    for columns, message in ((24, "whole heads"), (64, "b has 48 columns")):
        with pytest.raises(SpecError, match=message):
            qgemm.matmul(spec, tensors, columns=columns)


def test_a_seed_may_be_unsigned():
    assert torch.equal(rand(2**64 - 3, 8, 8), rand(-3, 8, 8))
    with pytest.raises(SpecError, match="needs to fit in 64 bits"):
        rand(2**64, 8, 8)


def test_print_shows_each_run_of_the_reference_and_leaves_the_kernel_alone(capsys):
    def doubling(loud):
        def doubled(acc, only_printed: ql.PerRow):
            if loud:
                ql.print("first {0}", acc + only_printed)
            return acc * 2

        return Spec(epilogue=qgemm.epilogue(doubled))

    a, spec = torch.ones(1, 8, requires_grad=True), doubling(True)
    tensors = {"a": a, "b": a.detach().T, "only_printed": torch.ones(1)}
    plan = qgemm.plan(spec, tensors, "h100")
    assert plan.config == qgemm.plan(doubling(False), tensors, "h100").config
    assert qgemm.matmul(plan.problem.spec, tensors).item() == 16
    qgemm.matmul(spec, tensors).backward()
    qgemm.matmul(spec, tensors, plan=plan)
    assert capsys.readouterr().out == "first {0}: tensor([[9.]])\n" * 2
