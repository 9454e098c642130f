"""The launches of a call whose epilogue goes on using a reduction that its kernel cannot hold.

After the product, each further sweep of the epilogue is the epilogue of a product that is too short
to cost anything. So it has all that an epilogue has, from ragged rows to quantising.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.frontend.call import Call, Result, check_call
from qgemm.frontend.epilogue import TracedEpilogue
from qgemm.frontend.formats import dtypes
from qgemm.frontend.ir.program import Program, output_name
from qgemm.frontend.ir.sweeps import Sweep, divide
from qgemm.frontend.shapes import Shapes
from qgemm.frontend.spec import Spec
from qgemm.frontend.storage import meta_view
from qgemm.lowering.blocks import blocks_beyond_tiles
from qgemm.lowering.prints import without_prints

_GROUP_KEYS = ("cu_seqlens", "offs", "counts", "expected_rows")
_DESTINATION_KEYS = ("out", "out_index")
_SHORTEST_K = 8  # that TMA loads without a copy; no sweep reads the sums, so any values will do


class RowPass(NamedTuple):
    sweep: Sweep
    spec: Spec
    keys: tuple[str, ...]  # the arguments that it takes, if they are there


class RowPasses:
    """It holds no tensor."""

    def __init__(self, call: Call) -> None:
        self._shapes, self._outputs = call.shapes, len(call.results)
        program = _with_stated_dtypes(without_prints(call))
        # One of the user's tensors may share memory with what a pass reads, and scatter moves rows.
        defers = call.spec.scatter or any(result.given for result in call.results)
        self._first, *later = divide(program, blocks_beyond_tiles(program, call.shapes.n), defers)
        self.later = [
            _later_pass(call, sweep, number, number == len(later))
            for number, sweep in enumerate(later, 1)
        ]

    def first_call(self, call: Call) -> Call:
        """It allocates all of its outputs."""
        program, returned = self._first.program, dict(self._first.returned)
        results = []
        for position, output in enumerate(program.outputs):
            if position in returned:
                results.append(call.results[returned[position]])
                continue
            width = () if output.reduction else (output.columns.width(self._shapes.n),)
            like = torch.empty((*self._shapes.batch, self._shapes.m, *width), device="meta")
            dtype = dtypes.from_name(str(output.dtype))
            results.append(Result(tuple(like.shape), like.stride(), dtype, False))
        dropped = {"out_index", *map(output_name, range(self._outputs))}
        arguments = {name: x for name, x in call.arguments.items() if name not in dropped}
        unread = tuple(name for name in call.epilogue.keys if name not in program.arguments)
        epilogue = replace(call.epilogue, program=program, fixed=(), unread=unread)
        spec = replace(call.spec, scatter=False, epilogue=epilogue)
        return replace(
            call, spec=spec, epilogue=epilogue, arguments=arguments, results=tuple(results)
        )

    def later_calls(self, call: Call) -> list[Call]:
        """On meta tensors."""
        calls = [self.first_call(call)]
        tensors = {name: _stand_in(x) for name, x in call.arguments.items()}
        if any(result.given for result in call.results):
            tensors["out"] = [tensors.get(output_name(i)) for i in range(self._outputs)]

        def launch(number: int, own: Mapping[str, Any]) -> list[Tensor]:
            if number:
                calls.append(check_call(self.later[number - 1].spec, own))
            return [result.allocate("meta") for result in calls[-1].results]

        self.run(tensors, launch)
        return calls[1:]

    def run(
        self,
        tensors: Mapping[str, Any],
        launch: Callable[[int, Mapping[str, Any]], Sequence[Tensor]],
    ) -> list[Tensor]:
        """The call's outputs. `launch` runs the pass of that number on its arguments."""
        known, outputs = dict(tensors), dict[int, Tensor]()
        for number, sweep in enumerate((self._first, *(x.sweep for x in self.later))):
            results = launch(number, self._arguments(number, known) if number else tensors)
            if sweep.block:
                (source,) = sweep.program.arguments
                *rows, width = known[source].shape
                results = [results[0].view(*rows, width // sweep.block)]
            known |= {name: results[own] for own, name in sweep.handed_on}
            outputs |= {position: results[own] for own, position in sweep.returned}
        return [outputs[position] for position in range(self._outputs)]

    def _arguments(self, number: int, known: Mapping[str, Any]) -> dict[str, Any]:
        (sweep, spec, keys), shapes = self.later[number - 1], self._shapes
        own = {key: known[key] for key in keys if known.get(key) is not None}
        if sweep.block:
            own = {key: x.reshape(x.numel() // sweep.block, sweep.block) for key, x in own.items()}
            shapes = Shapes(len(own[keys[0]]), sweep.block, _SHORTEST_K, (), ())
        groups = shapes.groups if spec.varlen else ()
        a, b = (
            torch.empty((*lines, _SHORTEST_K), dtype=torch.bfloat16, device=known["a"].device)
            for lines in ((*shapes.batch, shapes.m), (*groups, shapes.n))
        )
        return {"a": a, "b": b.mT} | own


def _with_stated_dtypes(call: Call) -> Program:
    outputs = tuple(
        replace(output, dtype=dtypes.name_of(result.dtype)) if output.is_matrix else output
        for output, result in zip(call.program.outputs, call.results, strict=True)
    )
    return replace(call.program, outputs=outputs)


def _later_pass(call: Call, sweep: Sweep, number: int, is_last: bool) -> RowPass:
    name, varlen = f"{call.epilogue.name}_pass{number + 1}", call.spec.varlen
    defaults = tuple(x for x in call.epilogue.defaults if x[0] in sweep.program.arguments)
    spec = Spec(
        out_layout=call.spec.out_layout,
        varlen=None if varlen == "k" or sweep.block else varlen,
        scatter=call.spec.scatter and is_last,
        batch_invariant=call.spec.batch_invariant,
        epilogue=TracedEpilogue(name, sweep.program, defaults, (), ()),
    )
    keys = *sweep.program.arguments, *_GROUP_KEYS * bool(spec.varlen), *_DESTINATION_KEYS * is_last
    return RowPass(sweep, spec, keys)


def _stand_in(value: Any) -> Any:
    return meta_view(value, value.shape, value.stride()) if isinstance(value, Tensor) else value
