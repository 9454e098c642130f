"""The shapes that the arguments of an epilogue or a prologue need."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.ir.blocks import blocks_of
from qgemm.frontend.ir.program import Columns, Node, Program
from qgemm.frontend.ir.random_bits import signed
from qgemm.frontend.ir.trace import live_nodes
from qgemm.frontend.shapes import Shapes, broadcasts_to
from qgemm.frontend.sizes import holds, same_shape

MAX_TABLE_RANK = 3


class Domain(NamedTuple):
    """The matrices that a function is of: the result, or an operand."""

    rows: int
    columns: int
    groups: tuple[int, ...]
    ragged: str | None  # "rows" or "columns", if the groups lie along one of them

    def leading(self, role: str) -> tuple[int, ...]:
        """An argument that runs along the ragged axis serves every group."""
        across = {"per_row": "columns", "per_column": "rows"}.get(role)
        return self.groups if self.ragged in (None, across) else ()

    def tail(self, program: Program, node: Node) -> tuple[int, ...]:
        rows, width = self.rows, (node.columns or Columns()).width(self.columns)
        if node.op == "blocks":
            return blocks_of(program, node).counts(rows, width)
        return {"per_row": (rows,), "per_column": (width,), "tile": (rows, width)}[node.op]


def domain_of(name: str, varlen: str | None, shapes: Shapes) -> Domain:
    """Of "a" after any gather, of "b", or of "out"."""
    rows, columns = {"a": ("m", "k"), "b": ("k", "n"), "out": ("m", "n")}[name]
    ragged = {rows: "rows", columns: "columns"}.get(varlen or "")
    return Domain(getattr(shapes, rows), getattr(shapes, columns), shapes.groups, ragged)


def seeds_of(program: Program) -> list[str]:
    """The integer scalars that random numbers are drawn from."""
    keys = [index for index, node in enumerate(program.nodes) if node.op == "row_key"]
    sources = [program.nodes[i] for i in live_nodes(program.nodes, keys)] if keys else []
    return [node.detail for node in sources if (node.op, node.kind) == ("scalar", "int")]


def as_seed(name: str, value: Any) -> Any:
    """A seed may be unsigned, as `torch.initial_seed()` is."""
    if isinstance(value, Tensor):
        return value
    if not -(2**63) <= value < 2**64:
        raise SpecError(f"{name} is {value}; a seed needs to fit in 64 bits")
    return signed(int(value))


def check_arguments(program: Program, arguments: Mapping[str, Any], domain: Domain) -> None:
    for name, node in program.arguments.items():
        value = arguments[name]
        if not isinstance(value, Tensor):
            continue
        shape = tuple(value.shape)
        if node.op == "scalar":
            if not holds(value.numel() == 1):
                raise SpecError(f"{name} has shape {shape}; a ql.Scalar needs one element")
        elif node.op == "table":
            if value.dim() != len(node.inputs) or not 1 <= value.dim() <= MAX_TABLE_RANK:
                raise SpecError(
                    f"{name} has shape {shape} and is read at {len(node.inputs)} indices; a "
                    f"ql.Table needs one index per dimension, and 1 to {MAX_TABLE_RANK} dimensions"
                )
        else:
            tail, leading = domain.tail(program, node), domain.leading(node.op)
            fits = same_shape(shape[-len(tail) :], tail)
            if not (fits and broadcasts_to(shape[: -len(tail)], leading)):
                batched = f" or {(*leading, *tail)}" if leading else ""
                raise SpecError(f"{name} has shape {shape}; it needs {tail}{batched}")
