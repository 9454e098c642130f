"""The height of the serpentine bands in which a launch visits its tiles."""

import numpy as np

from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.placement import GPC_SMS
from qgemm.planner.features import Array, CostFeatures
from qgemm.planner.target import Target

_GPC_BAND = 4  # which gives each GPC a square of tiles
_WORTH_A_GPC_BAND = 0.9  # of the loads: for less, a GPC's tiles lose more by straddling two bands


def band_height(
    desc: GemmDesc,
    t: CostFeatures,
    target: Target,
    down: Array,
    across: Array,
    tiles: Array,
    clusters: Array,
) -> Array:
    """In matrices of `down` by `across` clusters' tiles: `tiles` in all, and `clusters` at once."""
    # The tiles of a wave then cover a square, which reads the least.
    band = np.rint(np.sqrt(clusters * (t.tile_n * t.cluster_n) / (t.tile_m * t.cluster_m)))
    if desc.symmetric or desc.ragged_rows:
        return np.asarray(band)
    # Every band reads all of B, and a thin last one would wait for it.
    down = np.maximum(down, 1)
    bands = np.ceil(down / np.maximum(band, 1))
    band = np.ceil(down / bands)
    is_lone = t.cluster_m * t.cluster_n * t.cluster_k == 1
    in_one_wave = is_lone & (clusters / 2 < tiles) & (tiles <= clusters) & (down > _GPC_BAND)
    if target.arch != "sm90" or not in_one_wave.any():
        return np.asarray(band)
    # A single wave reads everything once in any order, so only the merging within a GPC counts.
    square, tall = (gpc_bytes(t.a_bytes, t.b_bytes, down, across, x) for x in (_GPC_BAND, band))
    return np.where(in_one_wave & (square < _WORTH_A_GPC_BAND * tall), _GPC_BAND, band)


def gpc_bytes(
    a_bytes: Array, b_bytes: Array, down: Array, across: Array, band: Array | int
) -> Array:
    """That the busiest GPC loads for a stage, if its CTAs are lone ones with neighbouring tiles."""

    def in_band(rows: Array | int) -> Array:
        return rows * a_bytes + np.minimum((GPC_SMS - 1) / rows + 1, across) * b_bytes

    last = down - (np.ceil(down / band) - 1) * band
    return np.asarray(np.maximum(in_band(band), in_band(last)))
