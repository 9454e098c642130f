"""The arguments of a compiled kernel, in the order that the host and the device agree on."""

from typing import Any, NamedTuple

from qgemm.frontend.ir import Output, output_name
from qgemm.frontend.problem import Form
from qgemm.planner.blueprint import STRIP_ROWS, Blueprint
from qgemm.values import ceil_div

COUNTERS, WORKSPACE = "launch counters", "split sums"
SCHEDULER_COUNTERS = 2  # these come first, and those of split tiles follow


class Sizes(NamedTuple):
    """These lead a launch's table of sizes; each tensor's `View` follows."""

    m: Any
    n: Any
    k: Any
    batches: Any
    swizzle: Any
    clusters: Any
    tile_limit: Any
    whole_tiles: Any = 0  # from here on, as in a `Split`
    pitch: Any = 1
    share: Any = 1
    shares: Any = 0
    slots: Any = 0

    @property
    def streams(self) -> Any:
        return self.slots > self.shares


def partials_name(position: int) -> str:
    return f"partials of {output_name(position)}"


def pointer_names(blueprint: Blueprint) -> list[str]:
    """These lead a launch's values; the scalars that are Python numbers follow."""
    form = blueprint.form
    partials = [partials_name(i) for i, out in enumerate(form.program.outputs) if out.reduction]
    counts = blueprint.scheduler == "dynamic" or blueprint.splits
    return [*form.storage, *partials, *[WORKSPACE] * blueprint.splits, *[COUNTERS] * counts]


def row_batches(form: Form, sizes: Sizes) -> Any:
    """How many matrices of m rows the result has."""
    return 1 if form.varlen == "m" else sizes.batches


def partials_shape(blueprint: Blueprint, output: Output, sizes: Sizes) -> tuple[Any, ...]:
    """A row has a partial result from each tile, and a column one from each strip of rows."""
    form = blueprint.form
    if output.axis == 1:
        return ceil_div(sizes.n, blueprint.tile[1]), row_batches(form, sizes), sizes.m
    strips = ceil_div(sizes.m, STRIP_ROWS)
    width = output.columns.width(sizes.n)
    return (
        (1, strips + sizes.batches, width) if form.varlen == "m" else (sizes.batches, strips, width)
    )
