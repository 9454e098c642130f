"""Hard inputs that the tests of each mode leave out."""

import pytest
import torch
from harness import DEVICE, assert_close, ints, offsets, operands, rand, run

import qgemm
import qgemm.language as ql
from qgemm import Spec, SpecError

pytestmark = [pytest.mark.gpu, pytest.mark.other_pins]


@pytest.mark.parametrize("varlen", ["m", "k"])
def test_nan_and_infinity_stay_in_their_own_group(varlen):
    sizes = [1, 6, 123, 70, 129]
    x, spans = rand(sum(sizes), 136), torch.arange(sum(sizes), device=DEVICE).split(sizes)
    b = rand(5, 136, 72) if varlen == "m" else rand(sum(sizes), 72)
    for group, value in ((1, torch.nan), (3, torch.inf)):
        x[spans[group]] = b[group if varlen == "m" else spans[group]] = value
    tensors = {"a": x if varlen == "m" else x.mT, "b": b, "cu_seqlens": offsets(sizes)}
    result = run(Spec(varlen=varlen), tensors)
    for group in (0, 2, 4):
        rows = spans[group]
        if varlen == "m":
            assert_close(result[rows], x[rows].double() @ b[group].double())
        else:
            assert_close(result[group], x[rows].double().mT @ b[rows].double())


@pytest.mark.runtime
@pytest.mark.parametrize("far", ["rows", "batches", "groups"])
def test_strides_of_more_than_two_billion_elements(far):
    stride, size = 2**31 + 64, 64 * 64
    memory = torch.empty(stride + 4 * size, dtype=torch.bfloat16, device=DEVICE)
    shape, strides = ((2, 64), (stride, 1)) if far == "rows" else ((2, 64, 64), (stride, 64, 1))
    a, b, c, out = (memory.as_strided(shape, strides, i * size).normal_() for i in range(4))
    if far == "groups":
        a = rand(100, 64)
        result = run(Spec(varlen="m"), {"a": a, "b": b, "cu_seqlens": offsets([50, 50])})
        assert_close(result, (a.view(2, 50, 64).double() @ b.double()).flatten(0, 1))
    else:
        b = rand(64, 64) if far == "rows" else b
        expected = a.double() @ b.double() + c
        assert_close(run(Spec(), {"a": a, "b": b, "c": c, "out": out}), expected)


def negated(value):
    """The same value and strides, with the opposite in memory."""
    return torch._neg_view(-value)


@pytest.mark.runtime
@pytest.mark.parametrize("name", ["a", "b", "c"])
@pytest.mark.parametrize("entry", ["matmul", "kernel"])
def test_a_tensor_is_read_by_its_value(name, entry):
    tensors = operands(64, 64, 64) | {"c": rand(64, 64)}
    if entry == "kernel":
        product = qgemm.compile(qgemm.plan(Spec(), tensors))
    else:
        product = lambda given: qgemm.matmul(Spec(), given)  # noqa: E731
    value = tensors[name]
    zero = torch._efficientzerotensor((64, 64), dtype=value.dtype, device=DEVICE)
    zero = zero.mT if name == "b" else zero
    expected, without = product(tensors), product(tensors | {name: torch.zeros_like(value)})
    for _ in range(2):  # each follows a plain call that looks the same
        assert torch.equal(product(tensors), expected)
        assert torch.equal(product(tensors | {name: negated(value)}), expected)
        assert torch.equal(product(tensors | {name: zero}), without)


@pytest.mark.runtime
def test_the_imaginary_part_of_a_conjugate():
    c = torch.full((16, 16), 1j, device=DEVICE).conj().imag
    zeros = torch.zeros(16, 16, dtype=torch.bfloat16, device=DEVICE)
    assert (qgemm.matmul(Spec(), a=zeros, b=zeros, c=c) == -1).all()


@pytest.mark.runtime
@pytest.mark.parametrize("name", ["cu_seqlens", "a_index", "alpha", "bias", "out"])
def test_negated_indices_scalars_and_outputs(name):
    spec = Spec(varlen="m", gather=True)
    tensors = operands(64, 64, 64, b_batch=(2,)) | {"cu_seqlens": offsets([20, 30])}
    tensors |= {"a_index": ints(list(range(63, -1, -1))), "bias": rand(64)}
    tensors |= {"alpha": torch.full((), 2.0, device=DEVICE), "out": rand(64, 64)}
    expected = qgemm.matmul(spec, tensors | {"out": tensors["out"].clone()})
    tensors[name] = negated(tensors[name])
    for _ in range(2):
        assert qgemm.matmul(spec, tensors) is tensors["out"]
        assert torch.equal(tensors["out"].resolve_neg(), expected)


@pytest.mark.runtime
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("more", [{}, {"alpha": 2.0}])
def test_a_freed_tensor_is_refused_after_a_good_call(offset, more):
    tensors = operands(64, 64, 64) | {"a": rand(2, 64, 64)[offset]} | more
    qgemm.matmul(Spec(), tensors)
    tensors["a"].untyped_storage().resize_(0)
    for entry in (qgemm.matmul, qgemm.autotune):
        try:  # pytest would print the tensor, were it to report a traceback through it
            entry(Spec(), tensors)
            message = "accepted"
        except Exception as error:
            message = repr(error)
        assert message.startswith("SpecError")
        assert "was freed" in message


@pytest.mark.runtime
def test_autotune_takes_a_zero_tensor_and_a_vector(monkeypatch, tmp_path):
    monkeypatch.setenv("QGEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    tensors = operands(1, 64, 64)
    tensors["a"] = negated(tensors["a"][0])
    tensors["c"] = torch._efficientzerotensor((64,), dtype=torch.bfloat16, device=DEVICE)
    plan = qgemm.autotune(Spec(), tensors, candidates=1)
    expected = tensors["a"].resolve_neg().double() @ tensors["b"].double()
    assert_close(qgemm.matmul(Spec(), tensors, plan=plan)[None], expected[None])


@pytest.mark.runtime
def test_a_constexpr_that_changes():
    factors = [2.0]

    def times(x):
        return x * factors[0]

    @qgemm.epilogue
    def applying(acc, fn: ql.constexpr = times):
        return fn(acc)

    spec, tensors = Spec(epilogue=applying), operands(64, 64, 64)
    kernel = qgemm.compile(qgemm.plan(spec, tensors | {"fn": times}))
    doubled = kernel(tensors | {"fn": times})
    for factors[0] in (2.0, 2.0, 4.0):
        assert torch.equal(qgemm.matmul(spec, tensors), doubled * factors[0] / 2)
        assert torch.equal(qgemm.matmul(spec, tensors, fn=times), doubled * factors[0] / 2)
    with pytest.raises(SpecError, match="plan was made for"):
        kernel(tensors | {"fn": times})


@pytest.mark.runtime
def test_outputs_interleave_but_never_overlap():
    spec, tensors = Spec(epilogue=qgemm.epilogue(lambda acc: (acc, -acc))), operands(64, 64, 64)
    buffer = rand(64, 128)
    for _ in range(2):
        first, second = qgemm.matmul(spec, tensors, out=(buffer[:, :64], buffer[:, 64:]))
        assert_close(first, tensors["a"].double() @ tensors["b"].double())
        with pytest.raises(SpecError, match="same memory"):
            qgemm.matmul(spec, tensors, out=(buffer[:, :64], buffer[:, 32:96]))
        assert torch.equal(first, -second)


@pytest.mark.runtime
@pytest.mark.parametrize(
    ("left", "right"), [((72,), (72,)), ((72,), (3, 72, 40)), ((3, 40, 72), (72,))]
)
def test_vectors(left, right):
    a, b = (torch.randint(-1, 2, shape, device=DEVICE).bfloat16() for shape in (left, right))
    expected = (a.double() @ b.double()).bfloat16()  # small integers, so exact
    for _ in range(2):
        assert torch.equal(qgemm.matmul(Spec(), a=a, b=b), expected)
    assert torch.equal(qgemm.matmul(Spec(), a=a, b=b, out=torch.empty_like(expected)), expected)


@pytest.mark.parametrize("kind", ["tensor", "channel"])
def test_an_empty_k_is_zero_whatever_its_scales(kind):
    shapes = [(), ()] if kind == "tensor" else [(64, 1), (1, 64)]
    a_scale, b_scale = (torch.full(shape, -torch.inf, device=DEVICE) for shape in shapes)
    tensors = operands(64, 64, 0, dtype=torch.float8_e4m3fn)
    result = run(
        Spec(a_scale=kind, b_scale=kind), tensors | {"a_scale": a_scale, "b_scale": b_scale}
    )
    assert not result.any()


def test_an_empty_group_along_k_is_zero_whatever_its_scales():
    tensors = operands(64, 64, 128, dtype=torch.float8_e4m3fn) | {"offs": ints([0, 128, 128])}
    scales = {name: torch.full((), -torch.inf, device=DEVICE) for name in ("a_scale", "b_scale")}
    result = run(Spec(varlen="k", a_scale="tensor", b_scale="tensor"), tensors | scales)
    assert not result[::2].any()
    assert not result[1].isfinite().any()
