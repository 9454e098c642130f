"""QGEMM_CHECK=1: reads offsets and indices on the host, and names the first bad entry."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.call import Call
from qgemm.frontend.ir.program import output_name


def check_index_values(call: Call) -> None:
    arguments, shapes, along_k = call.arguments, call.shapes, call.spec.varlen == "k"
    total = shapes.k if along_k else shapes.m
    for name in ("cu_seqlens", "offs"):
        if name in arguments:
            offsets = _within(arguments, name, 0, total)
            decreases = offsets.diff(prepend=offsets[:1]) < 0
            _refuse(name, offsets, decreases, "offsets must not decrease")
    if "counts" in arguments:
        _within(arguments, "counts", 0, shapes.m)
    if "a_index" in arguments:
        _within(arguments, "a_index", -1, arguments["a"].shape[-1 if along_k else -2] - 1)
    if "batch_order" in arguments:
        last = len(arguments["batch_order"]) - 1
        _distinct("batch_order", _within(arguments, "batch_order", 0, last))
    if "out_index" in arguments:
        moved = [i for i, output in enumerate(call.program.outputs) if output.axis != 0]
        rows = [arguments[output_name(i)].shape[len(shapes.batch)] for i in moved]
        _distinct("out_index", _within(arguments, "out_index", -1, min(rows, default=2**62) - 1))


def _within(arguments: Mapping[str, Any], name: str, low: int, high: int) -> Tensor:
    values = arguments[name].cpu().long()
    _refuse(name, values, (values < low) | (values > high), f"it must be from {low} to {high}")
    return values


def _distinct(name: str, values: Tensor) -> None:
    ordered, order = values.sort(stable=True)
    repeats = (ordered.diff(prepend=ordered[..., :1] - 1) == 0) & (ordered >= 0)
    bad = torch.zeros_like(repeats).scatter(-1, order, repeats)
    _refuse(name, values, bad, "an earlier entry is the same, and they must be distinct")


def _refuse(name: str, values: Tensor, bad: Tensor, rule: str) -> None:
    if bad.any():
        position = bad.nonzero()[0].tolist()
        where = ", ".join(map(str, position))
        raise SpecError(f"{name}[{where}] is {int(values[tuple(position)])}; {rule}")
