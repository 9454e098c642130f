"""`ql.Blocks`: an argument with one entry for each block. Its node's inputs number the block."""

from dataclasses import dataclass
from typing import Any

from qgemm.errors import SpecError
from qgemm.frontend.formats.dtypes import Kind
from qgemm.frontend.ir.program import Node, Program
from qgemm.frontend.ir.trace import Trace
from qgemm.frontend.ir.value import Value, record
from qgemm.frontend.ir.widths import Width
from qgemm.values import ceil_div, python_number


@dataclass(frozen=True)
class Blocks:
    """One value for each block of `rows` by `columns`. The last blocks may be partial."""

    rows: int
    columns: int

    def __post_init__(self) -> None:
        for name in ("rows", "columns"):
            size = vars(self)[name] = python_number(getattr(self, name))
            if type(size) is not int or not 0 < size < 2**31:
                raise SpecError(f"{name} is {size!r}; ql.Blocks needs a positive integer")

    def __or__(self, other: None) -> "Blocks":
        """For `ql.Blocks(64, 1) | None`."""
        return self

    __ror__ = __or__

    def counts(self, rows: Any, columns: Any) -> tuple[Any, Any]:
        return ceil_div(rows, self.rows), ceil_div(columns, self.columns)

    def read(self, trace: Trace, name: str, kind: Kind) -> Value:
        row = Value(trace, trace.add("row_index", (), "int"))
        column = Value(trace, trace.add("column_index", (), "int", width=Width()))
        pairs = (row, self.rows), (column, self.columns)
        return record("blocks", [x if size == 1 else x // size for x, size in pairs], kind, name)


def blocks_of(program: Program, node: Node) -> Blocks:
    indices = (program.nodes[i] for i in node.inputs)
    return Blocks(*(int(program.nodes[x.inputs[1]].constant) if x.inputs else 1 for x in indices))
