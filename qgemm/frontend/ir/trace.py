"""Records the operations of an epilogue, and reduces the record to a `Program`."""

import linecache
import sys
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

# Refuses a call, given its arguments, the rows that groups are sure to own, and its columns.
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


def _callers() -> Iterable[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame, frame.f_lineno
        frame = frame.f_back


def mistake(message: str) -> SpecError:
    return SpecError(f"{user_place(_callers())}: {message}")


def current_trace() -> "Trace":
    trace = active_trace.get()
    if trace is None:
        raise mistake(
            "qgemm.language works only inside an @qgemm.epilogue that a product is tracing; "
            "pass the epilogue as Spec(epilogue=...)"
        )
    return trace


class Trace:
    def __init__(self, accumulator: Kind, requirements: list[Requirement] | None = None) -> None:
        self.requirements = [] if requirements is None else requirements
        self.nodes: list[Node] = []
        self.widths: list[Width | None] = []
        self.blocks: dict[int, int] = {}  # of each split_halves and join_halves
        self.places: list[str] = []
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
        self.places.append(user_place(_callers()))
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
        """Settles the widths, then drops dead and repeated work."""
        nodes = [
            replace(node, columns=self._columns(width)) if width else node
            for node, width in zip(self.nodes, self.widths, strict=True)
        ]
        live = live_nodes(nodes, [root for output in outputs for root in _roots(output)])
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


def _roots(output: Output) -> list[int]:
    return [output.node, output.quantized.global_scale] if output.quantized else [output.node]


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
