"""Questions about sizes that a compiler may not know, such as the length of `x[mask]`."""

from collections.abc import Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling

from qgemm import compat


def known(condition: Any) -> bool:
    """False if only the run can tell. For shortcuts, where the long way is right as well."""
    if not is_dynamo_compiling() and isinstance(condition, bool):  # Dynamo's symbols pass for bools
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def holds(condition: Any) -> bool:
    """For requirements. If only the run can tell, it is true, and the run checks it."""
    if not is_dynamo_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        return False
    compat.check_at_run_time(condition)
    return True


def same_shape(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    """A requirement, as for `holds`."""
    if len(shape) != len(wanted):
        return False
    return all(holds(size == other) for size, other in zip(shape, wanted, strict=True))


def known_shape(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    """A shortcut, as for `known`."""
    if len(shape) != len(wanted):
        return False
    return all(known(size == other) for size, other in zip(shape, wanted, strict=True))
