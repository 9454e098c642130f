"""Finds every kernel that a product takes over many token counts."""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from qgemm.errors import SpecError
from qgemm.frontend.call import Call
from qgemm.frontend.resize import resized
from qgemm.lowering.flatten import flatten_batches
from qgemm.lowering.problem import MAX_DIMENSION, Problem, build_problem
from qgemm.planner.features import Array
from qgemm.planner.pins import Pins
from qgemm.planner.search import workload
from qgemm.planner.target import TARGETS, Target, find_target
from qgemm.planner.token_counts import choices, token_sizes
from qgemm.runtime import device
from qgemm.runtime.compiler import Recipe
from qgemm.runtime.tuned import choose_plan, winners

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


def kernels_for(call: Call, target: Target, counts: Array) -> Iterator[Recipe]:
    """`call` has meta tensors. A kernel may come more than once."""
    call = flatten_batches(call)
    several_rows = call if call.shapes.m > 1 or call.spec.symmetric else resized(call, {"m": 2})
    sizes = token_sizes(build_problem(several_rows, target.arch)[0])
    if sizes == ("expected_rows",):
        counts = np.unique(np.minimum(counts, call.shapes.m))
    for problem, alike in _by_layout(call, target, sizes, counts):
        if not (problem.m and problem.n and problem.batches):
            continue
        tuned = np.isin(alike, list(_tuned_counts(problem, sizes, alike)))
        for count in alike[tuned].tolist():
            sized = replace(problem, **dict.fromkeys(sizes, count))
            yield choose_plan(sized, target, Pins()).config
        untuned = alike[~tuned]
        for start in range(0, len(untuned), _COUNTS_AT_ONCE):
            chosen = choices(problem, target, sizes, untuned[start : start + _COUNTS_AT_ONCE])
            yield from {id(config): config for config in chosen}.values()


def _by_layout(
    call: Call, target: Target, sizes: tuple[str, ...], counts: Array
) -> Iterator[tuple[Problem, Array]]:
    """A problem for each set of counts that differ in nothing but their size."""
    kinds = np.where(counts <= _PERIOD, counts, _PERIOD + 1 + counts % _PERIOD)
    groups: dict[Any, list[tuple[Problem, Array]]] = defaultdict(list)
    for kind in np.unique(kinds):
        alike = counts[kinds == kind]
        with contextlib.suppress(SpecError):  # no call has them: packed elements fill whole bytes
            sample = resized(call, dict.fromkeys(sizes, int(alike[0])))
            problem = build_problem(sample, target.arch)[0]
            groups[problem.desc, workload(problem).split_lines].append((problem, alike))
    for group in groups.values():
        yield group[0][0], np.concatenate([alike for _, alike in group])


def _tuned_counts(problem: Problem, sizes: tuple[str, ...], counts: Array) -> Iterable[int]:
    """Those at which the tuning file may have this product."""
    fixed = [size for size in ("m", "n", "k", "batches") if size not in sizes]
    read = operator.attrgetter(*fixed)
    alike = [product for product in winners() if read(product) == read(problem)]
    if sizes == ("expected_rows",):  # which only an entry's digest holds
        return counts if alike else ()
    return [getattr(product, sizes[0]) for product in alike]
