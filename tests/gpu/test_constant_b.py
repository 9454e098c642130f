"""Hunts for loads that begin before the kernel that writes their memory has ended.

A writer runs on one SM for about a millisecond, and releases its dependents at once. They start on
the other SMs, where a load that does not wait finds what the memory held before.
"""

from functools import cache

import pytest
import torch
from harness import DEVICE, operands, rand

import qgemm
import qgemm.language as ql
from qgemm import Spec
from qgemm.torch.products import product

pytestmark = [pytest.mark.gpu, pytest.mark.runtime, pytest.mark.own_backend]

PLAIN, CONSTANT = Spec(), Spec(constant_b=True)
SIZE, DEPTH = 256, 2**15


@qgemm.epilogue
def row_sums(acc):
    return ql.sum(acc, axis=1)


class Writer:
    """Slowly writes the same values into `out`, each time that it is called."""

    def __init__(self):
        self.out = torch.empty(SIZE, SIZE, dtype=torch.bfloat16, device=DEVICE)
        self._tensors = operands(SIZE, SIZE, DEPTH) | {"out": self.out}
        self._plan = qgemm.plan(PLAIN, self._tensors, tile=(128, 128), max_sms=1, split_k=1)

    def change(self):
        self._tensors["a"].normal_()

    def __call__(self):
        self.out.fill_(3)
        return qgemm.matmul(PLAIN, self._tensors, plan=self._plan)


@cache
def bystanders():
    """Launches of each kind, which touch nothing that the others do."""
    tensors, y = operands(16, 128, 64), rand(8, 64)
    routing = qgemm.route(torch.arange(8, device=DEVICE).view(4, 2) % 3, experts=3)
    codes = torch.ones(64, 64, dtype=torch.int8, device=DEVICE)
    return {
        "nothing": lambda: None,
        "products": lambda: [qgemm.matmul(CONSTANT, tensors) for _ in range(3)],
        "reduction": lambda: qgemm.matmul(Spec(epilogue=row_sums, constant_b=True), tensors),
        "passes": lambda: (qgemm.combine(y, routing), qgemm.quantize(y, "1x128", "e4m3")),
        "transpose": lambda: qgemm.matmul(CONSTANT, a=codes, b=codes),
    }


def results_of(write, read, between, graphed):
    """What `read` gives after a wait for `write`, and then five times with none."""
    written = write()
    bystanders()[between]()
    torch.cuda.synchronize()
    expected = read(written).clone()

    def chain():
        written = write()
        bystanders()[between]()
        return read(written)

    if not graphed:
        return expected, [chain().clone() for _ in range(5)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain()
    return expected, [(graph.replay(), result.clone())[1] for _ in range(5)]


def assert_waits(write, read, between="nothing"):
    for graphed in (False, True):
        expected, results = results_of(write, read, between, graphed)
        assert all(torch.equal(result, expected) for result in results), f"{graphed=}"


def test_a_broken_promise_shows():
    """Otherwise nothing loads early, or the other tests could not tell."""
    x = rand(16, SIZE)
    expected, results = results_of(
        Writer(), lambda w: qgemm.matmul(CONSTANT, a=x, b=w.T), "nothing", graphed=True
    )
    assert not all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize("between", ["nothing", "products", "reduction", "passes", "transpose"])
def test_b_waits_without_the_promise(between):
    x = rand(16, SIZE)
    assert_waits(Writer(), lambda w: qgemm.matmul(PLAIN, a=x, b=w.T), between)


@pytest.mark.parametrize("between", ["nothing", "reduction"])
@pytest.mark.parametrize("name", ["a", "c", "bias", "out"])
def test_all_else_waits_with_it(name, between):
    tensors = operands(SIZE, SIZE, SIZE)

    def read(written):
        return qgemm.matmul(CONSTANT, tensors | {name: written[-1] if name == "bias" else written})

    assert_waits(Writer(), read, between)


def test_a_plan_makes_no_promise():
    x = rand(16, SIZE)
    plan = qgemm.plan(CONSTANT, {"a": x, "b": rand(SIZE, SIZE).T})
    assert_waits(Writer(), lambda w: qgemm.matmul(PLAIN, a=x, b=w.T, plan=plan))


def test_a_reduction_ends_before_its_reader_begins():
    tensors, later = operands(SIZE, SIZE, DEPTH), operands(16, SIZE, 64)
    spec, sums = Spec(epilogue=row_sums), torch.empty(SIZE, device=DEVICE)
    plan = qgemm.plan(spec, tensors | {"out": sums}, tile=(128, 128), max_sms=1, split_k=1)

    def write():
        return qgemm.matmul(spec, tensors, out=sums.fill_(3), plan=plan)

    assert_waits(write, lambda bias: qgemm.matmul(CONSTANT, later, bias=bias))


def under_autocast(x, w):
    with torch.autocast("cuda", torch.float16):
        return qgemm.matmul(CONSTANT, a=x, b=w.T)


def quantised_by_a_pass(x, w):
    codes, scales = qgemm.quantize(w, "mx", "e4m3")
    return qgemm.matmul(Spec(b_scale="mx"), a=x, b=codes.T, b_scale=scales.T)


def as_bytes(x):
    return x.view(torch.int8)[:, :SIZE]


READERS = {
    "transposed": lambda x, w: qgemm.matmul(CONSTANT, a=as_bytes(x), b=as_bytes(w)),
    "unaligned": lambda x, w: qgemm.matmul(CONSTANT, a=x, b=w[:, 1:]),
    "negated": lambda x, w: qgemm.matmul(CONSTANT, a=x, b=torch._neg_view(w).T),
    "overlapping": lambda x, w: qgemm.matmul(CONSTANT, a=x, b=w.T, out=w[:16]),
    "autocast": under_autocast,
    "fp8": lambda x, w: product(CONSTANT, {"a": x, "b": w.T}, fp8=True),
    "pass": quantised_by_a_pass,
}


@pytest.mark.parametrize("how", READERS)
def test_a_b_that_qgemm_makes_is_waited_for(how):
    x, write, read = rand(16, SIZE), Writer(), READERS[how]
    assert_waits(write, lambda w: read(x, w))
    for _ in range(3):  # with new values, since a temporary gets the memory of the one before
        write.change()
        result = read(x, write()).clone()
        written = write()
        torch.cuda.synchronize()
        assert torch.equal(result, read(x, written))


@pytest.mark.parametrize(
    "pins", [{}, {"cluster": (2, 1)}, {"scheduler": "dynamic"}, {"split_k": 2}]
)
def test_the_bits_are_the_same(pins):
    tensors = operands(200, 1024, 2048)
    plan = qgemm.plan(PLAIN, tensors, **pins)
    expected = qgemm.matmul(PLAIN, tensors, plan=plan)
    results = [qgemm.matmul(CONSTANT, tensors, plan=plan) for _ in range(20)]
    assert all(torch.equal(result, expected) for result in results)
