"""A product made ready for tensors of one set of shapes and strides. Calling it is cheap."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from qgemm.environment import log
from qgemm.errors import SpecError
from qgemm.frontend.call import Call, split_out
from qgemm.frontend.ir import output_name
from qgemm.frontend.ops import REDUCTIONS
from qgemm.frontend.problem import Placed
from qgemm.planner.plan import Plan
from qgemm.planner.signature import Sizes, partials_shape
from qgemm.runtime.cache import launcher_for
from qgemm.runtime.overlap import Footprints

_NUMBER_TYPES = {"float": float, "int": int, "bool": int}
_counters: dict[tuple[int, int], Tensor] = {}


def _scheduler_counters(device: torch.device, stream: int) -> Tensor:
    """Launches on one stream share counters, which each leaves at zero. A graph owns its own."""
    if torch.cuda.is_current_stream_capturing():
        return torch.zeros(2, dtype=torch.int32, device=device)
    key = (device.index, stream)
    if key not in _counters:
        _counters.setdefault(key, torch.zeros(2, dtype=torch.int32, device=device))
    return _counters[key]


class Launch:
    def __init__(self, plan: Plan, call: Call, placed: list[Placed]) -> None:
        import tvm_ffi

        problem, program = plan.problem, call.program
        self._device, self._index = call.device, call.device.index
        self._program, self._dynamic = program, plan.scheduler == "dynamic"
        self._results = {output_name(i): result for i, result in enumerate(call.results)}
        self._allocated = [(n, result) for n, result in self._results.items() if not result.given]
        self._names = [place.storage.name for place in placed]
        self._copied = [place for place in placed if place.copy]
        defaults = dict(call.epilogue.defaults)
        self._numbers = [
            (name, _NUMBER_TYPES[program.arguments[name].kind], defaults.get(name))
            for name in problem.form.numbers
        ]
        given = [name for name, result in self._results.items() if result.given]
        self._footprints = Footprints(call, self._names, given) if given else None

        sizes = Sizes(
            problem.m, problem.n, problem.k, problem.batches,
            plan.swizzle, plan.clusters, plan.work_limit,
        )  # fmt: skip
        self._partials = [
            math.prod(partials_shape(plan.blueprint, output, sizes))
            for output in program.outputs
            if output.reduction
        ]
        self._table = tvm_ffi.Array([*sizes, *(entry for place in placed for entry in place.view)])
        self._launcher: Callable[..., None] | None = None
        if problem.m and problem.n and problem.batches:
            with torch.cuda.device(self._index):
                self._launcher = launcher_for(plan.blueprint)

    def __call__(self, tensors: Mapping[str, Any]) -> Any:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self(tensors)
        bound = dict(tensors)
        if self._footprints:
            bound |= split_out(tensors["out"], len(self._results))
            self._footprints.separate(bound)
        for name, result in self._allocated:
            bound[name] = result.allocate(self._device)
        outputs = [bound[name] for name in self._results]

        if self._launcher is None:
            self._fill_empty(outputs)
        elif self._copied:
            self._launch_on_copies(self._launcher, bound)
        else:
            self._launch(self._launcher, bound)
        if self._footprints:
            torch.autograd.graph.increment_version([t for t in outputs if not t.is_inference()])
        return tuple(outputs) if self._program.returns_tuple else outputs[0]

    def _launch(self, launcher: Callable[..., None], bound: Mapping[str, Any]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        values = [bound[name].data_ptr() for name in self._names]
        if self._partials or self._dynamic:
            scratch = [torch.empty(n, dtype=torch.float32, device=self._device) for n in self._partials]
            if self._dynamic:
                scratch.append(_scheduler_counters(self._device, stream))
            values += [tensor.data_ptr() for tensor in scratch]
        for name, number_type, default in self._numbers:
            value = bound.get(name)
            number = number_type(default if value is None else value)
            if number_type is int and not -(2**63) <= number < 2**63:
                raise SpecError(f"{name} is {number}; an integer ql.Scalar needs to fit in int64")
            values.append(number)
        launcher(values, self._table, stream)

    def _launch_on_copies(self, launcher: Callable[..., None], bound: Mapping[str, Any]) -> None:
        copies = {}
        with torch.no_grad():
            for storage, _, axes, copy in self._copied:
                assert copy is not None
                log(f"copy {copy.name} ({copy.nbytes:,} bytes): {copy.reason}")
                copies[storage.name] = copy.make(bound[storage.name][axes])
            self._launch(launcher, {**bound, **copies})
            for storage, _, axes, _ in self._copied:
                if storage.name in self._results:
                    bound[storage.name][axes].copy_(copies[storage.name])

    def _fill_empty(self, outputs: list[Tensor]) -> None:
        """There are no tiles: reductions are of nothing, and any rows belong to no group."""
        pairs = zip(self._program.outputs, self._results.values(), strict=True)
        for tensor, (output, result) in zip(outputs, pairs, strict=True):
            if output.reduction:
                tensor.fill_(REDUCTIONS[output.reduction])
            elif not result.given:
                tensor.zero_()
