"""A prologue: an element-wise function of one operand, traced as an epilogue is."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from qgemm.errors import SpecError
from qgemm.frontend.epilogue import Epilogue, TracedEpilogue
from qgemm.frontend.formats.dtypes import Kind
from qgemm.frontend.ir.ops import OPS
from qgemm.frontend.ir.program import ARGUMENTS, Program
from qgemm.frontend.ir.trace import Trace

_LEAVES = "accumulator", "constant", "row_index", "column_index", "group_index"


class Prologue(Epilogue):
    """What `@qgemm.prologue` makes of a function. In its IR, the accumulator is the operand."""

    noun, subject, first = "prologue", "the operand", "x"

    def _run(
        self, trace: Trace, kinds: Mapping[str, Kind], constants: Mapping[str, Any]
    ) -> Program:
        program = super()._run(trace, kinds, constants)
        if program.returns_tuple:
            raise SpecError(f"the prologue {self.name} returns a tuple; it needs to return a value")
        (output,) = program.outputs
        others = [x.op for x in program.nodes if x.op not in (*_LEAVES, *ARGUMENTS, "cast", *OPS)]
        others = [program.nodes[index].reduction for index in program.kept] or others
        if others or not output.is_matrix:
            used = others[0] if others else output.reduction or "quantize"
            raise SpecError(
                f"the prologue {self.name} uses ql.{used}, but a prologue is element-wise"
            )
        return program


def prologue(function: Callable[..., Any]) -> Prologue:
    """Marks an element-wise function of an operand, written in `qgemm.language`, as a prologue."""
    return function if isinstance(function, Prologue) else Prologue(function)


def qualified(operand: str, traced: TracedEpilogue) -> TracedEpilogue:
    """With arguments such as "b:scale". A kernel may address one tensor in a way for each use."""
    nodes = tuple(
        replace(node, detail=f"{operand}:{node.detail}") if node.op in ARGUMENTS else node
        for node in traced.program.nodes
    )
    return TracedEpilogue(traced.name, replace(traced.program, nodes=nodes), (), (), ())


def unqualified(name: str) -> str:
    """The key of an argument among the user's tensors."""
    return name.rpartition(":")[2]
