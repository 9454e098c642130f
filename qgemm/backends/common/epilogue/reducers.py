"""The device code of the IR's reductions: each has a state, a merge and a finish."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from qgemm.backends.common.dsl import codec
from qgemm.backends.common.dsl.flow import larger, select, smaller
from qgemm.backends.common.dsl.ptx import assemble
from qgemm.backends.common.epilogue.maths import OPERATIONS
from qgemm.frontend.ir.reductions import NEGLIGIBLE_LOG, NO_INDEX

State = tuple[Any, ...]  # 32-bit values, as the reduction's `state` lists them


class Element(NamedTuple):
    """Of a run of one lane's columns, in rising order."""

    value: Any
    exists: Any
    column: int  # counted from the run's first


class Reducer(NamedTuple):
    merge: Callable[[Sequence[State]], State]  # in a fixed order, so that results repeat
    start: Callable[[Any, Any], State] = lambda value, index: (value,)  # of one element
    finish: Callable[[State], Any] = operator.itemgetter(0)
    # The state of a run and its first index, where that is quicker than merging its elements.
    scan: Callable[[Sequence[Element], Any], State] | None = None

    def merge_lanes(self, state: State, distances: Sequence[int]) -> State:
        for distance in distances:
            other = tuple(cute.arch.shuffle_sync_bfly(word, distance) for word in state)
            state = self.merge([state, other])
        return state


def _of_one_word(merge: Callable[[Sequence[Any]], Any]) -> Reducer:
    return Reducer(lambda states: (merge([word for (word,) in states]),))


max_of, _sum_of = partial(reduce, OPERATIONS["maximum"]), partial(reduce, operator.add)


def _logsumexp(values: Sequence[Any]) -> Any:
    largest = max_of(values)
    shift = select(OPERATIONS["abs"](largest) == math.inf, 0.0, largest)
    return shift + OPERATIONS["log"](_sum_of(OPERATIONS["exp"](x - shift) for x in values))


def _merge_entropies(states: Sequence[State]) -> State:
    """A state is the largest logit, the sum of exp(-gap) for each logit's gap below that, and the
    sum of gap * exp(-gap)."""
    largest = max_of([state[0] for state in states])
    shift = select(largest == -math.inf, 0.0, largest)
    masses, moments = [], []
    for top, mass, moment in states:
        gap = OPERATIONS["minimum"](shift - top, -NEGLIGIBLE_LOG)
        weight = OPERATIONS["exp"](-gap)
        masses.append(weight * mass)
        moments.append(weight * (gap * mass + moment))
    return largest, _sum_of(masses), _sum_of(moments)


def _scan_entropy(run: Sequence[Element], first: Any) -> State:
    """Adding -0 changes nothing, so the compiler drops it."""
    return _merge_entropies([(select(x.exists, x.value, -math.inf), 1.0, -0.0) for x in run])


def _entropy_of(state: State) -> Any:
    _, mass, moment = state
    return OPERATIONS["log"](mass) + OPERATIONS["div"](moment, mass)


def _merge_moments(states: Sequence[State]) -> State:
    """Counts, means and sums of squared deviations, by Chan's formula, in which nothing cancels."""
    count = _sum_of(n for n, _, _ in states)
    mean = OPERATIONS["div"](_sum_of(n * x for n, x, _ in states), max_of([count, 1.0]))
    return count, mean, _sum_of(n * (x - mean) * (x - mean) + squares for n, x, squares in states)


def _merge_exponentials(states: Sequence[State]) -> State:
    """The largest element, and the sum of each element's exponential relative to it."""
    largest = max_of([top for top, _ in states])
    shift = select(OPERATIONS["abs"](largest) == math.inf, 0.0, largest)
    return largest, _sum_of(total * OPERATIONS["exp"](top - shift) for top, total in states)


def _softmax_total(state: State) -> Any:
    """An infinite maximum minus itself is NaN."""
    return select(OPERATIONS["abs"](state[0]) == math.inf, math.nan, state[1])


def _words(integer: Any) -> State:
    return tuple(codec.pack([integer], "int64"))


def _integer(state: State) -> Any:
    return codec.unpack(state[:2], "int64")[0]


def _exact(combine: Callable[[Any, Any], Any]) -> Reducer:
    def merge(states: Sequence[State]) -> State:
        return _words(reduce(combine, map(_integer, states)))

    return Reducer(merge, lambda value, index: _words(value), _integer)


def _first_index(states: Sequence[State], ties: Sequence[Any]) -> Any:
    pairs = zip(states, ties, strict=True)
    return reduce(smaller, (select(tied, state[-1], NO_INDEX) for state, tied in pairs))


def _index_of(state: State) -> Any:
    return select(state[-1] == NO_INDEX, -1, state[-1])


def _merge_largest(states: Sequence[State]) -> State:
    """NaN wins, and equals nothing."""
    best = max_of([value for value, _ in states])
    ties = [(value == best) | OPERATIONS["ne"](value, value) for value, _ in states]
    return best, _first_index(states, ties)


def _float_position(signed: str) -> Reducer:
    """`signed` adds a value to zero or subtracts it, which also turns -0 into +0."""

    def ranked(value: Any) -> Any:
        return assemble(f"{signed}.rn.f32 $0, 0f00000000, $1;", [Float32], value, pure=True)[0]

    def scan(run: Sequence[Element], first: Any) -> State:
        """The running maximum has only one NaN, so its bits change exactly at a new leader."""
        best, leader = Float32(-math.inf), Int32(0)
        for value, exists, column in run:
            before, best = best, max_of([best, select(exists, ranked(value), -math.inf)])
            if column:
                leader = select(best.bitcast(Int32) != before.bitcast(Int32), column, leader)
        return best, select(run[0].exists, first + leader, NO_INDEX)

    return Reducer(_merge_largest, lambda x, index: (ranked(x), Int32(index)), _index_of, scan)


def _exact_position(ranked: Callable[[Any], Any]) -> Reducer:
    def merge(states: Sequence[State]) -> State:
        values = list(map(_integer, states))
        best = reduce(larger, values)
        return *_words(best), _first_index(states, [value == best for value in values])

    return Reducer(merge, lambda x, index: (*_words(ranked(Int64(x))), Int32(index)), _index_of)


REDUCERS = {
    "sum": _of_one_word(_sum_of),
    "mean": _of_one_word(_sum_of),
    "max": _of_one_word(max_of),
    "min": _of_one_word(partial(reduce, OPERATIONS["minimum"])),
    "logsumexp": _of_one_word(_logsumexp),
    "entropy": Reducer(
        _merge_entropies, lambda x, index: (x, Float32(1), Float32(0)), _entropy_of, _scan_entropy
    ),
    "argmax": _float_position("add"),
    "argmin": _float_position("sub"),
    "topk": _float_position("add"),
    # Adding -0 changes nothing, so the compiler drops it.
    "variance": Reducer(
        _merge_moments, lambda x, _: (Float32(1), x, Float32(-0.0)), operator.itemgetter(2)
    ),
    "softmax_total": Reducer(_merge_exponentials, lambda x, _: (x, Float32(1)), _softmax_total),
    "exact_sum": _exact(operator.add),
    "exact_max": _exact(larger),
    "exact_min": _exact(smaller),
    "exact_argmax": _exact_position(lambda x: x),
    "exact_argmin": _exact_position(OPERATIONS["not"]),
}


def warp_max(value: Any, distances: Sequence[int]) -> Any:
    return REDUCERS["max"].merge_lanes((value,), distances)[0]
