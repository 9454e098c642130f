"""Has a compiled graph made anew when one of its constexprs changes.

Dynamo's own guards take -0.0 for 0.0, and do not see the state that only an epilogue reads.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from qgemm.compat import state_guard
from qgemm.errors import SpecError
from qgemm.frontend.constants import constant_key


def _refuse_negative_zero(value: float) -> None:
    """Dynamo makes a symbol of a float that has changed, and a symbol's zero has no sign."""
    if value == 0 and math.copysign(1, value) < 0:
        raise SpecError("torch.compile takes a ql.constexpr of -0.0 for 0.0; use dynamic=False")


_guard = state_guard(partial(constant_key, "a constexpr"))
_guard_positive_zero = state_guard(_refuse_negative_zero)


def watch_constants(epilogue: Any, tensors: Mapping[str, Any]) -> None:
    given = [value for name, value in tensors.items() if name in epilogue.constexprs]
    _watch(given + [default for _, default in epilogue.changing_defaults])


def _watch(value: Any) -> None:
    if isinstance(value, (tuple, list)):  # it may be made in the graph, of values from outside
        for item in value:
            _watch(item)
    elif isinstance(value, float):
        if value == 0:
            negative = math.copysign(1, guard_scalar(value)) < 0
            (_guard if negative else _guard_positive_zero)(value)
    elif not (value is None or isinstance(value, (int, str, torch.dtype, torch.Tensor))):
        _guard(value)
