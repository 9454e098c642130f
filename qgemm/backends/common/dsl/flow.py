"""Device control flow as plain Python: `with when(...)`, `for i in loop(...)`, and `Cell`.

These emit the DSL's structured control flow directly, so kernel code needs no source rewriting and
may use generators, closures and ordinary objects. A body is traced once. What it computes is
visible afterwards only through a `Cell`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from cutlass import Boolean, Int32, Uint32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf
from cutlass.cutlass_dsl import LoopUnroll, for_generate, select_, while_generate, yield_out


class Cell:
    """A variable that changes across loops and branches. It ends up in a register."""

    def __init__(self, initial: Any) -> None:
        self._type = type(initial)
        self._storage = cute.make_rmem_tensor(1, self._type)
        self.value = initial

    @property
    def value(self) -> Any:
        return self._storage[0]

    @value.setter
    def value(self, value: Any) -> None:
        self._storage[0] = self._type(value)


@contextmanager
def when(condition: Any) -> Iterator[None]:
    if condition is True:
        yield
        return
    branch = scf.IfOp(Boolean(condition).ir_value(), [], has_else=False)
    with ir.InsertionPoint(branch.then_block):
        yield
        yield_out()


def either(condition: Any, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    branch = scf.IfOp(Boolean(condition).ir_value(), [], has_else=True)
    for block, body in ((branch.then_block, then), (branch.else_block, otherwise)):
        with ir.InsertionPoint(block):
            body()
            yield_out()


def switch(value: Any, cases: Iterable[int], body: Callable[[int], None]) -> None:
    """`value` must be one of the cases, among which it searches by halves."""
    ordered = sorted(cases)
    if half := len(ordered) // 2:
        lower, upper = (partial(switch, value, x, body) for x in (ordered[:half], ordered[half:]))
        either(value < ordered[half], lower, upper)
    else:
        body(ordered[0])


def loop(start: Any, stop: Any, step: Any = 1, unroll: int = 1) -> Iterator[Any]:
    count = Int32(stop) - start  # from zero, since the DSL caches the start as a constant
    for index in for_generate(0, count, Int32(step), unroll=LoopUnroll(count=unroll)):
        yield Int32(index) + start
        yield_out()


def repeat_while(condition: Callable[[], Any]) -> Iterator[None]:
    with while_generate([], lambda: Boolean(condition())):
        yield
        yield_out()


def select(condition: Any, x: Any, y: Any) -> Any:
    """`x if condition else y`, for traced values and Python's alike."""
    if isinstance(condition, bool):
        return x if condition else y
    traced = [type(value) for value in (x, y) if not isinstance(value, int | float)]
    kind = max(traced, key=lambda candidate: candidate.width, default=Int32)
    return kind(select_(Boolean(condition.ir_value()), kind(x).ir_value(), kind(y).ir_value()))


def quotient(x: Any, y: Any) -> Any:
    """`x // y`, where neither is negative. A traced floor with signs takes twice as long."""
    if isinstance(x, int) and isinstance(y, int):
        return x // y
    return Int32(Uint32(x) // Uint32(y))


def quotient_up(x: Any, y: Any) -> Any:
    return quotient(x + y - 1, y)


def smaller(x: Any, y: Any) -> Any:
    return select(x < y, x, y)


def larger(x: Any, y: Any) -> Any:
    return select(x > y, x, y)


def clamp(x: Any, low: Any, high: Any) -> Any:
    return smaller(larger(x, low), high)
