"""The arguments of a compiled kernel, in the order that the host and the device agree on."""

from typing import Any, NamedTuple

from qgemm.frontend.ir.program import Output, output_name
from qgemm.frontend.ir.reductions import REDUCTIONS
from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.kernel import STRIP_ROWS, KernelConfig
from qgemm.values import ceil_div

COUNTERS, WORKSPACE, TIMELINE = "launch counters", "split sums", "timeline"
TOP_HEADER_WORDS = 8  # a sector, that holds a `topk`'s state in front of the tile's values
SCHEDULER_COUNTERS = 2  # these come first, and those of split tiles follow


class LaunchSizes(NamedTuple):
    """These lead a launch's table of sizes; each tensor's `View` follows."""

    m: Any
    n: Any
    k: Any
    batches: Any
    trim: Any
    swizzle: Any
    clusters: Any
    tile_limit: Any
    placed: Any  # 1 if it numbers its clusters by GPC, and releases its dependents as it ends
    constant_b: Any  # 1 if B may load before the previous kernel ends
    prefetched_stages: Any  # of any other operand, that go to L2 before then
    b_is_read_once: Any  # 1 if its lines may be the first to leave L2
    parts_run_together: Any  # 1 if each part of a split tile has a cluster to itself
    load_interval: Any  # the cycles between two stages' loads, where those are paced
    whole_tiles: Any = 0  # from here on, as in a `Split`
    pitch: Any = 1
    share: Any = 1
    shares: Any = 0
    slots: Any = 0

    @property
    def streams(self) -> Any:
        return self.slots > self.shares

    @property
    def is_one_wave(self) -> Any:
        """Whether no cluster has a second tile, or part of one."""
        return (self.whole_tiles + self.shares <= self.clusters) & (self.slots <= self.shares)


def partials_name(position: int) -> str:
    return f"partials of {output_name(position)}"


def pointer_names(config: KernelConfig) -> list[str]:
    """These lead a launch's values; the scalars that are Python numbers follow."""
    desc = config.desc
    partials = list(map(partials_name, desc.program.reduced))
    counts = config.scheduler == "dynamic" or config.splits
    scratch = [*partials, *[WORKSPACE] * config.splits, *[TIMELINE] * config.profiled]
    return [*desc.storage, *scratch, *[COUNTERS] * counts]


def row_batches(desc: GemmDesc, sizes: LaunchSizes) -> Any:
    """How many matrices of m rows the result has."""
    return 1 if desc.varlen == "m" else sizes.batches


def partials_shape(config: KernelConfig, output: Output, sizes: LaunchSizes) -> tuple[Any, ...]:
    """A row has a state of a few words from each tile, and a column one from each strip of rows."""
    desc, words = config.desc, len(REDUCTIONS[str(output.reduction)].state)
    if output.k:
        words = TOP_HEADER_WORDS + output.columns.width(config.epilogue_width)
    if output.axis == 1:
        return ceil_div(sizes.n, config.epilogue_width), row_batches(desc, sizes), sizes.m, words
    strips, width = ceil_div(sizes.m, STRIP_ROWS), output.columns.width(sizes.n)
    if desc.varlen == "m":
        return 1, strips + sizes.batches, width, words
    return sizes.batches, strips, width, words
