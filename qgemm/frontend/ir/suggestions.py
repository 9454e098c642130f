"""Finds the language's nearest name to one that it lacks."""

import difflib
from collections.abc import Collection

# What torch, numpy and Triton call things, where the spelling gives no hint.
_ELSEWHERE = {
    "amax": "max", "amin": "min", "arange": "column_index", "average": "mean",
    "bernoulli": "dropout", "clip": "clamp", "device_print": "print", "fmax": "maximum",
    "fmin": "minimum", "ln": "log", "log_softmax": "logsumexp", "masked_fill": "where",
    "program_id": "group_index", "rint": "round", "select": "where", "softmax": "logsumexp",
    "swish": "silu", "trunc": "floor", "uniform": "rand",
}  # fmt: skip


def nearest(name: str, names: Collection[str]) -> str:
    known = {own: own for own in names} | {x: own for x, own in _ELSEWHERE.items() if own in names}
    return known[difflib.get_close_matches(name, known, n=1, cutoff=0)[0]]
