"""The warp-level tensor-core instructions that are sm120's own, in inline PTX.

Hopper lacks `multiply_scaled` and `load_unpacking`, which the tests replace to run kernels there.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32

from qgemm.backends.common.dsl.ptx import BLOCK_SCALED_KINDS, Words, assemble, registers
from qgemm.backends.common.dsl.warp_mma import OPERANDS
from qgemm.frontend.formats.elements import Element
from qgemm.frontend.formats.scale_kinds import ScaleKind, scale_kind
from qgemm.planner.config.kernel import K_BLOCK_BYTES

_UNIT_SCALES = 0x7F7F7F7F  # 2**0 in e8m0, four times


class ScaleOperand(NamedTuple):
    """A word of four scales in every lane, and which of them an instruction takes."""

    word: Any
    byte: int
    thread: int  # of each four lanes: for A a pair of them, and for B one


def multiply_scaled(
    elements: Sequence[Element],
    scale: ScaleKind,
    sums: list[Any],
    a: Words,
    b: Words,
    scales: Sequence[ScaleOperand],
) -> list[Any]:
    bits = 4 if all(x.bits == 4 for x in elements) else 8
    depth, stored = 8 * K_BLOCK_BYTES // bits, f"u{scale.type.ptx}"
    kind = f"{BLOCK_SCALED_KINDS[bits, scale.block]}.block_scale.scale_vec::{depth // scale.block}X"
    names = ".".join(x.ptx for x in elements)
    chosen = ", ".join(f"${i}, {{{x.byte}, {x.thread}}}" for i, x in enumerate(scales, 10))
    text = (
        f"mma.sync.aligned.m16n8k{depth}.row.col.kind::{kind}.f32.{names}.f32.{stored} "
        f"{OPERANDS}, {chosen};"
    )
    return assemble(text, [Float32] * 4, *a, *b, *(x.word for x in scales), updating=sums)


def multiply_unit_scaled(
    elements: Sequence[Element], sums: list[Any], a: Words, b: Words
) -> list[Any]:
    """`warp_mma.multiply` for FP8. GeForce halves its rate, but not the block-scaled one's."""
    one = ScaleOperand(Int32(_UNIT_SCALES), 0, 0)
    return multiply_scaled(elements, scale_kind("mx"), sums, a, b, (one, one))


def load_unpacking(address: Any, bits: int) -> Words:
    """Four matrices of padded runs, with each element in the low bits of a byte of its own."""
    source = {4: "b4x16_p64", 6: "b6x16_p32"}[bits]
    text = f"ldmatrix.sync.aligned.m8n16.x4.shared.b8x16.{source} {registers(0, 4)}, [$4];"
    return assemble(text, [Int32] * 4, Int32(address))
