"""Groups, as the device reads them. Offsets and counts are clamped to stay in bounds."""

from typing import Any

from cutlass import Int32

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.flow import clamp, larger


def _entry(arguments: Arguments, name: str, position: Any, valid: Any, most: Any) -> Any:
    tensor = arguments.tensors[name]
    return Int32(clamp(tensor.load(tensor.address(0, position), valid), 0, most))


def boundary(arguments: Arguments, group: Any, valid: Any = True) -> Any:
    """Where a group starts, and the one before it ends."""
    total = arguments.sizes.k if arguments.form.varlen == "k" else arguments.sizes.m
    if "offs" in arguments.tensors:
        return _entry(arguments, "offs", group - 1, (group > 0) & valid, total)
    return _entry(arguments, "cu_seqlens", group, valid, total)


def group_span(arguments: Arguments, group: Any, valid: Any = True) -> tuple[Any, Any]:
    """A group's start and length along the ragged axis; an empty one where not `valid`."""
    if arguments.form.varlen == "masked":
        return Int32(0), _entry(arguments, "counts", group, valid, arguments.sizes.m)
    start, end = boundary(arguments, group, valid), boundary(arguments, group + 1, valid)
    return start, larger(end - start, 0)


def owned_rows(arguments: Arguments, batch: Any, valid: Any = True) -> tuple[Any, Any]:
    """The first row of a result matrix that a group owns, and the end of those rows."""
    if arguments.form.varlen == "m":
        first = boundary(arguments, Int32(0))
        return first, larger(boundary(arguments, arguments.sizes.batches), first)
    if arguments.form.varlen == "masked":
        return group_span(arguments, batch, valid)
    return Int32(0), arguments.sizes.m


def visited_group(arguments: Arguments, turn: Any, valid: Any) -> Any:
    """The batch or group that comes at this turn."""
    if "batch_order" not in arguments.tensors:
        return turn
    return _entry(arguments, "batch_order", turn, valid, arguments.sizes.batches - 1)
