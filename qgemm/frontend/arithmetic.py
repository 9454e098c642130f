"""How a kernel multiplies two operands: in which type, and where each kind of scale applies."""

from dataclasses import dataclass
from functools import cached_property

from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats import elements as formats
from qgemm.frontend.formats.scales import MICROSCALED
from qgemm.frontend.operands import Operand

PROMOTED = ("1x128", "128x128")
GROUP_ALIGNMENT = 128  # elements; where a ragged K is copied, each group starts at a multiple


@dataclass(frozen=True)
class Arithmetic:
    a: Operand
    b: Operand
    arch: str

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.a, self.b

    def operand(self, name: str) -> Operand:
        return self.a if name == "a" else self.b

    @cached_property
    def block_scaled(self) -> bool:
        """Whether the tensor cores apply MX or NVFP4 scales themselves."""
        return self.arch != "sm90" and self.a.scale == self.b.scale and self.a.scale in MICROSCALED

    def pads(self, name: str) -> bool:
        """Whether each run of 16 packed elements is staged in 16 bytes, as mixed formats need."""
        return self.block_scaled and self.operand(name).bits < self.staged_bits

    @cached_property
    def _multiplies_in_16_bits(self) -> bool:
        foreign = any(x.bits < 8 or x.scale in MICROSCALED for x in self.operands)
        return (foreign or self.a.bits == 16) and not self.block_scaled

    def dequantizes(self, name: str) -> bool:
        """Whether threads unpack an operand to 16 bits, with its MX or NVFP4 scales."""
        return self._multiplies_in_16_bits and self.operand(name).element in formats.NARROW

    def staged(self, name: str) -> str:
        """The type in which the tensor cores read an operand."""
        if not self.dequantizes(name):
            return self.operand(name).element
        return self.a.element if self.a.element in dtypes.HALVES else "bfloat16"

    @cached_property
    def staged_bits(self) -> int:
        """The room that a staged element takes."""
        both_fp4 = self.staged("a") == self.staged("b") == "e2m1"
        return 4 if both_fp4 else 8 * dtypes.size_of(self.staged("a"))

    def needs_k_major(self, name: str) -> bool:
        """Only 16-bit operands can be read transposed."""
        return self.operand(name).bits != 16

    @property
    def has_stage_scales(self) -> bool:
        return any(operand.scale in PROMOTED for operand in self.operands)

    @cached_property
    def promotes(self) -> bool:
        """Whether each stage's sum moves to fp32 registers, taking any scales of 128 with it.

        Hopper's FP8 tensor cores keep too few bits for a long K.
        """
        return (self.arch == "sm90" and self.staged("a") in formats.FP8) or self.has_stage_scales

    def describe(self) -> str:
        if self.staged("a") == "float32":
            text = "fp32 operands are multiplied as TF32, with 10 bits of mantissa"
        else:
            text = f"the tensor cores multiply {self.staged('a')} by {self.staged('b')}"
        if self.block_scaled:
            text += f", and apply the {self.a.scale} scales"
        if widened := [name for name in "ab" if self.dequantizes(name)]:
            text += f"; {' and '.join(widened)} widened in the kernel"
        return text + "; each stage's sum is promoted to fp32" * self.promotes
