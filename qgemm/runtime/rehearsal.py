"""Runs code on meta tensors, to learn which kernels it would launch on a GPU."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.frontend.call import Call
from qgemm.frontend.memory import map_outputs
from qgemm.frontend.storage import meta_view
from qgemm.planner.plan import Plan
from qgemm.planner.target import Target
from qgemm.runtime.compiler import PassRecipe


class Rehearsal(NamedTuple):
    """What hears of each launch, in its place."""

    target: Target
    on_product: Callable[[Call, Plan | None], None]
    on_pass: Callable[[PassRecipe], None]

    def product(self, call: Call, plan: Plan | None) -> Any:
        self.on_product(call, plan)
        return call.pack([result.allocate("meta") for result in call.results])

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with torch.no_grad():
                yield
        finally:
            _current.reset(token)


_current: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)
current_rehearsal = _current.get


def takes_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda or current_rehearsal() is not None


def stand_in(value: Any) -> Any:
    return meta_view(value, value.shape, value.stride()) if isinstance(value, Tensor) else value


def stand_ins(tensors: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: stand_in(value) for name, value in tensors.items()}
    if found.get("out") is not None:
        found["out"] = map_outputs(lambda _, out: stand_in(out), tensors["out"])
    return found
