"""A warp's sums in registers, as every architecture's tensor cores leave them."""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, cute

from qgemm.backends.common.dsl import codec
from qgemm.backends.common.dsl.ptx import assemble
from qgemm.backends.common.epilogue.fragments import NATIVE_SPREAD, Pair, held_columns
from qgemm.lowering.problem import GemmDesc
from qgemm.values import round_up


def sum_type(desc: GemmDesc) -> Any:
    """What the tensor cores sum in."""
    return Int32 if desc.arithmetic.a.staged.integer else Float32


def _top(column: int) -> int:
    """The register of a column's top value. Its bottom one is two further on."""
    return column // 8 * 4 + column % 2


class Accumulator:
    """Strips of 16 rows, and of all of a tile's K or a part of it.

    `registers` is indexed by [value, strip, 0], where value 4i + 2r + c is the lane's column 8i + c
    of its top or bottom row r. They are `scaled` once the outer scales have been applied.
    """

    def __init__(self, strips: int, columns: int, dtype: Any, scaled: bool = False) -> None:
        self.strips, self.columns, self.dtype, self.scaled = strips, columns, dtype, scaled
        self.registers = cute.make_rmem_tensor(((2, 2, columns // 8), strips, 1), dtype)

    def filled(self, value: Any = 0) -> "Accumulator":
        """One by one: a single `fill` would tie the registers into pairs, which spill."""
        for strip in range(self.strips):
            self.put(strip, 0, [self.dtype(value)] * (self.columns // 2))
        return self

    def read(self, strip: int, column: int) -> Pair:
        """This lane's values at `column + 2 * (lane % 4)`."""
        return self.registers[_top(column), strip, 0], self.registers[_top(column) + 2, strip, 0]

    def get(self, strip: int, first: int = 0, columns: int = 0) -> list[Any]:
        """The registers of whole groups of eight columns; by default, of all."""
        end = first + (columns or self.columns)
        return [self.registers[i, strip, 0] for i in range(first // 2, end // 2)]

    def put(self, strip: int, first: int, values: list[Any]) -> None:
        for i, value in enumerate(values, first // 2):
            self.registers[i, strip, 0] = value

    def rounded(self, dtype: str) -> "Accumulator":
        """In a type of 16 bits, two to a register, and so with half the columns."""
        words = RoundedSums(self.strips, self.columns)
        for strip in range(self.strips):
            words.put(strip, 0, codec.pack(self.get(strip), dtype))
        return words

    def promote(
        self, strip: int, first: int, sums: list[Any], factors: Callable[[int], Pair]
    ) -> None:
        """Adds one stage's sums from column `first` on, times the factors of their columns."""
        for column in held_columns(2 * len(sums), NATIVE_SPREAD):
            for row, factor in zip((0, 2), factors(first + column), strict=True):
                at, term = (_top(first + column) + row, strip, 0), Float32(sums[_top(column) + row])
                self.registers[at] = _add_in_order(self.registers[at], term, factor)


class RoundedSums(Accumulator):
    def __init__(self, strips: int, columns: int) -> None:
        super().__init__(strips, round_up(columns // 2, 8), Int32)

    def rounded(self, dtype: str) -> Accumulator:
        return self


def _add_in_order(total: Any, term: Any, factor: Any) -> Any:
    """As plain arithmetic, this would sink below the next product, and keep its term alive."""
    if factor is None:
        return assemble("add.f32 $0, $0, $1;", [Float32], term, updating=[total])[0]
    return assemble("fma.rn.f32 $0, $1, $2, $0;", [Float32], term, factor, updating=[total])[0]
