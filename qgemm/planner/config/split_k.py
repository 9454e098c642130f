"""How a launch divides the K of its tiles among clusters.

The first tiles stay whole. Each of the rest counts as `pitch` units of K, and a cluster takes a
*share* of consecutive units: split-K where a share is one unit, and stream-K where shares run on
from one tile into the next. What a share takes of one tile is a *part*. Each part leaves its sums
in a slot of a workspace; `backends.common.consumer.split_k` adds them up.

Along a ragged K the device decides: a group has a part for every `share` stages, up to `pitch`.
"""

from typing import NamedTuple

from qgemm.lowering.problem import Problem
from qgemm.planner.config.kernel import KernelConfig
from qgemm.values import ceil_div

STREAM, AUTO = WAYS = "stream", "auto"  # pins, beside a number of parts
MAX_PARTS = 32
MAX_PITCH = 2**20  # so that units are counted in 32 bits
WORKSPACE_BYTES = 60 << 20  # that the planner allows itself; a pin may take more
SUM_BYTES = 4
_SHARES_PER_CLUSTER = 3  # along a ragged K, so that the last to start ends near the others
_LEAST_STAGES = 16  # of a part along a ragged K


class Split(NamedTuple):
    whole_tiles: int
    pitch: int = 1
    share: int = 1
    shares: int = 0
    slots: int = 0

    @property
    def streams(self) -> bool:
        return self.slots > self.shares

    @property
    def parts(self) -> int:
        """The most that a tile has."""
        return ceil_div(self.pitch - 1, self.share) + 1 if self.streams else self.pitch

    def fits_one_wave(self, clusters: int) -> bool:
        """Whether each part has a cluster to itself."""
        return self.shares <= clusters and self.pitch <= MAX_PARTS and not self.streams


def slot_bytes(config: KernelConfig) -> int:
    """The sums of one cluster's tile."""
    return config.cluster_size * config.tile[0] * config.tile[1] * SUM_BYTES


def counters_per_slot(config: KernelConfig) -> int:
    return config.cluster_size * config.reduce_groups * config.portions


def divide(
    problem: Problem,
    config: KernelConfig,
    tiles: int,
    clusters: int,
    parts: int | str,
    pinned: bool,
) -> Split:
    """`parts` is a number or STREAM. Unless `pinned`, only an unfilled last wave is split."""
    k_tiles = max(ceil_div(problem.k, config.tile[2]), 1)
    if not (config.splits and tiles):
        return Split(tiles)
    if problem.desc.varlen == "k":
        each = tiles // problem.batches
        if pinned and isinstance(parts, int):
            return Split(tiles, parts, 1, tiles * parts, tiles * parts)
        k_tiles += problem.batches
        shares = min(_SHARES_PER_CLUSTER * clusters, WORKSPACE_BYTES // slot_bytes(config))
        share = max(ceil_div(each * k_tiles, shares), _LEAST_STAGES)
        return Split(tiles, MAX_PARTS, share, *[each * (k_tiles // share)] * 2)

    last_wave = tiles if problem.desc.ragged_rows else tiles % clusters
    if isinstance(parts, int):
        count, pitch = tiles if pinned else last_wave, min(parts, k_tiles)
        split = Split(tiles - count, pitch, 1, count * pitch, count * pitch)
    else:
        # With a full wave as well, shares are longer than tiles, and no tile has over two parts.
        count, pitch = min(last_wave + clusters, tiles), min(k_tiles, MAX_PITCH)
        share = max(ceil_div(count * pitch, clusters), ceil_div(pitch, MAX_PARTS))
        shares = ceil_div(count * pitch, share)
        split = Split(tiles - count, pitch, share, shares, shares + count)
    too_large = not pinned and split.slots * slot_bytes(config) > WORKSPACE_BYTES
    return Split(tiles) if pitch == 1 or not count or too_large else split
