"""Small helpers for the immutable values that pass from step to step."""

import difflib
from collections.abc import Iterable
from typing import Any

import numpy as np


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """Works on Python integers, arrays, and non-negative traced integers."""
    return (dividend + (divisor - 1)) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def python_number(value: Any) -> Any:
    """A numpy scalar as Python's own, and anything else as it is."""
    if isinstance(value, np.floating):
        return float(value)
    return value.item() if isinstance(value, (np.integer, np.bool_)) else value


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of an error message about a name that may be misspelt."""
    close = difflib.get_close_matches(str(name), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
