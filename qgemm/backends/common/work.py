"""One tile of work, as the scheduler describes it to the other roles."""

from typing import Any, NamedTuple

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.dsl.flow import larger, quotient, quotient_up, select
from qgemm.lowering.arithmetic import GROUP_ALIGNMENT


class WorkTile(NamedTuple):
    batch: Any  # or group; negative once there is no more work
    row: Any  # the tile's first, counted within its group
    column: Any  # the tile's first, in accumulator columns
    start: Any = 0  # of the group, along the ragged axis
    length: Any = 0
    first_k_tile: Any = 0  # from here on, of one part of a split tile
    part_k_tiles: Any = 0
    slot: Any = 0  # in the workspace, of the tile's first part
    part: Any = 0
    parts: Any = 1

    def rows(self, arguments: Arguments) -> Any:
        """How many the group has."""
        return self.length if arguments.desc.ragged_rows else arguments.sizes.m

    def first_row(self, arguments: Arguments) -> Any:
        """Where the group's rows begin in the tensors."""
        return self.start if arguments.desc.varlen == "m" else 0

    def needs(self, arguments: Arguments, first_row: Any) -> Any:
        """Whether the MMA group that starts at this row of the tile has any of the result."""
        row = self.row + first_row
        needed = (row < self.rows(arguments)) & (self.column < arguments.sizes.n)
        if arguments.desc.symmetric:
            needed &= self.column < row + arguments.config.mma_group_rows
        return needed

    def depth(self, arguments: Arguments) -> Any:
        """The length of its K."""
        return self.length if arguments.desc.varlen == "k" else arguments.sizes.k

    def all_k_tiles(self, arguments: Arguments) -> Any:
        """At least one: an empty K multiplies a stage of zeros."""
        return larger(quotient_up(self.depth(arguments), arguments.config.tile[2]), 1)

    def k_tiles(self, arguments: Arguments) -> Any:
        """The stages that this work takes."""
        is_part = arguments.config.tiling.divides_k
        return self.part_k_tiles if is_part else self.all_k_tiles(arguments)

    def part_of(self, arguments: Arguments, part: Any, parts: int) -> "WorkTile":
        """One of equal parts along K. Where K is too short, the last ones multiply zeros."""
        k_tiles = larger(self.all_k_tiles(arguments), parts)
        first, end = (quotient(k_tiles * index, parts) for index in (part, part + 1))
        return self._replace(first_k_tile=first, part_k_tiles=end - first)

    def k_range(self, arguments: Arguments) -> tuple[Any, Any]:
        return self.first_k_tile, self.first_k_tile + self.k_tiles(arguments)

    def first_block(self, arguments: Arguments, block: int) -> Any:
        """Along a ragged K, blocks restart at each group."""
        return self.start // block + self.batch if arguments.desc.varlen == "k" else 0

    def first_k(self, arguments: Arguments) -> Any:
        """Where its K begins in operands whose groups were copied apart."""
        spread = arguments.desc.spreads_groups
        return self.first_block(arguments, GROUP_ALIGNMENT) * GROUP_ALIGNMENT if spread else 0

    def source_column(self, arguments: Arguments, within_tile: Any) -> Any:
        """The column of B. A folded tile holds a stretch of each half, one after the other."""
        columns = arguments.desc.program.accumulator
        width = columns.per_segment(arguments.config.tile[1])
        offset = columns.per_segment(self.column) + within_tile % width
        return columns.column(within_tile // width, offset, arguments.sizes.n)

    def source_line(self, arguments: Arguments, operand: str, within_tile: Any) -> Any:
        """The row of A, gathered or not, or the column of B; -1 if there is none."""
        if operand == "b":
            column = self.source_column(arguments, within_tile)
            return select(column < arguments.sizes.n, column, -1)
        exists = self.row + within_tile < self.rows(arguments)
        row = self.first_row(arguments) + self.row + within_tile
        if arguments.desc.gather and arguments.desc.varlen != "k":
            tokens = arguments.tensors["a"].view.rows
            return arguments.tensors["a_index"].load_index(self.batch, row, exists, tokens)
        return select(exists, row, -1)
