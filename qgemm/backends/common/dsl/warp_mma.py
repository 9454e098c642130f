"""The warp-level tensor-core instruction that every architecture has: 16 x 8 x 32 bytes of K."""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32

from qgemm.backends.common.dsl.ptx import Words, assemble, registers
from qgemm.frontend.formats.elements import Element
from qgemm.planner.config.kernel import K_BLOCK_BYTES

OPERANDS = f"{registers(0, 4)}, {registers(4, 4)}, {registers(8, 2)}, {registers(0, 4)}"


def multiply(elements: Sequence[Element], sums: list[Any], a: Words, b: Words) -> list[Any]:
    kind, depth = type(sums[0]), 8 * K_BLOCK_BYTES // elements[0].bits
    total = "s32" if kind is Int32 else "f32"
    names = ".".join(x.ptx for x in elements)
    text = f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{names}.{total} {OPERANDS};"
    return assemble(text, [kind] * 4, *a, *b, updating=sums)
