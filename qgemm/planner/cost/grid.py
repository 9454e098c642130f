"""How tiles cover a product, and what they read from L2 and HBM."""

from typing import Any, NamedTuple

import numpy as np

from qgemm.frontend.ir.program import output_name
from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.kernel import LINE_BYTES
from qgemm.planner.config.split_k import MAX_PARTS, STREAM
from qgemm.planner.cost.bands import band_height
from qgemm.planner.cost.constants import FITTED
from qgemm.planner.cost.routing import busy_groups, mean_waves, tiles_down
from qgemm.planner.features import Array, CostFeatures
from qgemm.planner.target import Target

# By a cluster's size, the SMs of 132 that such clusters can fill, since each lies within a GPC.
_SMS_IN_CLUSTERS = np.array([0, 132, 132, 117, 120, 110, 102, 105, 120])


class Workload(NamedTuple):
    """Sizes: numbers, or rows of alternatives."""

    m: Any
    n: Any
    k: Any
    batches: int
    straddles: int  # of L2's lines and sectors, how many kinds the operands' rows start within
    expected_rows: int | None = None


class Grid:
    """Tiles here are a cluster's. Rows and depth are those of an average group that has work."""

    def __init__(
        self,
        desc: GemmDesc,
        t: CostFeatures,
        work: Workload,
        target: Target,
        sms: int,
        swizzle: Array | int | None,
    ) -> None:
        self.desc, self.target, self._n = desc, target, work.n
        self.cluster = t.cluster_m * t.cluster_n * t.cluster_k
        self.span_m, self.span_n = span_m, span_n = t.tile_m * t.cluster_m, t.tile_n * t.cluster_n
        self.fillable_sms = target.sms * _SMS_IN_CLUSTERS[self.cluster.astype(int)] // FITTED.sms
        usable = np.minimum(sms, self.fillable_sms)
        self.clusters = np.maximum(usable // self.cluster, 1)  # that run at once

        self.groups, self.rows, self.depth = _group_sizes(desc, work)
        down = np.ceil(work.m / span_m)
        if desc.ragged_rows:
            down, deviation = tiles_down(self.groups, self.rows, span_m, most=down)
        self.down = down
        self.across = across = np.ceil(work.n / span_n)
        tiles = down * across
        if desc.symmetric:
            side = np.maximum(span_m, span_n)
            squares = np.ceil(work.m / side)
            tiles = squares * (squares + 1) / 2 * side**2 / (span_m * span_n)
        self.tiles = np.maximum(np.ceil(self.groups * tiles), 1)
        if desc.ragged_rows:
            deviation = deviation * self.groups * across
            self.expected_waves = mean_waves(self.tiles, deviation, self.clusters)
        else:
            self.expected_waves = np.ceil(self.tiles / self.clusters)
        stages = self.depth / t.tile_k
        stages = stages + 0.5 if desc.varlen == "k" else np.ceil(np.ceil(stages) / t.cluster_k)
        self.k_tiles = np.maximum(stages, 1)

        if swizzle is None:
            swizzle = band_height(desc, t, target, down, across, self.tiles, self.clusters)
        self.band = np.maximum(np.minimum(swizzle, np.ceil(down)), 1)
        self.wave = np.minimum(self.tiles, self.clusters)
        self.a_readers = np.clip(self.wave / self.band, 1, np.maximum(across, 1))
        self.b_readers = np.clip(self.wave / self.a_readers, 1, np.maximum(down, 1))
        self.most_readers = np.maximum(self.a_readers, self.b_readers)  # of one line, at one time

    def at_edge(self, t: CostFeatures) -> CostFeatures:
        """Rows past the edge are not loaded. In one wave, only a grid without whole tiles gains."""
        desc, covered = self.desc, self.down * self.span_m
        last = np.clip(self.rows - covered + t.tile_m, 0, t.tile_m)
        gains = (
            t.tile_m / np.where(covered, covered, np.inf)
            if desc.ragged_rows
            else covered <= t.tile_m
        )
        absent = (t.edge_lines > 0) * np.maximum(t.tile_m - np.maximum(last, t.edge_lines), 0)
        absent = absent * gains * t.tile_k * desc.arithmetic.staged_bits / (8 * LINE_BYTES)
        boxes = np.ceil(last / np.maximum(t.edge_lines, 1) / t.cluster_n) + 1
        return t._replace(
            lines=t.lines - absent,
            fetched_lines=t.fetched_lines - absent / t.cluster_n,
            a_bytes=t.a_bytes - absent * LINE_BYTES,
            boxes=np.maximum(t.boxes, boxes * (t.edge_lines > 0) * (last < t.tile_m - 8)),
        )

    def separate_parts(self, t: CostFeatures, split_k: int | str | None) -> Array | int:
        """About how many parts of K each have GPCs of their own. Clusters gain nothing by that."""
        if not t.splits.any() or split_k == STREAM or self.desc.varlen:
            return 1
        most = np.minimum(self.clusters // self.tiles, MAX_PARTS)
        parts = np.where(split_k <= most, split_k, 1) if isinstance(split_k, int) else most
        gains = (t.splits > 0) & (self.cluster == 1) & (self.rows > t.tile_m)
        return np.where(gains, np.maximum(parts, 1), 1)

    def unmerged_bytes(self, t: CostFeatures, groups: Array | float) -> Array:
        """One CTA's share of what a wave asks for in a stage, where its clusters fall at random
        into so many groups, and the requests of a group for one line merge."""
        a, b = (
            groups * (1 - (1 - 1 / groups) ** readers) / readers
            for readers in (self.a_readers, self.b_readers)
        )
        return a * t.a_bytes / t.cluster_n + b * t.b_bytes / t.cluster_m

    def hbm_bytes(self) -> Array:
        """Each band reads B and each wave reads its band of A, unless L2 still has them."""
        desc, rows, n = self.desc, self.rows, self._n
        band_rows, wave_columns = self.band * self.span_m, self.clusters * self.span_n / self.band
        a_line, b_line = (self.depth * operand.bits / 8 for operand in desc.arithmetic.operands)
        kept = self.target.l2_bytes / 2  # each of L2's two halves holds its own copy
        share = 0.5 if desc.symmetric else 1.0
        a_passes = np.where(band_rows * a_line <= kept, 1, np.maximum(share * n / wave_columns, 1))
        reads_b_once = (n * b_line <= kept) | (self.tiles <= self.clusters)
        b_passes = np.where(reads_b_once, 1, np.maximum(share * np.ceil(rows / band_rows), 1))
        operands = rows * a_line * a_passes + n * b_line * b_passes
        return self.groups * (operands + rows * n * _epilogue_bytes(desc))


def _group_sizes(desc: GemmDesc, work: Workload) -> tuple[Any, Any, Any]:
    """The groups that have work, and the rows and the K of an average one."""
    if desc.varlen == "m":
        groups = busy_groups(work.batches, work.m)
        # With the true count, 4-bit weights get narrow tiles that take up to a quarter longer.
        if desc.arithmetic.dequantizes("b"):
            groups = np.minimum(work.batches, work.m)
        return groups, work.m / np.maximum(groups, 1), work.k
    if desc.varlen == "k":
        return work.batches, work.m, work.k / max(work.batches, 1)
    rows = work.m if work.expected_rows is None else np.minimum(work.m, work.expected_rows)
    return work.batches, rows, work.k


def _epilogue_bytes(desc: GemmDesc) -> float:
    """Read and written for each element of the accumulator."""
    program = desc.program
    matrices = [(output_name(i), o.columns) for i, o in enumerate(program.outputs) if o.is_matrix]
    matrices += [
        (n, x.columns) for n, x in program.arguments.items() if x.op == "tile" and x.columns
    ]
    return sum(desc.storage[name].element_bytes * 2.0**c.exponent for name, c in matrices)
