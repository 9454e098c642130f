"""The tensor-core instructions of data-centre Blackwell. Nothing else in the backend issues one.

A whole warp calls each function. `ctas` is 1, or 2 in a pair. The tests replace these functions by
ordinary instructions, and so run the rest of the kernel on Hopper.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64

from qgemm.backends.common.dsl.ptx import Words, assemble, registers


def _elected(instruction: str, *operands: Any, before: str = "") -> None:
    """The same lane is elected each time, so a commit covers the instructions before it."""
    elect = ".reg .pred elected; elect.sync _|elected, 0xffffffff;"
    assemble(f"{{ {elect} {before} @elected tcgen05.{instruction}; }}", [], *operands)


def allocate(slot: Any, columns: int, ctas: int) -> None:
    """Writes the address of this CTA's columns to `slot` in shared memory."""
    text = f"tcgen05.alloc.cta_group::{ctas}.sync.aligned.shared::cta.b32 [$0], {columns};"
    assemble(text, [], Int32(slot))
    assemble(f"tcgen05.relinquish_alloc_permit.cta_group::{ctas}.sync.aligned;", [])


def free(address: Any, columns: int, ctas: int) -> None:
    text = f"tcgen05.dealloc.cta_group::{ctas}.sync.aligned.b32 $0, {columns};"
    assemble(text, [], Int32(address))


def copy_scales(destination: Any, source: Any, ctas: int) -> None:
    """One tile of scales, from a descriptor to four columns of every quarter of the lanes."""
    _elected(f"cp.cta_group::{ctas}.32x128b.warpx4 [$0], $1", Int32(destination), Int64(source))


def multiply(
    kind: str,
    instruction: int,
    sums: Any,
    operands: Sequence[Any],
    scales: Sequence[Any],
    accumulate: Any,
    ctas: int,
) -> None:
    """`instruction` and `operands` are descriptors; `sums` and `scales` are in TMEM.

    So is the first operand, if it has 32 bits.
    """
    rows = "[$1]" if isinstance(operands[0], Int32) else "$1"
    text = f"mma.cta_group::{ctas}.kind::{kind} [$0], {rows}, $2, $3, "
    text += "[$5], [$6], $4" if scales else "$4"
    _elected(
        text, Int32(sums), *operands, Int32(instruction), Boolean(accumulate), *map(Int32, scales)
    )


def commit(barrier: Any, receivers: Any, ctas: int) -> None:
    """Arrives once all that was issued has finished: here, or in each CTA of a mask."""
    text = f"commit.cta_group::{ctas}.mbarrier::arrive::one.shared::cluster"
    if receivers is None:
        _elected(f"{text}.b64 [$0]", Int32(barrier))
    else:
        mask = ".reg .b16 mask; cvt.u16.u32 mask, $1;"
        text += ".multicast::cluster.b64 [$0], mask"
        _elected(text, Int32(barrier), Int32(receivers), before=mask)


def load(address: Any, columns: int) -> Words:
    """A strip of 16 lanes, in the registers where warp-level tensor cores would leave it."""
    count = columns // 2
    shape = f"16x256b.x{columns // 8}"
    text = f"tcgen05.ld.sync.aligned.{shape}.b32 {registers(0, count)}, [${count}];"
    return assemble(text, [Int32] * count, Int32(address))


def wait_for_loads() -> None:
    assemble("tcgen05.wait::ld.sync.aligned;", [])


def store(address: Any, words: Words) -> None:
    """A strip of 16 lanes, from the fragments of a warp-level MMA's rows, one after another."""
    shape = f"16x128b.x{len(words) // 2}"
    text = f"tcgen05.st.sync.aligned.{shape}.b32 [$0], {registers(1, len(words))};"
    assemble(text, [], Int32(address), *words)


def wait_for_stores() -> None:
    assemble("tcgen05.wait::st.sync.aligned;", [])


def fence(side: str) -> None:
    """Orders these instructions "before" or "after" a barrier between threads."""
    assemble(f"tcgen05.fence::{side}_thread_sync;", [])
