"""Prologues that the selftest and the fuzzer use. They keep sums of order one."""

from typing import Any

import qgemm
import qgemm.language as ql
from qgemm.frontend.ir.blocks import Blocks
from qgemm.testing.template import Wanted

# mypy takes no call for an annotation.
Of32: Any = Blocks(32, 1)
Of128: Any = Blocks(128, 1)
Uneven: Any = Blocks(24, 5)

_SHRINK = 1 / 128  # so that sums of a few hundred codes are of order one


@qgemm.prologue
def symmetric_codes(codes: ql.Value, step: Of128) -> ql.Value:
    return (codes - 8) * (step * _SHRINK)


@qgemm.prologue
def shifted_codes(codes: ql.Value, step: Of32, zero: Of128) -> ql.Value:
    return (codes - zero) * (step * (_SHRINK / 8))


@qgemm.prologue
def looked_up(codes: ql.Value, step: Of32, levels: ql.Table) -> ql.Value:
    return levels[codes & 15] * (step * (4 * _SHRINK))


@qgemm.prologue
def modulated(
    x: ql.Value, rows: ql.PerRow, columns: ql.PerColumn, patches: Uneven, mask: ql.Tile
) -> ql.Value:
    """It reads every kind of argument and position, and is not zero at zero."""
    place = (ql.row_index() + 2 * ql.column_index() + ql.group_index()) % 3
    factor = ql.where(place == 0, ql.clamp(rows * columns, -2, 2), patches)
    return ql.where(mask > 2.5, 1 / 16, x * factor)


_STEP = Wanted(per_group=True)
ARGUMENTS = {
    symmetric_codes: {"step": _STEP},
    shifted_codes: {"step": _STEP, "zero": Wanted("int8", per_group=True)},
    looked_up: {"step": _STEP, "levels": Wanted("float32")},
    modulated: {
        "rows": Wanted("float32", per_group=True),
        "columns": Wanted(per_group=True),
        "patches": Wanted("float16", "col"),
        "mask": Wanted(),
    },
}


def with_prologue(operand: str, prologue: Any, **arguments: Any) -> dict[str, Any]:
    """Keywords for `ProductTemplate.of`."""
    return {f"{operand}_prologue": prologue, "arguments": ARGUMENTS[prologue] | arguments}
