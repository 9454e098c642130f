"""Tests of sizes that a compiler may not know, such as the length of `x[mask]`."""

from collections.abc import Sequence
from typing import Any

from torch import sym_max
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing

from qgemm import compat
from qgemm.errors import SpecError


def _refuse_jit_trace() -> None:
    """Its sizes are tensors, so every call's checks come here. It would miss the launch."""
    if is_tracing():
        raise SpecError("torch.jit.trace cannot record qgemm; use torch.export or torch.compile")


def known(condition: Any) -> bool:
    """False for a condition on unknown sizes. For fast paths, whose slow path is right too."""
    if not is_dynamo_compiling() and isinstance(condition, bool):  # Dynamo's symbols pass for bools
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    _refuse_jit_trace()
    return guard_or_false(condition)


def holds(condition: Any) -> bool:
    """For requirements. A condition on unknown sizes passes, and is checked at run time."""
    if not is_dynamo_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    _refuse_jit_trace()
    if not guard_or_true(condition):
        return False
    compat.check_at_run_time(condition)
    return True


def at_least(size: int, least: int) -> int:
    """Dynamo's own `max` takes symbols, and in torch 2.11 its `sym_max` takes no plain numbers."""
    return max(size, least) if is_dynamo_compiling() else sym_max(size, least)


def same_shape(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    """Unknown sizes pass, as in `holds`."""
    return len(shape) == len(wanted) and all(
        holds(x == y) for x, y in zip(shape, wanted, strict=True)
    )


def known_shape(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    """Unknown sizes fail, as in `known`."""
    return len(shape) == len(wanted) and all(
        known(x == y) for x, y in zip(shape, wanted, strict=True)
    )
