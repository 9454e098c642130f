"""Tensors for the tests, and the comparison of a kernel with float64."""

import itertools
import math
from contextlib import contextmanager, suppress

import doubles
import pytest
import torch

import qgemm
from qgemm.testing.judge import mismatch, stray_bytes
from qgemm.tuning.replicas import memory_of

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
DEVICE = "cuda" if HOPPER else "cpu"
COMPILE_ONLY = False
TARGET = None  # while Hopper passes for another GPU
TEST = None  # the one that is running

GUARD = 4096  # elements before and after an output
POISON = 77  # for integer outputs; floating ones get NaN
TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 3e-5, torch.float64: 3e-5}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def rand(*shape, dtype=torch.bfloat16, order="row", scale=1.0):
    if order == "col":
        return rand(*shape[:-2], shape[-1], shape[-2], dtype=dtype, scale=scale).mT
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def operands(m, n, k, a_batch=(), b_batch=(), a_order="row", b_order="col", dtype=torch.bfloat16):
    """Their product is of order one."""
    a = rand(*a_batch, m, k, dtype=dtype, order=a_order)
    b = rand(*b_batch, k, n, dtype=dtype, order=b_order, scale=max(k, 1) ** -0.5)
    return {"a": a, "b": b}


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def offsets(sizes, start=0, dtype=torch.int32):
    return ints(list(itertools.accumulate(sizes, initial=start)), dtype)


class Guarded:
    """A poisoned output, with poison all round it and between its lines."""

    def __init__(self, shape, dtype, order="row", gap=16):
        poison = math.nan if dtype.is_floating_point else POISON
        swap = order == "col" and len(shape) > 1
        *leading, length = (*shape[:-2], shape[-1], shape[-2]) if swap else shape
        size = math.prod(leading) * (length + gap)
        buffer = torch.full((size + 2 * GUARD,), poison, device=DEVICE).to(dtype)
        inside = buffer[GUARD : GUARD + size].view(*leading, length + gap)[..., :length]
        self.tensor, self._before = inside.mT if swap else inside, memory_of(buffer).clone()

    def assert_guards_intact(self):
        count = stray_bytes(self._before, memory_of(self.tensor), self.tensor)
        assert not count, f"{count} bytes were written outside the output"

    def assert_holds(self, expected, slack=1.0):
        assert_close(self.tensor, expected, slack)
        self.assert_guards_intact()


def assert_close(actual, expected, slack=1.0):
    """By relative error alone. Tiles overlap, so one at the edge is never one unlucky element."""
    if actual.is_floating_point():
        fault = mismatch(actual, expected, 0.0, TOLERANCE[actual.dtype] * slack, overlap=8)
    else:
        fault = mismatch(actual, expected.to(actual.dtype), 0.0)
    assert fault is None, fault


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def in_float64(tensors):
    return {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in tensors.items()
    }


@contextmanager
def through(arch):
    global TARGET
    with doubles.hopper_as(arch) as TARGET:
        yield
    TARGET = None


def _other_pins(pins):
    """Ever fewer of the pins, down to none."""
    if "tile" in pins and doubles.STAND_INS["sm100"] == TARGET:
        paired = pins.get("cluster", (1, 1))[0] == 2 and pins["tile"][1] % 64
        pins = pins | {"tile": (256 if paired else 128, pins["tile"][1]), "schedule": None}
    shape = "cluster", "tile", "schedule", "stages"
    for dropped in ((), shape[:1], shape[:2], shape):
        yield {name: pin for name, pin in pins.items() if name not in dropped and pin is not None}
    yield {}


def _plan_for_backend(spec, tensors, pins):
    """Pins that --backend cannot take skip the test, unless it is marked `other_pins`."""
    try:
        return qgemm.plan(spec, tensors, TARGET, **pins)
    except qgemm.PlanError as refusal:
        qgemm.plan(spec, tensors, TARGET)  # a product that no pins can run is a failure
        marker = TEST.get_closest_marker("other_pins")
        if not (marker and marker.kwargs.get("accepted", True)):
            pytest.skip(str(refusal))
    for others in _other_pins(pins):
        with suppress(qgemm.PlanError):
            plan = qgemm.plan(spec, tensors, TARGET, **others)
            TEST.user_properties.append(("other_pins", f"{others} for {pins}"))
            return plan


def run(spec, tensors, **pins):
    if TEST and TEST.config.getoption("--backend"):
        plan = _plan_for_backend(spec, tensors, pins)
    else:
        plan = qgemm.plan(spec, tensors, TARGET, **pins)
    if COMPILE_ONLY:
        qgemm.compile(plan)
    return qgemm.matmul(spec, tensors, plan=plan)


def _as_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def check(spec, tensors, *, out_rows=None, gap=16, slack=1.0, **pins):
    """Runs a product into guarded outputs, and compares all that it writes with float64."""
    plain = qgemm.Spec(**(vars(spec) | {"scatter": False}))
    shapes = {n: _as_meta(v) if torch.is_tensor(v) else v for n, v in tensors.items()}
    shapes.pop("out_index", None)
    results = as_tuple(qgemm.matmul(plain, shapes))
    stated = qgemm.plan(plain, shapes).problem.program.outputs

    guards, wide = [], []
    for result, output in zip(results, stated, strict=True):
        shape = list(result.shape)
        if spec.scatter and output.axis != 0:
            shape[-1 if output.role == "per_row" else -2] = out_rows
        guards.append(Guarded(shape, result.dtype, spec.out_layout, gap))
        fixed = output.dtype or not result.is_floating_point()
        wide.append(guards[-1].tensor.to(result.dtype if fixed else torch.float64, copy=True))
    exact = qgemm.Spec(**(vars(spec) | {"out_dtype": None}))
    expected = as_tuple(qgemm.reference(exact, in_float64(tensors) | {"out": tuple(wide)}))

    outputs = tuple(guard.tensor for guard in guards)
    actual = as_tuple(run(spec, tensors | {"out": outputs}, **pins))
    for guard, returned, wanted in zip(guards, actual, expected, strict=True):
        assert returned is guard.tensor
        guard.assert_holds(wanted, slack)
    return actual


def check_allocated(spec, tensors, slack=1.0, **pins):
    """The same for outputs that qgemm allocates, from memory that was just poisoned."""
    exact = qgemm.Spec(**(vars(spec) | {"out_dtype": None}))
    expected = as_tuple(qgemm.reference(exact, in_float64(tensors)))
    for stale in as_tuple(run(spec, tensors, **pins)):
        stale.fill_(math.nan if stale.is_floating_point() else POISON)
    del stale
    actual = as_tuple(run(spec, tensors, **pins))
    for returned, wanted in zip(actual, expected, strict=True):
        assert_close(returned, wanted, slack)
    return actual
