"""The reference against torch, written out by hand."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_close, ints, offsets, rand
from random_epilogues import random_case

import qgemm
import qgemm.language as ql
from qgemm import Spec, epilogues, reference


def wide(*shape):
    return rand(*shape, dtype=torch.float64)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=True)


def test_linear_with_broadcast_batches():
    a, b, c, bias = wide(2, 1, 5, 7), wide(3, 7, 4), wide(5, 4), wide(3, 4)
    tensors = {"a": a, "b": b, "c": c, "bias": bias, "alpha": 2, "beta": wide(1).fill_(0.5)}
    same(reference(Spec(), tensors), 2 * (a @ b) + 0.5 * c + bias[:, None])
    same(reference(Spec(), {"a": a, "b": b, "c": c}), a @ b + c)
    same(reference(Spec(), {"a": a, "b": b, "c": c * torch.nan, "beta": 0}), a @ b)


def test_sums_are_in_fp32_even_under_autocast():
    a, b = rand(32, 4096), rand(4096, 32)
    with torch.autocast(DEVICE, torch.bfloat16):
        result = reference(Spec(out_dtype=torch.float32), {"a": a, "b": b})
    assert_close(result, a.double() @ b.double())


def test_out_sets_the_dtype_and_may_be_c():
    a, b, c = rand(5, 7), rand(7, 4), rand(5, 4, dtype=torch.float32)
    expected = a.float() @ b.float() + c
    assert reference(Spec(), {"a": a, "b": b, "c": c, "out": c}) is c
    torch.testing.assert_close(c, expected)


def test_ragged_rows_with_gather():
    a, b, bias, index = wide(6, 7), wide(3, 7, 4), wide(3, 4), ints([0, 5, -1, 2, 6, 2, 1])
    tensors = {"a": a, "b": b, "bias": bias, "a_index": index, "cu_seqlens": offsets([2, 0, 3], 1)}
    zero = torch.zeros_like(bias[0])
    rows = [a[5] @ b[0] + bias[0], bias[0], a[2] @ b[2] + bias[2], bias[2], a[2] @ b[2] + bias[2]]
    spec = Spec(varlen="m", gather=True)
    same(reference(spec, tensors), torch.stack([zero, *rows, zero]))
    out = wide(7, 4).fill_(9)
    same(reference(spec, tensors | {"out": out}), torch.stack([zero + 9, *rows, zero + 9]))


def test_ragged_k_keeps_groups_apart():
    a, b = wide(5, 9), wide(9, 4)
    a[:, 3:], b[8] = torch.nan, torch.inf
    result = reference(Spec(varlen="k"), {"a": a, "b": b, "offs": ints([3, 3, 8])})
    same(result[:2], torch.stack([a[:, :3] @ b[:3], torch.zeros_like(result[0])]))
    index = ints([2, -1, 0, 0, 1, 1, 1, 1, 1])
    gathered = reference(
        Spec(varlen="k", gather=True), {"a": a, "b": b, "offs": ints([3]), "a_index": index}
    )
    same(gathered[0], a[:, [2, 0]] @ b[[0, 2]])


def test_masked_rows_and_their_reductions():
    @qgemm.epilogue
    def with_sums(acc):
        return acc, ql.sum(acc + 1, axis=0), ql.max(acc, axis=1), ql.max(acc, axis=0)

    a, b = wide(2, 5, 7), wide(2, 7, 4)
    a[0, 3:] = a[1] = torch.nan
    tensors = {"a": a, "b": b, "counts": ints([3, 0])}
    matrix, sums, row_max, column_max = reference(
        Spec(varlen="masked", epilogue=with_sums), tensors
    )
    product = a[0, :3] @ b[0]
    same(matrix, F.pad(product[None], (0, 0, 0, 2, 0, 1)))
    same(sums, F.pad((product + 1).sum(0)[None], (0, 0, 0, 1)))
    same(row_max, F.pad(product.amax(1)[None], (0, 2, 0, 1)))
    same(column_max, F.pad(product.amax(0)[None], (0, 0, 0, 1), value=-torch.inf))


def test_scatter_moves_rows_after_the_epilogue():
    a, b, c, out = wide(4, 7), wide(7, 3), wide(4, 3), wide(6, 3)
    expected = out.clone()
    expected[[5, 0]] = (a @ b + c)[[0, 2]]
    tensors = {"a": a, "b": b, "c": c, "out": out, "out_index": ints([5, -1, 0, 6])}
    same(reference(Spec(scatter=True), tensors), expected)


def test_symmetric_mirrors_the_lower_triangle():
    a, b = wide(5, 7), wide(7, 5)
    same(reference(Spec(symmetric=True), {"a": a, "b": b}), (a @ b).tril() + (a @ b).tril(-1).mT)


def test_rows_that_no_group_owns_put_no_nan_in_a_gradient():
    a, b = wide(8, 7), wide(3, 7, 4).requires_grad_()
    a[6:] = torch.nan
    tensors = {"a": a.requires_grad_(), "b": b, "cu_seqlens": offsets([2, 0, 4])}
    reference(Spec(varlen="m", epilogue=epilogues.swiglu), tensors).sum().backward()
    assert a.grad.isfinite().all() and b.grad.isfinite().all() and not b.grad[1].any()


@pytest.mark.parametrize("seed", range(150))
def test_random_epilogues(seed):
    a, b = rand(19, 24), rand(24, 96, scale=0.2)
    epilogue, arguments, expected = random_case(seed, a.double() @ b.double())
    results = reference(Spec(epilogue=epilogue), {"a": a, "b": b} | arguments)
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.dtype == (torch.float32 if wanted.dim() == 1 else wanted.dtype)
        assert_close(actual, wanted)


def oss_gate(gate, up):
    gate = gate.clamp(max=7.0)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7.0, 7.0) + 1)


ACTIVATIONS = {
    "relu": F.relu,
    "squared_relu": lambda z: F.relu(z).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
}
GATES = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate) * up,
    "reglu": lambda gate, up: F.relu(gate) * up,
    "clamped_swiglu": oss_gate,
}


def check_forward_and_backward(name, function, **options):
    a, b, bias = wide(9, 20), wide(20, 12), wide(12)
    z = (a @ b + bias).requires_grad_()
    y = function(z)
    tensors = {"a": a, "b": b, "bias": bias, **options}
    spec = Spec(epilogue=getattr(epilogues, name))
    same(reference(spec, tensors), y)
    same(reference(spec, tensors | {"keep_preactivation": True}), (z, y))

    upstream = {"a": wide(9, 5), "b": wide(5, y.shape[1])}
    y.backward(upstream["a"] @ upstream["b"])
    spec = Spec(epilogue=getattr(epilogues, f"{name}_backward"))
    same(reference(spec, upstream | {"preactivation": z.detach(), **options}), z.grad)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_match_autograd(name):
    check_forward_and_backward(name, ACTIVATIONS[name])


@pytest.mark.parametrize("name", GATES)
def test_gates_match_autograd(name):
    check_forward_and_backward(name, lambda z: GATES[name](z[:, ::2], z[:, 1::2]))
    check_forward_and_backward(name, lambda z: GATES[name](*z.chunk(2, 1)), halves=True)


def test_rotary():
    a, b, angles, positions = wide(5, 7), wide(7, 24), wide(9, 4), ints([8, 0, 3, 3, 1])
    tensors = {"a": a, "b": b, "cos": angles.cos(), "sin": angles.sin(), "head_dim": 8}
    spec, heads = Spec(epilogue=epilogues.rotary), (a @ b).view(5, 3, 8)
    turns = torch.polar(torch.ones_like(angles), angles)[:5, None]
    interleaved = torch.view_as_real(torch.view_as_complex(heads.view(5, 3, 4, 2)) * turns)
    same(reference(spec, tensors), interleaved.flatten(1))

    doubled = angles[positions].repeat(1, 2)[:, None]
    rotated = torch.cat([-heads[..., 4:], heads[..., :4]], -1)
    expected = heads * doubled.cos() + rotated * doubled.sin()
    same(reference(spec, tensors | {"halves": True, "positions": positions}), expected.flatten(1))


def test_cross_entropy():
    a, b, target = wide(5, 7), wide(7, 11), ints([0, 10, 3, 3, 7], torch.int64)
    total, chosen = reference(
        Spec(epilogue=epilogues.cross_entropy), {"a": a, "b": b, "target": target}
    )
    same(total - chosen, F.cross_entropy(a @ b, target, reduction="none"))


@pytest.mark.parametrize("kind", ["tensor", "channel"])
@pytest.mark.parametrize("scale", [-torch.inf, torch.nan])
def test_an_empty_k_is_zero_whatever_its_scales(kind, scale):
    def product(k, **more):
        a, b = (torch.ones(shape).to(torch.float8_e4m3fn) for shape in ((4, k), (k, 4)))
        shapes = [(), ()] if kind == "tensor" else [(4, 1), (1, 4)]
        a_scale, b_scale = (torch.full(shape, scale) for shape in shapes)
        spec = Spec(a_scale=kind, b_scale=kind, varlen="k" if more else None)
        return reference(spec, {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale} | more)

    assert not product(0).any()
    if kind == "tensor":
        groups = product(16, offs=ints([0, 16, 16]))
        assert not groups[::2].any()
        assert not groups[1].isfinite().any()
