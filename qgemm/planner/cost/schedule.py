"""The cycles that a cluster takes for all its tiles, whole or split along K."""

from typing import NamedTuple

import numpy as np

from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.kernel import LINE_BYTES
from qgemm.planner.config.split_k import MAX_PARTS, STREAM, SUM_BYTES
from qgemm.planner.cost.constants import Constants
from qgemm.planner.cost.cycles import TileTimes
from qgemm.planner.cost.grid import Grid
from qgemm.planner.features import Array, CostFeatures

STREAMS = 0  # in place of a number of parts


class Schedule(NamedTuple):
    cycles: Array  # up to the last epilogue
    adding: Array  # then, to add up the last tile's parts
    waves: Array
    parts: Array


def schedule(
    desc: GemmDesc,
    t: CostFeatures,
    c: Constants,
    times: TileTimes,
    grid: Grid,
    split_k: int | str | None,
) -> Schedule:
    """The fastest way to split K that the pin allows."""
    tiles, clusters, k_tiles = grid.tiles, grid.clusters, grid.k_tiles
    moving = t.split_sums * (SUM_BYTES / LINE_BYTES * c.partial_line_cycles)
    fixup = c.fixup_cycles + moving
    sharing = fixup + (t.portions > 1) * moving * c.portions_cost
    per_part = c.part_cycles + moving * np.where(t.reduce_groups > 1, c.spread_cost, 1 / t.portions)
    expected, ones = grid.expected_waves, np.ones_like(tiles)
    whole = Schedule(times.mainloop + (expected - 1) * times.period, 0 * ones, expected, ones)
    if not t.splits.any():
        return whole
    if isinstance(split_k, int):
        parts = np.minimum(split_k, k_tiles) * ones
        rounds, adding = np.ceil(tiles * parts / clusters), sharing + parts * per_part
        period = times.period - (1 - 1 / parts) * times.stages + adding
        return Schedule(rounds * period - adding, adding, rounds / parts, parts)

    waves, exact = np.ceil(tiles / clusters), np.maximum(tiles / clusters, 1 / MAX_PARTS)
    streamed = Schedule(
        whole.cycles + (c.streaming_cost * np.minimum(exact, 2) - waves + exact) * times.stages
        + times.epilogue + fixup,
        fixup + np.ceil(1 / exact) * (c.part_cycles + moving),
        exact,
        STREAMS * ones,
    )  # fmt: skip
    if split_k == STREAM:
        return streamed
    # Parts shorten the last wave, until adding them costs more than that saves.
    most = np.minimum(np.minimum(clusters // (tiles - (waves - 1) * clusters), k_tiles), MAX_PARTS)
    parts = np.maximum(np.minimum(np.rint(np.sqrt(times.stages / per_part)), most), 1)
    saved = 1 - 1 / parts
    split = Schedule(
        whole.cycles - saved * times.stages, sharing + parts * per_part, waves - saved, parts
    )

    def better(best: Schedule, other: Schedule, allowed: Array) -> Schedule:
        wins = allowed & (other.cycles + other.adding < best.cycles + best.adding)
        if not wins.any():
            return best
        return Schedule(*(np.where(wins, x, y) for x, y in zip(other, best, strict=True)))

    can = t.splits > 0
    best = better(whole, split, can & (waves == 1) if desc.ragged_rows else can)
    return best if desc.varlen else better(best, streamed, can & (waves > 1))


def cluster_sum_cycles(t: CostFeatures, c: Constants) -> Array:
    others = t.cluster_k - 1
    sent = t.tile_m * t.tile_n * others / t.cluster_k
    fixed = (others > 0) * c.cluster_sum_cycles
    return fixed + sent * c.sent_sum_cycles + others * t.held_sums * c.added_sum_cycles
