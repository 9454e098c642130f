"""Small helpers that every layer uses."""

import difflib
import numbers
from collections.abc import Callable, Hashable, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
T = TypeVar("T")


class BoundedCache(dict[Hashable, T]):
    """For hot paths, whose keys hold `id`s because hashing a spec, as `lru_cache` would, is slow.

    An entry must hold each object whose id is in its key, so that the id is not reused.
    """

    def __init__(self, limit: int = 4096) -> None:
        self._limit = limit

    def keep(self, key: Hashable, entry: T) -> T:
        if len(self) >= self._limit:
            self.clear()
        self[key] = entry
        return entry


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


def is_python_zero(value: object) -> bool:
    return isinstance(value, numbers.Real) and value == 0


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of an error message about a name that may be misspelt."""
    close = difflib.get_close_matches(str(name), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def on_new_stack_chunk(function: Callable[P, T]) -> Callable[P, T]:
    """For a function of many small calls. CPython maps and unmaps a chunk of its stack for each
    call that crosses the end of the last. A large frame starts a chunk that has room to spare."""

    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        return function(*arguments, **keywords)

    call.__code__ = call.__code__.replace(co_stacksize=4096)
    return wraps(function)(call)
