"""Recognises a repeated call by torch's own tensor guards, which are quicker than a fingerprint."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from qgemm.compat import tensor_guard
from qgemm.frontend.memory import MAX_OFFSET, lacks_address
from qgemm.frontend.storage import STRICTEST_ALIGNMENT

Shortcut = Callable[[Mapping[str, Any]], Any]  # it gives None if the tensors differ
Describe = Callable[[list[tuple[str, Any]]], list[Any]]


def guard_of(*tensors: Any) -> Callable[..., bool] | None:
    """For aligned tensors. It tells negated views and ZeroTensors apart."""
    if not all(isinstance(x, Tensor) for x in tensors):
        return None
    if any(x.data_ptr() % STRICTEST_ALIGNMENT for x in tensors):
        return None
    return tensor_guard(*tensors)


def guarded(launch: Shortcut, tensors: Mapping[str, Any], describe: Describe) -> Shortcut | None:
    """`launch`, for calls with tensors like these, whose other values `describe` finds alike."""
    select = operator.itemgetter(*(name for name, x in tensors.items() if isinstance(x, Tensor)))
    others = [name for name, x in tensors.items() if not isinstance(x, Tensor)]
    unchanged, described = guard_of(*select(tensors)), describe([(x, tensors[x]) for x in others])
    if unchanged is None:
        return None

    def repeat(tensors: Mapping[str, Any]) -> Any:
        given = select(tensors)
        if not unchanged(*given):
            return None
        if others and describe([(name, tensors[name]) for name in others]) != described:
            return None
        pointers = tuple(map(Tensor.data_ptr, given))
        if math.gcd(STRICTEST_ALIGNMENT, *pointers) % STRICTEST_ALIGNMENT:
            return None
        if min(pointers) < MAX_OFFSET and any(map(lacks_address, given)):
            return None
        return launch(tensors)

    return repeat
