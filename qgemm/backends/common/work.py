"""One tile of work, as the scheduler describes it to the other roles."""

from typing import Any, NamedTuple

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.flow import larger
from qgemm.values import ceil_div


class Work(NamedTuple):
    batch: Any  # or group; negative once there is no more work
    row: Any  # the tile's first, counted within its group
    column: Any  # the tile's first, in accumulator columns
    start: Any = 0  # of the group, along the ragged axis
    length: Any = 0

    def rows(self, arguments: Arguments) -> Any:
        """How many the group has."""
        return self.length if arguments.form.ragged_rows else arguments.sizes.m

    def first_row(self, arguments: Arguments) -> Any:
        """Where the group's rows begin in the tensors."""
        return self.start if arguments.form.varlen == "m" else 0

    def k_tiles(self, arguments: Arguments) -> Any:
        """At least one: an empty K multiplies a stage of zeros."""
        k = self.length if arguments.form.varlen == "k" else arguments.sizes.k
        return larger(ceil_div(k, arguments.blueprint.tile[2]), 1)
