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


def guard_of(*tensors: Any) -> Callable[..., bool] | None:
    """For aligned tensors without gradients. It tells negated views and ZeroTensors apart."""
    if not all(isinstance(x, Tensor) for x in tensors):
        return None
    if any(x.data_ptr() % STRICTEST_ALIGNMENT or x.requires_grad for x in tensors):
        return None
    return tensor_guard(*tensors)


def guarded(launch: Shortcut, tensors: Mapping[str, Any]) -> Shortcut | None:
    """`launch`, for calls whose values are all tensors like these."""
    select, unchanged = operator.itemgetter(*tensors), guard_of(*tensors.values())
    if unchanged is None:
        return None

    def repeat(tensors: Mapping[str, Any]) -> Any:
        given = select(tensors)
        if not unchanged(*given):
            return None
        pointers = tuple(map(Tensor.data_ptr, given))
        if math.gcd(STRICTEST_ALIGNMENT, *pointers) % STRICTEST_ALIGNMENT:
            return None
        if min(pointers) < MAX_OFFSET and any(map(lacks_address, given)):
            return None
        return launch(tensors)

    return repeat
