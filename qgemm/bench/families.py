"""The benchmark's families of products."""

from collections.abc import Callable, Iterator
from functools import partial

from qgemm.bench import dense, experts, narrow
from qgemm.bench.cases import (
    BenchCase,
)

FAMILIES: dict[str, Callable[[], Iterator[BenchCase]]] = {
    "dense": partial(dense.plain_cases, "dense"),
    "skinny": partial(dense.plain_cases, "skinny"),
    "swiglu": dense.swiglu_cases,
    "fused": dense.fused_cases,
    "symmetric": dense.symmetric_cases,
    "moe": experts.moe_cases,
    "fp8": narrow.fp8_cases,
    "narrow": narrow.narrow_cases,
    "skewed": experts.skewed_cases,
    "masked": experts.masked_cases,
    "invariant": dense.invariant_cases,
    "scaling": experts.scaling_cases,
    "combine": experts.combine_cases,
}
