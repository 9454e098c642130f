"""Records the operations of an epilogue, and reduces the record to a `Program`."""

import linecache
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from types import FrameType
from typing import Any

from qgemm.errors import SpecError
from qgemm.frontend.formats.dtypes import Kind
from qgemm.frontend.ir.ops import OPS
from qgemm.frontend.ir.program import Columns, Node, Output, Program
from qgemm.frontend.ir.widths import Width, infer_folds

_LIBRARIES = ("qgemm.frontend", "qgemm.language", "torch", "numpy")

# A check of a call, which raises. It takes the arguments, m (0 for a ragged or masked M) and n.
Requirement = Callable[[Mapping[str, Any], int, int], None]

active_trace: ContextVar["Trace | None"] = ContextVar("active_trace", default=None)


def user_place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """File, line and source of the first of `frames` that the epilogue's author wrote."""
    for frame, line in frames:
        module = f"{frame.f_globals.get('__name__')}."
        if not any(module.startswith(f"{library}.") for library in _LIBRARIES):
            file = frame.f_code.co_filename
            source = linecache.getline(file, line).strip()
            return f"{file}:{line}" + (f" (`{source}`)" if source else "")
    return "the epilogue"


def _current_place() -> str:
    return user_place(traceback.walk_stack(sys._getframe()))


def mistake(message: str) -> SpecError:
    return SpecError(f"{_current_place()}: {message}")


def current_trace() -> "Trace":
    trace = active_trace.get()
    if trace is None:
        raise mistake(
            "qgemm.language works only inside an @qgemm.epilogue that a product is tracing; "
            "pass the epilogue as Spec(epilogue=...)"
        )
    return trace


class Trace:
    def __init__(self, accumulator: Kind) -> None:
        self.requirements: list[Requirement] = []
        self.nodes: list[Node] = []
        self.widths: list[Width | None] = []
        self.blocks: dict[int, int] = {}  # of each split_halves and join_halves
        self.places: list[str] = []
        self.prints: list[int] = []  # which live on, though nothing reads them
        self.accumulator = Width()
        self.add("accumulator", (), accumulator, width=self.accumulator)

    def add(
        self,
        op: str,
        inputs: Sequence[int],
        kind: Kind,
        detail: str = "",
        width: Width | None = None,
    ) -> int:
        self.nodes.append(Node(op, tuple(inputs), kind, detail))
        self.widths.append(width)
        self.places.append(_current_place())
        return len(self.nodes) - 1

    def common_width(self, inputs: Sequence[int]) -> Width | None:
        widths = [width for i in inputs if (width := self.widths[i])]
        for other in widths[1:]:
            if not widths[0].unite(other):
                first, second = (self._columns(w).describe() for w in (widths[0], other))
                raise mistake(
                    f"widths do not match: {first} columns against {second}; split the wider "
                    "value or join the narrower one, with ql.split_pairs, ql.join_pairs or "
                    "their halves forms"
                )
        return widths[0] if widths else None

    def _columns(self, width: Width) -> Columns:
        return Columns(width.relative_to(self.accumulator))

    def finish(self, outputs: Sequence[Output], returns_tuple: bool) -> Program:
        """Infers the widths, then eliminates dead code and common subexpressions."""
        nodes = [
            replace(node, columns=self._columns(width)) if width else node
            for node, width in zip(self.nodes, self.widths, strict=True)
        ]
        global_scales = [x.quantized.global_scale for x in outputs if x.quantized]
        live = live_nodes(nodes, [x.node for x in outputs] + global_scales + self.prints)
        for index, folds in infer_folds(nodes, live, self.blocks, self.places).items():
            columns = nodes[index].columns
            assert columns is not None
            nodes[index] = replace(nodes[index], columns=replace(columns, folds=folds))
        aliases = _promote_integer_scalars(nodes, live, outputs)

        numbers: dict[Node, int] = {}
        renumbered: dict[int, int] = {}
        for index in live:
            node = nodes[aliases.get(index, index)]
            inputs = [renumbered[i] for i in node.inputs]
            if node.op in OPS and OPS[node.op].commutes:
                inputs.sort()
            unique = replace(node, inputs=tuple(inputs))
            renumbered[index] = numbers.setdefault(unique, len(numbers))
        finished = tuple(
            replace(
                o,
                node=renumbered[o.node],
                columns=nodes[o.node].columns or Columns(),
                quantized=o.quantized
                and o.quantized._replace(global_scale=renumbered[o.quantized.global_scale]),
            )
            for o in outputs
        )
        return Program(tuple(numbers), finished, returns_tuple)


def live_nodes(nodes: Sequence[Node], roots: Sequence[int]) -> list[int]:
    live = {0, *roots}
    for index in reversed(range(len(nodes))):
        if index in live:
            live.update(nodes[index].inputs)
    return sorted(live)


def _promote_integer_scalars(
    nodes: list[Node], live: Sequence[int], outputs: Sequence[Output]
) -> dict[int, int]:
    """An integer scalar that is only used as a float becomes one, so 2 and 2.5 share a kernel.

    Returns the casts that this makes needless, each with its scalar.
    """
    aliases = {}
    for index in live:
        if nodes[index].op == "scalar" and all(output.node != index for output in outputs):
            users = [i for i in live if index in nodes[i].inputs]
            if all((nodes[i].op, nodes[i].detail) == ("cast", "float32") for i in users):
                nodes[index] = replace(nodes[index], kind="float")
                aliases.update(dict.fromkeys(users, index))
    return aliases
