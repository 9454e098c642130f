"""The pass that transposes a product's copies."""

from dataclasses import replace

import pytest
import torch
from harness import DEVICE, check, check_allocated, ints, offsets, operands, rand, run
from strided import TRANSPOSED_SOURCES

import qgemm
import qgemm.language as ql
from qgemm import Spec
from qgemm.frontend.storage import Copy
from qgemm.runtime.transpose import Copier

pytestmark = pytest.mark.gpu


@qgemm.epilogue
def product_of_halves(acc):
    first, second = ql.split_halves(acc)
    return first * second


def random_bits(dtype):
    return lambda *shape: torch.randint(-(2**31), 2**31, shape, device=DEVICE).to(dtype)


@pytest.mark.runtime
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_every_source_is_copied_bit_for_bit(dtype):
    for name, source in TRANSPOSED_SOURCES.items():
        x = source(random_bits(dtype))
        *batch, k, n = x.shape
        for more in (0, 70):
            copy = Copy("b", name, "col", (*batch, k + more, n), 0)
            assert torch.equal(Copier(copy, x.device.index)(x), copy.make(x)), name
            copy = replace(copy, order="row", shape=(*batch, n, k + more))
            assert torch.equal(Copier(copy, x.device.index)(x.mT), copy.make(x.mT)), name


@pytest.mark.runtime
def test_offsets_pass_32_bits():
    x = torch.empty(40, 2**27, dtype=torch.uint8, device=DEVICE)[:, :160]
    x.copy_(random_bits(torch.uint8)(40, 160))
    assert torch.equal(Copier(Copy("b", "", "col", (40, 160), 0), x.device.index)(x), x)


@pytest.mark.parametrize("sizes", [(200, 264, 328), (77, 131, 93)])
def test_products_take_both_operands_through_it(sizes):
    m, n, k = sizes
    a, b = (torch.randint(-9, 9, s, device=DEVICE, dtype=torch.int8) for s in ((k, m), (k, n)))
    check_allocated(Spec(), {"a": a.T, "b": b})
    check_allocated(Spec(), {"a": a.T.float(), "b": b.float()})


def test_a_column_major_output_is_copied_back():
    tensors = operands(72, 80, 64, (2, 3), (2, 3))
    c = rand(3, 2, 72, 80, order="col").transpose(0, 1)
    (expected,) = check(Spec(), tensors | {"c": c})
    assert torch.equal(run(Spec(), tensors | {"c": c, "out": c}), expected)


def small_integers(m, n, k, a_order, b_order, batch=()):
    """TF32 holds them exactly."""
    a = rand(*batch, m, k, dtype=torch.float32, order=a_order, scale=3).round_()
    return {"a": a, "b": rand(*batch, k, n, dtype=torch.float32, order=b_order, scale=3).round_()}


@pytest.mark.own_backend
@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("b", {}),
        ("b", {"tile": (8, 64), "max_sms": 3}),
        ("b", {"tile": (64, 64), "cluster": (2, 1), "stages": 2}),
        ("b", {"tile": (256, 128), "cluster": (1, 2), "max_sms": 2}),
        ("b", {"tile": (72, 256), "cluster_k": 2}),
        ("b", {"tile": (32, 128), "split_k": 3}),
        ("a", {}),
        ("a", {"tile": (128, 256), "cluster": (2, 1), "max_sms": 2}),
        ("a", {"tile": (192, 96), "cluster": (1, 2)}),
        ("a", {"tile": (256, 64), "split_k": 3}),
    ],
)
def test_the_kernel_transposes_fp32(name, pins):
    order = "row" if name == "b" else "col"
    tensors = small_integers(300, 332, 204, order, order)
    plan = qgemm.plan(Spec(), tensors, **pins)
    assert plan.problem.desc.transposed_operand == name and not plan.problem.copies
    check(Spec(), tensors, **pins)
    check(Spec(), small_integers(12, 36, 4, order, order), **pins)


@pytest.mark.parametrize("order", ["row", "col"])
def test_it_does_so_with_batches_and_halves(order):
    tensors = small_integers(100, 208, 72, order, order, (3,))
    check(Spec(epilogue=product_of_halves), tensors)


def test_it_does_so_with_gathered_groups():
    tensors = small_integers(100, 208, 72, "row", "row", (3,))
    tensors |= {"a": tensors["a"][0], "a_index": ints(list(range(99, -1, -1)))}
    check(Spec(varlen="m", gather=True), tensors | {"cu_seqlens": offsets([7, 0, 93])})
