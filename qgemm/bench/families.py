"""The benchmark's families of products, and how names select their cases."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial

from qgemm.bench import dense, experts, layouts, narrow, packed, reducing, sampling, tokens
from qgemm.bench.cases import BenchCase
from qgemm.errors import Error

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
BY_DEFAULT = tuple(FAMILIES)
FAMILIES |= {
    "tokens": tokens.tokens_cases,
    "constant_b": tokens.constant_b_cases,
    "fp8_block": tokens.fp8_block_cases,
    "w4": packed.w4_cases,
    "route": packed.route_cases,
    "layouts": layouts.layouts_cases,
    "block_scaled": narrow.block_scaled_cases,
    "reduce": reducing.reduce_cases,
    "sample": sampling.sample_cases,
    "dropout": sampling.dropout_cases,
}


def family_of(name: str) -> str:
    return name.partition(".")[0]


def matches(name: str, pattern: str) -> bool:
    """A pattern is a name's first parts, up to a dot. It may hold a shell's wildcards."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def select_cases(patterns: Sequence[str]) -> list[BenchCase]:
    """Family by family, so that cases which share weights stay together."""
    families = dict.fromkeys(map(family_of, patterns))
    cases = [case for family in families for case in FAMILIES[family]()]
    for pattern in patterns:
        if not any(matches(case.name, pattern) for case in cases):
            names = [case.name for case in cases if family_of(case.name) == family_of(pattern)]
            raise Error(f"{pattern!r} matches no case; its family has {', '.join(names)}")
    return [case for case in cases if any(matches(case.name, pattern) for pattern in patterns)]
