"""The counters that a launch's scheduler warps share."""

from typing import Any

from cutlass import Int32, Int64

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.smem import uniform
from qgemm.planner.config.signature import COUNTERS


def update_counter(context: Context, operation: str, counter: Any, operand: Any) -> Any:
    """One lane does it atomically, and the warp gets the value before."""
    address = context.arguments.pointers[COUNTERS] + Int64(counter) * 4
    text = f"mov.b32 $0, 0; @$3 atom.{operation} $0, [$1], $2;"
    return uniform(ptx.assemble(text, [Int32], address, Int32(operand), ptx.lane_index() == 0)[0])
