"""Runs code on meta tensors, to learn which kernels it would launch on a GPU."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.frontend.call import Call
from qgemm.frontend.ir.program import output_name
from qgemm.frontend.memory import map_outputs
from qgemm.frontend.storage import meta_view
from qgemm.lowering.placement import Placed
from qgemm.lowering.prints import without_prints
from qgemm.lowering.row_passes import RowPasses
from qgemm.planner.pins import Pins
from qgemm.planner.plan import Plan
from qgemm.planner.target import Target
from qgemm.runtime.compiler import PassRecipe
from qgemm.runtime.problems import ways_to_run
from qgemm.runtime.tile_scales import ScaleTiler
from qgemm.runtime.transpose import plan_transposition


class Rehearsal(NamedTuple):
    """What hears of each launch, in its place."""

    target: Target
    on_product: Callable[[Call, Plan | None], None]
    on_pass: Callable[[PassRecipe], None]

    def product(self, call: Call, plan: Plan | None) -> Any:
        call = without_prints(call)
        self.on_product(call, plan)
        if call.program.kept and ways_to_run(call, self.target, Pins())[-1][0].passes:
            for later in RowPasses(call).later_calls(call):
                self.on_product(later, None)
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


def copying_kernels(call: Call, placed: list[Placed], target: Target) -> Iterator[PassRecipe]:
    """Those of a product's copies. Torch makes the rest."""
    if call.program.kept:  # the product may have other outputs, which need no copy
        placed = [place for place in placed if place.storage.name in call.arguments]
    outputs = {output_name(i): result for i, result in enumerate(call.results)}
    for place in placed:
        storage, _, axes, copy = place
        if copy and copy.order == "tiled":
            yield ScaleTiler(call, place, target).recipe
        elif copy and copy.rearrangement == "none":
            given = call.arguments.get(storage.name)
            source = outputs[storage.name].allocate("meta") if given is None else given
            if planned := plan_transposition(copy, source[axes], target):
                yield planned.recipe


def takes_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda or current_rehearsal() is not None


def stand_in(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return meta_view(value, value.shape, value.stride()).requires_grad_(value.requires_grad)


def stand_ins(tensors: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: stand_in(value) for name, value in tensors.items()}
    if found.get("out") is not None:
        found["out"] = map_outputs(lambda _, out: stand_in(out), tensors["out"])
    return found
