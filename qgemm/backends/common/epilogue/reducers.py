"""The device code of the IR's reductions: each has a state, a merge and a finish."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from cutlass import cute

from qgemm.backends.common.dsl.flow import select
from qgemm.backends.common.epilogue.maths import OPERATIONS

State = tuple[Any, ...]  # 32-bit values, as the reduction's `state` lists them


class Reducer(NamedTuple):
    merge: Callable[[Sequence[State]], State]  # in a fixed order, so that results repeat
    start: Callable[[Any, Any], State] = lambda value, index: (value,)  # of one element
    finish: Callable[[State], Any] = operator.itemgetter(0)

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


REDUCERS = {
    "sum": _of_one_word(_sum_of),
    "max": _of_one_word(max_of),
    "logsumexp": _of_one_word(_logsumexp),
}


def warp_max(value: Any, distances: Sequence[int]) -> Any:
    return REDUCERS["max"].merge_lanes((value,), distances)[0]
