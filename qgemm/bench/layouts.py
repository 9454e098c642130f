"""The benchmark's fp32, FP8 and int8 products, in each layout of the operands that torch takes."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from qgemm import Spec
from qgemm.bench.cases import (
    WORKLOADS,
    BenchCase,
    Contender,
    Tensors,
    by_scaled_mm,
    randn,
    random_narrow,
)
from qgemm.compat import torch_int_mm


def _by_tf32(t: Tensors) -> Tensor:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        return t["a"] @ t["b"]
    finally:
        torch.set_float32_matmul_precision(before)


_FORMATS: dict[str, tuple[torch.dtype, Spec, Contender]] = {
    "tf32": (torch.float32, Spec(), _by_tf32),
    "fp8": (torch.float8_e4m3fn, Spec(a_scale="tensor", b_scale="tensor"), by_scaled_mm),
    "int8": (torch.int8, Spec(), lambda t: torch_int_mm(t["a"], t["b"])),
}


def _matrix(dtype: torch.dtype, order: str, rows: int, columns: int) -> Tensor:
    if order == "col":
        return _matrix(dtype, "row", columns, rows).mT
    if dtype.itemsize == 1:
        return random_narrow(dtype, rows, columns)
    return randn(rows, columns).to(dtype).normal_()  # random in all its bits, which cost power


def _inputs(dtype: torch.dtype, spec: Spec, a: str, b: str, m: int, n: int, k: int) -> Tensors:
    t = {"a": _matrix(dtype, a, m, k), "b": _matrix(dtype, b, k, n)}
    for name in ("a_scale", "b_scale") if spec.a_scale else ():
        t[name] = torch.full((), 1 / 448, device=t["a"].device)
    return t


def layouts_cases() -> Iterator[BenchCase]:
    """What torch takes depends on the GPU and on cuBLAS's release, so each case is tried."""
    orders, sizes = ("row", "col"), WORKLOADS["layouts"]["sizes"]
    for label, a, b, (m, n, k) in itertools.product(_FORMATS, orders, orders, sizes):
        dtype, spec, peer = _FORMATS[label]
        name = f"layouts.{label}.{a}_{b}.{m}x{n}x{k}"
        make = partial(_inputs, dtype, spec, a, b, m, n, k)
        try:
            peer(make())
        except (RuntimeError, ValueError) as refusal:
            print(f"{name} is left out, as torch refuses it: {refusal!r:.90}")
        else:
            yield BenchCase(name, 2 * m * n * k, make, spec, {"torch": peer})
