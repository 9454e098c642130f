"""The sizes of a product, read from its tensors in each mode."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.operands import Operand
from qgemm.frontend.sizes import at_least, holds, known, same_shape
from qgemm.frontend.spec import Spec


class Shapes(NamedTuple):
    m: int
    n: int
    k: int
    batch: tuple[int, ...]  # the result's leading dimensions
    groups: tuple[int, ...]  # the same, except that a ragged M has groups and no batch


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    fits = (known(size == 1) or holds(size == wanted) for size, wanted in pairs)
    return len(shape) <= len(target) and all(fits)


def measure(spec: Spec, tensors: Mapping[str, Tensor], operands: tuple[Operand, Operand]) -> Shapes:
    shape = {name: tuple(t.shape) for name, t in tensors.items() if isinstance(t, Tensor)}
    shape |= {operand.name: operand.shape(tensors[operand.name]) for operand in operands}
    (m, k), n = shape["a"][-2:], shape["b"][-1]
    if spec.varlen:
        _check_ranks(spec.varlen, shape)
    if spec.gather:
        if not shape["a_index"]:
            raise SpecError("a_index has shape (); it needs (total,)")
        m, k = (m, shape["a_index"][-1]) if spec.varlen == "k" else (shape["a_index"][-1], k)
    if not holds(k == shape["b"][-2]):
        source = "a_index" if spec.gather and spec.varlen == "k" else "a"
        raise SpecError(
            f"{source} has shape {shape[source]} and b has {shape['b']}; they need the same K, "
            f"but give {k} and {shape['b'][-2]}"
        )

    groups = (_count_groups(spec.varlen, shape),) if spec.varlen else _broadcast_batches(shape)
    batch = () if spec.varlen == "m" else groups
    if spec.scatter:
        index = shape["out_index"]
        if not same_shape(index[-1:], (m,)) or not broadcasts_to(index[:-1], batch):
            raise SpecError(f"out_index has shape {index}; it needs ({m},), an entry for each row")
    if "batch_order" in shape and not same_shape(shape["batch_order"], (math.prod(groups),)):
        raise SpecError(
            f"batch_order has shape {shape['batch_order']}; it needs ({math.prod(groups)},), "
            "an entry for each batch or group"
        )
    return Shapes(m, n, k, batch, groups)


def _check_ranks(varlen: str, shape: Mapping[str, tuple[int, ...]]) -> None:
    operands = {
        "m": {"a": "total, k", "b": "g, k, n"},
        "k": {"a": "m, total", "b": "total, n"},
        "masked": {"a": "g, capacity, k", "b": "g, k, n"},
    }[varlen]
    indices = {"cu_seqlens": "g + 1", "offs": "g", "counts": "g", "a_index": "total"}
    for name, axes in (operands | indices).items():
        if name in shape and len(shape[name]) != axes.count(",") + 1:
            raise SpecError(f"{name} has shape {shape[name]}; varlen={varlen!r} needs ({axes})")


def _count_groups(varlen: str, shape: Mapping[str, tuple[int, ...]]) -> int:
    name = next(name for name in ("counts", "offs", "cu_seqlens") if name in shape)
    extra = int(name == "cu_seqlens")
    groups = at_least(shape[name][0] - extra, 0) if varlen == "k" else shape["b"][0]
    if not same_shape(shape[name], (groups + extra,)):
        raise SpecError(
            f"{name} has shape {shape[name]}; it needs ({groups + extra},) for {groups} groups"
        )
    if varlen == "masked" and not holds(shape["a"][0] == groups):
        raise SpecError(f"a has shape {shape['a']}; it needs b's {groups} groups first")
    return groups


def _broadcast_batches(shape: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    leading = {"a": shape["a"][:-2], "b": shape["b"][:-2]}
    if "a_index" in shape:
        leading["a_index"] = shape["a_index"][:-1]
    rank = max(map(len, leading.values()))
    padded = [(1,) * (rank - len(sizes)) + sizes for sizes in leading.values()]
    batch = tuple(
        next((s for s in sizes if not known(s == 1)), 1) for sizes in zip(*padded, strict=True)
    )
    if not all(broadcasts_to(sizes, batch) for sizes in leading.values()):
        described = " and ".join(f"{name} has shape {shape[name]}" for name in leading)
        raise SpecError(f"{described}; their leading dimensions need to broadcast")
    return batch
