"""What the correction is told of a plan: its kernel, its launch, and the model's own verdict."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qgemm.planner.config.kernel import LINE_BYTES, STRIP_ROWS, WARPGROUP_ROWS
from qgemm.planner.config.placement import GPC_SMS
from qgemm.planner.cost.bands import gpc_bytes
from qgemm.planner.cost.constants import FITTED
from qgemm.planner.cost.cycles import BOUNDS
from qgemm.planner.cost.grid import Grid, Workload
from qgemm.planner.cost.routing import evenly_routed
from qgemm.planner.cost.schedule import STREAMS
from qgemm.planner.features import Array, CostFeatures

_Pick = Callable[[Any], Array]  # broadcasts to all plans and sizes, and keeps the wanted ones
_SIZES = "tile_m", "tile_n", "stages", "cluster_m", "cluster_n", "cluster_k"
_TRAITS = (
    "pingpong_groups", "swap_ab", "lines", "fetched_lines", "promotions", "promotion_slots",
    "scale_copies", "lone_loader", "epi_tiles", "epi_buffers", "stored_lines", "portions",
    "extra_stages", "transposing_rounds",
)  # fmt: skip


def inputs(
    t: CostFeatures,
    grid: Grid,
    work: Workload,
    us: Array,
    parts: Array,
    limits: tuple[Array, ...],
    l2_bytes: Array,
    placed: Array,
    wanted: Array,
) -> dict[str, Array]:
    """From the model's own time, split, limits and loads, for the entries that are `wanted`."""
    rows = np.nonzero(wanted)[0]

    def at(x: Any) -> Array:
        is_column = np.shape(x) == (len(us), 1)
        return np.asarray(x[:, 0][rows] if is_column else np.broadcast_to(x, us.shape)[wanted])

    own_us = at(us)
    bounds = zip(BOUNDS, limits, strict=True)
    return {
        **{name: at(x) / own_us for name, x in bounds if name != "widening"},
        **_logarithms({"us": own_us, "HBM us": at(limits[-1])}),
        "fetching speed": at(l2_bytes) / own_us / 1e6,
        **_of_the_kernel(at, t),
        **_of_the_product(at, t, grid, work),
        **_of_the_waves(at, grid, at(parts)),
        **_of_the_order(at, t, grid, at(placed)),
        **(_of_the_groups(at, t, grid) if grid.desc.varlen else {}),
    }


def _of_the_kernel(at: _Pick, t: CostFeatures) -> dict[str, Array]:
    return {
        **{f"log {name}": at(np.log2(getattr(t, name))) for name in _SIZES},
        **{name: at(getattr(t, name)) for name in _TRAITS},
        "half a strip": at(t.tile_m % STRIP_ROWS != 0),
        "the epilogue's slots": at(np.log2(t.epilogue_cycles / t.tile_m / t.tile_n)),
    }


def _of_the_product(at: _Pick, t: CostFeatures, grid: Grid, work: Workload) -> dict[str, Array]:
    """Its sizes, and how the tiles divide them."""
    m, n, k, tile_m, k_tiles = map(at, (grid.rows, work.n, work.k, t.tile_m, grid.k_tiles))
    line = k * grid.desc.arithmetic.staged_bits / 8
    return {
        **_logarithms({"m": m, "n": n, "A": m * line, "B": n * line, "k_tiles": k_tiles}),
        "log rows of a tile": np.log2(np.minimum(m, tile_m)),
        "fill of the rows": _fill(m / at(grid.span_m)),
        "fill of the columns": _fill(n / at(grid.span_n)),
        "fill of K": k / (k_tiles * at(t.tile_k * t.cluster_k)),
        "empty share of the last tile": np.ceil(m / tile_m) - m / tile_m,
        "HBM speed": at(grid.target.hbm_bytes_per_us / FITTED.hbm_bytes_per_us),
        "symmetric": at(grid.desc.symmetric),
        "straddles": at(work.straddles),
        "the result straddles": at(2 * work.n % LINE_BYTES != 0),
    }


def _of_the_waves(at: _Pick, grid: Grid, parts: Array) -> dict[str, Array]:
    tiles, clusters, cluster = at(grid.tiles), at(grid.clusters), at(grid.cluster)
    pieces = np.maximum(parts, 1)
    launched = np.minimum(tiles * pieces, clusters)
    return {
        **_logarithms({"parts": pieces, "waves": tiles / clusters}),
        "splits": parts != 1,  # a kernel that could, and does not, is like one that cannot
        "streams": parts == STREAMS,
        "one wave": tiles <= clusters,
        "fill of the waves": _fill(tiles / clusters),
        "a cluster's CTAs": cluster,
        "busy SMs": launched * cluster,
        "busy share": launched / clusters,
        "two launches fit": 2 * launched <= clusters,
        "three launches fit": 3 * launched <= clusters,
    }


def _of_the_order(at: _Pick, t: CostFeatures, grid: Grid, placed: Array) -> dict[str, Array]:
    """Which tiles run side by side, and so share their loads."""
    counts = {x: at(getattr(grid, x)) for x in ("a_readers", "b_readers", "down", "across")}
    down, band, cluster = counts["down"], at(grid.band), at(grid.cluster)
    a_bytes, b_bytes = at(t.a_bytes), at(t.b_bytes)
    distinct = a_bytes / counts["a_readers"] + b_bytes / counts["b_readers"]
    unmerged = gpc_bytes(a_bytes, b_bytes, down, counts["across"], band) / (a_bytes + b_bytes)
    return {
        **_logarithms(counts | {"bytes in flight": at(t.stages - 1) * distinct}),
        "placed": placed,
        "placed, and releases early": placed * at(t.releases_before_epilogue),
        "a GPC's loads": placed * (cluster == 1) * unmerged,
        "a GPC has whole columns": placed * (GPC_SMS / cluster % band == 0),
        "rows beyond fours": down % 4,
        "fill of the bands": _fill(down / band),
    }


def _of_the_groups(at: _Pick, t: CostFeatures, grid: Grid) -> dict[str, Array]:
    """How the tiles divide them, mostly if the routing is even."""
    desc, rows, span, down = grid.desc, at(grid.rows), at(grid.span_m), at(grid.down)
    even, tile_m = evenly_routed(rows, span), at(t.tile_m)
    waves, expected_waves = at(grid.tiles / grid.clusters), at(grid.expected_waves)
    counts = {"groups": at(grid.groups), "even down": even}
    counts["groups in a wave"] = at(grid.wave) / (down * at(grid.across))
    return {
        **_logarithms(counts),
        "gathers": at(desc.gather),
        "outputs": at(len(desc.program.outputs)),
        "B is row-major": at(desc.storage["b"].order == "row"),
        "even tiles": even / down,
        "even waves": np.ceil(waves * even / down) / expected_waves,
        "even fill of the rows": rows / (even * span),
        "expected fill of the rows": rows / (down * span),
        "expected fill of the waves": waves / expected_waves,
        **{
            f"{name} with rows": evenly_routed(rows, height) * height / (even * span)
            for name, height in (("CTAs", tile_m), ("warpgroups", WARPGROUP_ROWS))
        },
    }


def _logarithms(counts: dict[str, Array]) -> dict[str, Array]:
    return {f"log {name}": np.log2(x) for name, x in counts.items()}


def _fill(count: Array) -> Array:
    return np.asarray(count / np.ceil(count))
