"""A product made ready for tensors of one set of shapes and strides. Calling it is cheap."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qgemm.compat import current_device, current_stream, empty_cuda
from qgemm.environment import log, logs
from qgemm.errors import SpecError
from qgemm.frontend.arguments import as_seed, seeds_of
from qgemm.frontend.call import Call, quantized_geometry
from qgemm.frontend.memory import MAX_OFFSET, lacks_address
from qgemm.frontend.prologue import unqualified
from qgemm.frontend.storage import STRICTEST_ALIGNMENT
from qgemm.lowering.placement import Placed
from qgemm.planner.config.signature import (
    COUNTERS,
    SCHEDULER_COUNTERS,
    partials_shape,
    pointer_names,
)
from qgemm.planner.config.split_k import SUM_BYTES, counters_per_slot
from qgemm.planner.plan import Plan
from qgemm.runtime.cache import launcher_for
from qgemm.runtime.counters import PER_THREAD_STREAM, in_place_of_per_thread_stream, with_counters
from qgemm.runtime.empty import EmptyProduct
from qgemm.runtime.overlap import Footprints
from qgemm.runtime.rearrange import Rearranger
from qgemm.runtime.shortcut import Describe, Shortcut, guard_of, guarded
from qgemm.runtime.tile_scales import ScaleTiler
from qgemm.runtime.transpose import Copier
from qgemm.values import ceil_div

_NUMBER_TYPES = {"float": float, "int": int, "bool": int}


def _allocator(call: Call, position: int) -> Callable[[], Tensor] | None:
    result, how = call.results[position], call.program.outputs[position].quantized
    if result.given:
        return None
    if how is None:
        return partial(empty_cuda, *result[:3])
    # Threads whose codes share a byte merge them into it, so it must start at zero.
    merged = how.part == "values" and how.quantizer.element.bits * (1 + how.axis) % 8 != 0
    padded = False  # with blocked scales that no thread writes
    if how.part == "scales" and how.quantizer.blocked:
        _, rows, k, *_ = quantized_geometry(call.spec, call.program.outputs[position], call.shapes)
        padded = result.shape[-2:] != (rows, ceil_div(k, how.quantizer.kind.block))
    zeroed = merged or padded or call.spec.varlen in ("m", "masked")
    return partial(result.allocate_padded, call.device, zeroed)


class Launch:
    def __init__(self, plan: Plan, call: Call, placed: list[Placed]) -> None:
        import tvm_ffi

        problem, program = plan.problem, call.program
        self._index = call.device.index
        self._program = program
        self._allocators = [_allocator(call, position) for position in range(len(call.results))]
        inputs = [place.storage.name for place in placed[: -len(call.results)]]
        self._inputs = list(map(unqualified, inputs))
        reads_product = program.reads_accumulator
        self._copies = [
            (i, place.axes, place.copy, Copier(place.copy, self._index, i > 1 or reads_product))
            for i, place in enumerate(placed)
            if place.copy
        ]
        self._tilers = {
            i: ScaleTiler(call, placed[i], plan.target)
            for i, _, copy, _ in self._copies
            if copy.order == "tiled"
        }
        self._rearrange = Rearranger(call) if self._copies else None
        defaults = dict(item for function in call.functions.values() for item in function.defaults)
        seeds = {name for x in call.functions.values() for name in seeds_of(x.program)}
        self._numbers: list[tuple[str, Callable[[Any], Any], Any]] = [
            (key, partial(as_seed, key) if key in seeds else number_type, defaults.get(key))
            for name in problem.desc.numbers
            for key in [unqualified(name)]
            for number_type in [_NUMBER_TYPES[problem.desc.arguments[name].kind]]
        ]
        given = any(result.given for result in call.results)
        self._footprints = Footprints(call, inputs) if given else None

        sizes = plan.sizes
        self._scratch_sizes = [
            math.prod(partials_shape(plan.config, program.outputs[position], sizes))
            for position in program.reduced
        ]
        self._scratch_sizes += [plan.workspace_bytes // SUM_BYTES] * plan.config.splits
        self.timeline: Tensor | None = None  # where a profiled kernel records
        self._counters = 0
        if COUNTERS in pointer_names(plan.config):
            self._counters = SCHEDULER_COUNTERS + plan.split.slots * counters_per_slot(plan.config)
        views = [entry for place in placed for entry in place.view]
        self._table = self._table_for_clones = tvm_ffi.Array([*sizes, *views])
        if given and sizes.constant_b:
            self._table_for_clones = tvm_ffi.Array([*sizes._replace(constant_b=0), *views])
        self._launcher: Callable[..., None] | None = None
        if problem.m and problem.n and problem.batches:
            with torch.cuda.device(self._index):
                self._launcher = launcher_for(plan.config)
            if self._counters:
                position = len(pointer_names(plan.config)) - 1
                self._launcher = with_counters(
                    self._launcher, self._index, self._counters, position
                )
        else:
            self._empty = EmptyProduct(call)

    def __call__(self, tensors: Mapping[str, Any]) -> Any:
        if current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(tensors)
        inputs = [tensors[name] for name in self._inputs]
        given: list[Tensor] = []
        table = self._table
        if self._footprints:
            out = tensors["out"]
            given = [out] if isinstance(out, Tensor) else [t for t in out if t is not None]
            if self._footprints.separate(inputs, given):
                table = self._table_for_clones  # a clone of b is no constant
            torch.autograd.graph.increment_version(given)
        outputs = [allocate() if allocate else given.pop(0) for allocate in self._allocators]

        if self._launcher is None:
            self._empty.fill(outputs, tensors)
        elif self._copies:
            self._launch_on_copies(inputs + outputs, tensors, table)
        else:
            self._launch([*map(Tensor.data_ptr, inputs + outputs)], tensors, table)
        return tuple(outputs) if self._program.returns_tuple else outputs[0]

    def shortcut(self, tensors: Mapping[str, Any], describe: Describe) -> Shortcut | None:
        """A function that repeats a call. One of input tensors alone also skips `__call__`."""
        launcher, table, index = self._launcher, self._table, self._index
        extras = self._footprints or self._copies or self._numbers
        if launcher is None or extras or len(tensors) != len({*self._inputs}):
            return guarded(self, tensors, describe)
        select, packed = operator.itemgetter(*self._inputs), self._program.returns_tuple
        unchanged = guard_of(*select(tensors))
        if unchanged is None:
            return None
        allocators: list[Any] = self._allocators
        needs_scratch = self._scratch_sizes or self._counters

        def repeat(tensors: Mapping[str, Any]) -> Any:
            inputs = select(tensors)
            if not unchanged(*inputs) or current_device() != index:
                return None
            outputs = tuple(map(operator.call, allocators))
            pointers = tuple(map(Tensor.data_ptr, inputs + outputs))
            if math.gcd(STRICTEST_ALIGNMENT, *pointers) % STRICTEST_ALIGNMENT:
                return None
            if min(pointers) < MAX_OFFSET and any(map(lacks_address, inputs)):
                return None
            if needs_scratch:
                self._launch([*pointers], tensors, table)
            else:
                launcher(pointers, table, current_stream(index))
            return outputs if packed else outputs[0]

        return repeat

    def _launch(self, values: list[float], tensors: Mapping[str, Any], table: Any) -> None:
        """`values` starts with the addresses of the inputs and the outputs."""
        stream = current_stream(self._index)
        if stream == PER_THREAD_STREAM:
            stream = in_place_of_per_thread_stream()
        scratch = []  # held until the launch, so that no two get the same memory
        for size in self._scratch_sizes:
            scratch.append(empty_cuda((size,), (1,), torch.float32))
            values.append(scratch[-1].data_ptr())
        if self.timeline is not None:
            values.append(self.timeline.data_ptr())
        for name, number_type, default in self._numbers:
            value = tensors.get(name)
            number = number_type(default if value is None else value)
            if number_type is int and not -(2**63) <= number < 2**63:
                raise SpecError(f"{name} is {number}; an integer ql.Scalar needs to fit in int64")
            values.append(number)
        assert self._launcher is not None
        self._launcher(values, table, stream)

    def _launch_on_copies(
        self, originals: list[Tensor], tensors: Mapping[str, Any], table: Any
    ) -> None:
        placed = list(originals)
        for position, axes, copy, make in self._copies:
            if logs():
                log(f"copy {copy.name} ({copy.nbytes:,} bytes): {copy.reason}")
            if tiler := self._tilers.get(position):
                placed[position] = tiler(tensors, self._index)
                continue
            source = originals[position]
            if copy.rearrangement == "none":
                source = source if axes == (...,) else source[axes]
            elif self._rearrange:
                source = self._rearrange(copy, source, tensors)
            placed[position] = make(source)
        self._launch([*map(Tensor.data_ptr, placed)], tensors, table)
        for position, axes, *_ in self._copies:
            if position >= len(self._inputs):
                with torch.no_grad():
                    originals[position][axes].copy_(placed[position])
