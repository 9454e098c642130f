"""Tensors that a kernel cannot address (negated views, zero tensors), and overlapping outputs."""

from collections.abc import Callable, Mapping
from itertools import combinations
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from qgemm.compat import check_not_freed, is_materialized, materialized
from qgemm.environment import log
from qgemm.errors import SpecError
from qgemm.frontend.ir.program import output_name

MAX_OFFSET = 2**40  # a freed tensor's address is its offset, so higher addresses need no check
_MAX_OVERLAP_WORK = 1_000_000  # candidate solutions; slices of one buffer take a handful


def lacks_address(tensor: Tensor) -> bool:
    """Whether its storage starts at null, as a freed one does. Cheap enough for every launch."""
    return tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def given_outputs(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    out = tensors.get("out")
    parts = out if isinstance(out, tuple | list) else (out,)
    return {output_name(i): part for i, part in enumerate(parts) if isinstance(part, Tensor)}


def map_outputs(change: Callable[[int, Tensor], Tensor], out: Any) -> Any:
    """Changes each tensor of `out`, or of a product's results."""
    if isinstance(out, tuple | list):
        return tuple(change(i, x) if isinstance(x, Tensor) else x for i, x in enumerate(out))
    return change(0, out) if isinstance(out, Tensor) else out


def with_given_outputs(results: Any, tensors: Mapping[str, Any]) -> Any:
    """The results, with the user's own tensor wherever `out` has one."""
    given = given_outputs(tensors)
    return map_outputs(lambda i, result: given.get(output_name(i), result), results)


def needs_materializing(tensors: Mapping[str, Any]) -> bool:
    """Also refuses a freed tensor, an `out` with no memory, and two outputs that overlap."""
    outputs = given_outputs(tensors)
    inputs = {name: x for name, x in tensors.items() if isinstance(x, Tensor) and name != "out"}
    for name, tensor in inputs.items():
        check_not_freed(tensor, name)
    check_outputs(outputs)
    return not all(map(is_materialized, (*inputs.values(), *outputs.values())))


def check_outputs(outputs: Mapping[str, Tensor]) -> None:
    for name, out in outputs.items():
        check_not_freed(out, name)
        if lacks_address(out):
            raise SpecError(f"{name} has no memory of its own to write; it needs a plain tensor")
    for first, second in combinations(outputs, 2):
        check_apart(first, outputs[first], second, outputs[second])


def on_plain_memory(product: Callable[[dict[str, Any]], Any], tensors: Mapping[str, Any]) -> Any:
    """Runs a product on materialised copies, and copies the results back to `out`."""
    copies = materialize_all(tensors)
    results, written = product(copies), given_outputs(copies)
    for name, out in given_outputs(tensors).items():
        if written[name] is not out:
            out.copy_(written[name])
    return with_given_outputs(results, tensors)


def materialize_all(tensors: Mapping[str, Any]) -> dict[str, Any]:
    def plain(name: str, tensor: Tensor) -> Tensor:
        copy = materialized(tensor, name)
        if copy is not tensor:
            log(f"copy {name} ({copy.nbytes:,} bytes): its memory is not its value")
        return copy

    inputs = {n: plain(n, x) for n, x in tensors.items() if isinstance(x, Tensor) and n != "out"}
    out = map_outputs(lambda i, x: plain(output_name(i), x), tensors.get("out"))
    return {**tensors, **inputs} | ({} if out is None else {"out": out})


def check_apart(first: str, x: Tensor, second: str, y: Tensor) -> None:
    """Views that interleave, such as two halves of a buffer's columns, share nothing."""
    try:
        shared = np.shares_memory(_addresses(x), _addresses(y), _MAX_OVERLAP_WORK)  # type: ignore[arg-type]
    except RuntimeError:  # too hard to tell
        shared = True
    if shared:
        raise SpecError(
            f"{first} and {second} are the same memory, in whole or in part; each needs its own"
        )


def _addresses(tensor: Tensor) -> Any:
    """An array with the tensor's addresses, which nothing may read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or size, True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
        "typestr": f"|V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
