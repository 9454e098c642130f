"""The lowering pass: where each operand's decode and scales run, and what the MMA multiplies."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from qgemm.frontend.formats.elements import E4M3, Element
from qgemm.frontend.ir.program import Program
from qgemm.frontend.operands import Operand, sixteen_bit_type
from qgemm.frontend.prologue import qualified
from qgemm.lowering.prologue import IDENTITY, affine_form

_BYTE_STAGE = 128  # elements along K, in a stage of 8-bit operands
GROUP_ALIGNMENT = 128  # elements; where a ragged K is copied, each group starts at a multiple

Site = Literal["tensor core", "registers", "shared memory", "promotion", "epilogue"]


@dataclass(frozen=True)
class LoweredOperand(Operand):
    staged: Element  # what the tensor cores read
    decode_at: Site
    scale_at: Site | None  # a global scale applies in the epilogue, or else before a prologue

    @property
    def program(self) -> Program | None:
        """What turns its elements into 16-bit values, unless its format alone does."""
        if self.prologue:
            return self.prologue.program
        return IDENTITY if self.element.unsigned else None

    @property
    def takes_codes(self) -> bool:
        """Whether that program starts from unsigned codes as they are."""
        return self.element.unsigned and not (self.prologue and self.scale)


@dataclass(frozen=True)
class Arithmetic:
    a: LoweredOperand
    b: LoweredOperand
    arch: str
    staged_bits: int  # the room that a staged element takes
    promotes: bool  # whether each stage's sum is added to fp32 registers

    @property
    def operands(self) -> tuple[LoweredOperand, LoweredOperand]:
        return self.a, self.b

    def operand(self, name: str) -> LoweredOperand:
        return self.a if name == "a" else self.b

    @cached_property
    def swapped(self) -> "Arithmetic":
        """With `swap_ab`, B is the operand that WGMMA can take from registers."""
        fits = self.b.element.decodes_in_fragments
        if program := self.b.program:
            fits = program.nodes[0].kind == "int" and not self.promotes
        if self.b.decode_at != "shared memory" or not fits:
            return self
        scale_at = "registers" if self.b.scale_at == "shared memory" else self.b.scale_at
        return replace(self, b=replace(self.b, decode_at="registers", scale_at=scale_at))

    @property
    def decodes_to_bytes(self) -> bool:
        """W4A8: B's codes meet an 8-bit A as they are, and their scales apply at promotion."""
        return self.b.element.unsigned and self.b.staged.narrow

    @property
    def block_scaled(self) -> bool:
        return self.a.scale_at == "tensor core"

    def dequantizes(self, name: str) -> bool:
        return self.operand(name).decode_at != "tensor core"

    def pads(self, name: str) -> bool:
        """Whether each run of 16 packed elements is staged in 16 bytes, as mixed formats need."""
        return self.block_scaled and self.operand(name).bits < self.staged_bits

    def needs_k_major(self, name: str) -> bool:
        """Only 16-bit operands that TMA stages can be read transposed by every tile."""
        return self.operand(name).bits != 16 or self.operand(name).prologue is not None

    def can_transpose(self, name: str) -> bool:
        """Whether some tiles can read an operand across K, though others need it K-major."""
        is_bytes = self.operand(name).bits == 8 and not self.dequantizes(name)
        return self.can_transpose_in_registers or (self.arch == "sm100" and is_bytes)

    @property
    def transposes_both(self) -> bool:
        """tcgen05 takes 8-bit elements in either order, in every kind that has them."""
        return all(map(self.can_transpose, "ab")) and not self.can_transpose_in_registers

    @property
    def can_transpose_in_registers(self) -> bool:
        """WGMMA takes one operand from registers, and threads can load fp32 in any order."""
        return self.arch == "sm90" and self.staged_bits == 32 and not self.promotes

    def describe(self) -> str:
        text = f"the tensor cores multiply {self.a.staged} by {self.b.staged}"
        if self.staged_bits == 32:
            text = "fp32 operands are multiplied as TF32, with 10 bits of mantissa"
        if self.block_scaled:
            text += f", and apply the {self.a.scale} scales"
        if dequantized := [x.name for x in self.operands if self.dequantizes(x.name)]:
            fused = [x.prologue.name for x in self.operands if x.prologue]
            done = f"through {' and '.join(fused)}" if fused else "dequantised"
            text += f"; {' and '.join(dequantized)} {done} in the kernel"
        return text + "; each stage's sum is promoted to fp32" * self.promotes


def _suits_bytes(a: Operand, b: Operand) -> bool:
    """Whether a stage of B has one scale in each column, and A needs no decoding."""
    if not (b.prologue and b.element.run > 1) or a.prologue or a.bits != 8 or a.scale.micro:
        return False
    form = affine_form(b.prologue.program, "b")
    if form is None or form.step < _BYTE_STAGE:
        return False
    return form.constant_zero(b.prologue.program) == 8


def lower(a: Operand, b: Operand, arch: str) -> Arithmetic:
    hopper, known = arch == "sm90", all(x.element.ptx and not x.prologue for x in (a, b))
    block_scaled = not hopper and known and a.scale is b.scale and a.scale.micro
    foreign = not known or any(x.element.packed or x.scale.micro for x in (a, b))
    in_bytes = hopper and _suits_bytes(a, b)
    in_16_bits = (foreign or a.bits == 16) and not (block_scaled or in_bytes)

    def place(x: Operand) -> LoweredOperand:
        staged = x.element
        decode_at: Site = "tensor core"
        if in_16_bits and (x.element.narrow or x.prologue):
            staged, decode_at = sixteen_bit_type((a, b)), "shared memory"
        elif in_bytes and x.prologue:
            staged, decode_at = a.element if a.element.integer else E4M3, "registers"
        # A one-byte scale multiplies an element exactly, so it goes with the decode.
        with_decode = x.scale.micro or x.prologue
        scale_at = decode_at if with_decode else "promotion" if x.scale.block else "epilogue"
        sites = decode_at, scale_at if x.scale else None
        prologue = x.prologue and qualified(x.name, x.prologue)
        return LoweredOperand(
            x.name, x.element, x.scale, x.blocked, staged, *sites, prologue=prologue
        )

    a, b = place(a), place(b)
    staged_bits = 4 if a.staged.bits == b.staged.bits == 4 else max(a.staged.bits, 8)
    # Hopper's FP8 tensor cores keep too few bits for a long K.
    promotes = (hopper and a.staged.narrow_float) or "promotion" in (a.scale_at, b.scale_at)
    return Arithmetic(a, b, arch, staged_bits, promotes or in_bytes)
