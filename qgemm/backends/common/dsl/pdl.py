"""The wait of a small kernel that PDL starts beside the previous one."""

from functools import reduce
from operator import xor
from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.dsl.ptx import assemble


def wait_after(*values: Any) -> None:
    """Waits for the previous kernel, once `values` are computed. Every thread must call it: then a
    kernel that waits for this one has also waited for all before it.

    ptxas would move the wait above their arithmetic, so a sleep of no length depends on them.
    """
    if values:
        assemble("@$0 nanosleep.u32 0;", [], reduce(xor, map(Int32, values)) == -1)
    cute.arch.griddepcontrol_wait()
