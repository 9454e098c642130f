"""Finds the language's nearest name to one that it lacks."""

import difflib
from collections.abc import Iterable

# What torch, numpy and Triton call things, where the spelling gives no hint.
_ELSEWHERE = {
    "ql.PerColumn": "Bias Column Vector",
    "ql.PerRow": "Row",
    "ql.Tile": "Matrix Tensor",
    "ql.clamp": "clip",
    "ql.column_index": "arange",
    "ql.dropout": "bernoulli",
    "ql.group_index": "program_id",
    "ql.isnan": "isfinite isinf",
    "ql.log": "ln",
    "ql.logsumexp": "log_softmax softmax",
    "ql.max": "amax",
    "ql.mean": "average layer_norm rms_norm std var",
    "ql.min": "amin",
    "ql.rand": "uniform",
    "ql.round": "rint",
    "ql.silu": "swish",
    "ql.where": "masked_fill select",
    "1 / x": "reciprocal",
    "x ** y": "pow square",
}


def nearest(name: str, names: Iterable[str]) -> str:
    """As it is written in an epilogue."""
    known = {other: own for own, others in _ELSEWHERE.items() for other in others.split()}
    known |= {own: f"ql.{own}" for own in names}
    return known[difflib.get_close_matches(name, known, n=1, cutoff=0)[0]]
