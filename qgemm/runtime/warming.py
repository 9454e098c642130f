"""Finds every kernel that a product takes over many token counts."""

import contextlib
import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from qgemm.errors import SpecError
from qgemm.frontend.call import Call
from qgemm.frontend.resize import resized
from qgemm.frontend.storage import view_of
from qgemm.lowering.flatten import flatten_batches
from qgemm.lowering.problem import MAX_DIMENSION, Problem, build_problem
from qgemm.planner.features import Array
from qgemm.planner.pins import Pins
from qgemm.planner.portfolio import portfolio_key, tokens_along_k
from qgemm.planner.search import workload
from qgemm.planner.target import TARGETS, Target, find_target
from qgemm.planner.token_counts import choices, token_sizes
from qgemm.runtime import device
from qgemm.runtime.compiler import Recipe
from qgemm.runtime.portfolios import share, shared_plan
from qgemm.runtime.problems import ways_to_run
from qgemm.runtime.rehearsal import copying_kernels
from qgemm.runtime.tuned import winners

# Above this count, layouts and alignments repeat with it: it is the longest block of scales.
_PERIOD = 128
_MOST_COUNTS = 2**20
_COUNTS_AT_ONCE = 2048  # keeps the cost model's arrays in the CPU's cache


def check_tokens(tokens: Any) -> Array:
    """Sorted, each once, and without 0."""
    needed = f"it needs whole numbers from 0 to 2**30, at most {_MOST_COUNTS:,} of them"
    counts = []
    for count in tokens if np.iterable(tokens) else [tokens]:
        try:
            counts.append(operator.index(count))
        except TypeError:
            raise SpecError(f"tokens holds {count!r}; {needed}") from None
        if isinstance(count, bool) or not 0 <= counts[-1] <= MAX_DIMENSION:
            raise SpecError(f"tokens holds {count!r}; {needed}")
        if len(counts) > _MOST_COUNTS:
            raise SpecError(f"tokens is too long; {needed}")
    return np.setdiff1d(np.array(counts, int), [0])


def warming_target(place: torch.device, name: str | None) -> Target:
    """Meta tensors stand for ones on the current GPU, if there is one."""
    if name is not None:
        return find_target(name)
    if place.type == "cuda":
        return device.target_of(place.index)
    return device.local_gpu() if torch.cuda.is_available() else TARGETS["h100"]


def kernels_for(calls: list[Call], target: Target, counts: Array) -> Iterator[Recipe]:
    """For the user's product and those that follow from it, on meta tensors. Some come twice."""
    for call in map(flatten_batches, calls):
        several_rows = call.shapes.m > 1 or call.spec.symmetric
        sample = call if several_rows else resized(call, {"m": 2})
        sizes = token_sizes(build_problem(sample, target.arch)[0])
        if sizes == ("expected_rows",):
            yield from _kernels(call, target, sizes, np.unique(np.minimum(counts, call.shapes.m)))
        elif call.spec.varlen or call.spec.symmetric or not _lies_as_a_weight_gradient(sample):
            yield from _kernels(call, target, sizes, counts)
        else:
            yield from _kernels(call, target, ("k",), counts)
            if call.shapes == calls[0].shapes:  # the user's own may not be a gradient
                yield from _kernels(call, target, ("m",), counts)


def _lies_as_a_weight_gradient(call: Call) -> bool:
    """Whether or not it is copied to have K contiguous."""
    a, b = (view_of(call.arguments[name], ()) for name in "ab")
    return bool(a and b and (a.order("row"), b.order("col")) == ("col", "row"))


def _kernels(call: Call, target: Target, sizes: tuple[str, ...], counts: Array) -> Iterator[Recipe]:
    """Counts that differ in nothing but size are planned together, as an array."""
    kinds = np.where(counts <= _PERIOD, counts, _PERIOD + 1 + counts % _PERIOD)
    groups: dict[Any, tuple[Problem, list[Array]]] = {}
    for kind in np.unique(kinds):
        alike = counts[kinds == kind]
        with contextlib.suppress(SpecError):  # no call has them: packed elements fill whole bytes
            sample = resized(call, dict.fromkeys(sizes, int(alike[0])))
            for problem, placed in ways_to_run(sample, target, Pins()):
                if problem.m and problem.n and problem.batches:
                    yield from copying_kernels(sample, placed, target)
                    layout = problem.desc, workload(problem).straddles
                    groups.setdefault(layout, (problem, []))[1].append(alike)
    for problem, parts in groups.values():
        alike = np.concatenate(parts)
        alone = np.isin(alike, list(_tuned_counts(problem, sizes, alike)))
        alone |= sizes == ("k",) and not tokens_along_k(problem.desc)  # its portfolio follows K
        for count in alike[alone].tolist():
            sized = replace(problem, **dict.fromkeys(sizes, count))
            yield shared_plan(sized, target).config
        together = alike[~alone]
        if len(together):
            share(portfolio_key(problem, target, Pins()))
        for start in range(0, len(together), _COUNTS_AT_ONCE):
            chosen = choices(problem, target, sizes, together[start : start + _COUNTS_AT_ONCE])
            yield from {id(config): config for config in chosen}.values()


def _tuned_counts(problem: Problem, sizes: tuple[str, ...], counts: Array) -> Iterable[int]:
    """Those at which the tuning file may have this product."""
    fixed = [size for size in ("m", "n", "k", "batches") if size not in sizes]
    read = operator.attrgetter(*fixed)
    alike = [product for product in winners() if read(product) == read(problem)]
    if sizes == ("expected_rows",):  # which only an entry's digest holds
        return counts if alike else ()
    return [getattr(product, sizes[0]) for product in alike]
