"""A small network that learns what the cost model misses of linear layers on Hopper.

That is mostly how a cluster's shape and the number of CTAs that want each line load L2.
benchmarks/fit_correction.py trains it. Its weights and activations are small integers, whose sums
are exact in any order, so no BLAS or thread count can change a plan.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.footprint import footprint
from qgemm.planner.config.kernel import LINE_BYTES, STRIP_ROWS
from qgemm.planner.config.placement import GPC_SMS
from qgemm.planner.cost.bands import gpc_bytes
from qgemm.planner.cost.constants import FITTED
from qgemm.planner.cost.cycles import BOUNDS
from qgemm.planner.cost.grid import Grid, Workload
from qgemm.planner.cost.schedule import STREAMS
from qgemm.planner.features import Array, CostFeatures
from qgemm.planner.target import Target
from qgemm.values import ceil_div

ACTIVATION_STEPS, WEIGHT_STEPS = 64, 128  # in one unit
_OUTPUT_STEPS = ACTIVATION_STEPS * WEIGHT_STEPS
_BLOCK = 64  # rows of one product: for more, a BLAS wakes threads, which stall beside the compilers
NEAR = 1.35  # times the fastest by the model: a slower config is not worth correcting
_FACTORS = 0.6, 1.5  # the least and the greatest


def is_corrected(desc: GemmDesc, work: Workload, target: Target, sms: int) -> bool:
    """Whether a product is of the kind that was timed."""
    arithmetic, (a, b) = desc.arithmetic, desc.arithmetic.operands
    in_16_bits = arithmetic.staged_bits == 16 and not arithmetic.promotes
    in_blocks = a.staged.narrow_float and a.scale.along_k and b.scale.height > 1
    is_plain = (in_16_bits or in_blocks) and not any(map(arithmetic.dequantizes, "ab"))
    is_dense = work.batches == 1 and not (desc.varlen or desc.gather)
    is_linear = (desc.storage["a"].order, desc.storage["b"].order) == ("row", "col")
    is_light = footprint(desc.program).is_light and len(desc.program.outputs) == 1
    is_sxm = target.arch == FITTED.arch and sms == target.sms == FITTED.sms
    has_work = all(np.all(x) for x in (work.m, work.n, work.k))
    return is_plain and is_dense and is_linear and is_light and is_sxm and has_work


def inputs(
    t: CostFeatures,
    grid: Grid,
    work: Workload,
    us: Array,
    parts: Array,
    limits: tuple[Array, ...],
    placed: Array,
    wanted: Array,
) -> dict[str, Array]:
    """From the model's own time, split and limits, for the entries that are `wanted`."""
    rows = np.nonzero(wanted)[0]

    def at(x: Any) -> Array:
        is_column = np.shape(x) == (len(us), 1)
        return np.asarray(x[:, 0][rows] if is_column else np.broadcast_to(x, us.shape)[wanted])

    m, n, own_us, tiles, clusters = map(at, (work.m, work.n, us, grid.tiles, grid.clusters))
    waves, pieces = tiles / clusters, np.maximum(at(parts), 1)
    sizes = "tile_m", "tile_n", "stages", "cluster_m", "cluster_n", "cluster_k"
    traits = (
        "pingpong_groups", "swap_ab", "lines", "fetched_lines", "promotions", "promotion_slots",
        "scale_copies", "lone_loader", "epi_tiles", "epi_buffers", "stored_lines",
        "portions", "extra_stages", "transposing_rounds",
    )  # fmt: skip
    counts = {"parts": pieces, "waves": waves, "us": own_us, "HBM us": at(limits[-1])}
    of_grid = "k_tiles", "a_readers", "b_readers", "down", "across"
    counts |= {name: at(getattr(grid, name)) for name in of_grid}
    down, band, cluster, is_placed = counts["down"], at(grid.band), at(grid.cluster), at(placed)
    a_bytes, b_bytes = at(t.a_bytes), at(t.b_bytes)
    distinct = a_bytes / counts["a_readers"] + b_bytes / counts["b_readers"]
    counts["bytes in flight"] = at(t.stages - 1) * distinct
    fetched = at(t.a_bytes / t.cluster_n + t.b_bytes / t.cluster_m) * counts["k_tiles"]
    unmerged = gpc_bytes(a_bytes, b_bytes, down, counts["across"], band) / (a_bytes + b_bytes)
    bounds = zip(BOUNDS, limits, strict=True)
    return {
        **{f"log {name}": at(np.log2(getattr(t, name))) for name in sizes},
        **{f"log {name}": np.log2(x) for name, x in counts.items()},
        **{name: at(getattr(t, name)) for name in traits},
        **{name: at(x) / own_us for name, x in bounds if name != "widening"},
        "splits": at(parts) != 1,  # a kernel that could, and does not, is like one that cannot
        "streams": at(parts) == STREAMS,
        "placed": is_placed,
        "fetching speed": fetched * np.where(pieces > 1, 1 / pieces, np.ceil(waves)) / own_us,
        "a GPC's loads": is_placed * (cluster == 1) * unmerged,
        "a GPC has whole columns": is_placed * (GPC_SMS / cluster % band == 0),
        "rows beyond fours": down % 4,
        "half a strip": at(t.tile_m % STRIP_ROWS != 0),
        "one wave": tiles <= clusters,
        "busy SMs": np.minimum(tiles * pieces, clusters) * cluster,
        "fill of the waves": _fill(waves),
        "fill of the bands": _fill(down / band),
        "fill of the rows": _fill(m / at(grid.span_m)),
        "fill of the columns": _fill(n / at(grid.span_n)),
        "empty share of the last tile": np.ceil(exact := m / at(t.tile_m)) - exact,
        "the epilogue's slots": at(np.log2(t.epilogue_cycles / t.tile_m / t.tile_n)),
        "HBM speed": at(grid.target.hbm_bytes_per_us / FITTED.hbm_bytes_per_us),
        "symmetric": at(grid.desc.symmetric),
        "straddles": at(work.straddles),
        "the result straddles": at(2 * work.n % LINE_BYTES != 0),
    }


def _fill(count: Array) -> Array:
    return np.asarray(count / np.ceil(count))


class Network(NamedTuple):
    ranges: dict[str, tuple[float, float]]  # of each input in training, which become -1 to 1
    layers: list[tuple[Array, Array]]  # weights (inputs, outputs) and biases

    def encoded(self, given: Mapping[str, Array]) -> Array:
        """A column for each input. What lies outside its range is taken for the nearest end."""
        x = np.empty((len(self.ranges), len(given["log us"])), np.float32)
        for row, (name, (low, high)) in zip(x, self.ranges.items(), strict=True):
            row[:] = np.rint(
                (given[name] - (low + high) / 2) * (2 * ACTIVATION_STEPS / (high - low))
            )
        return x.clip(-ACTIVATION_STEPS, ACTIVATION_STEPS, out=x).T

    def factor(self, given: Mapping[str, Array]) -> Array:
        """Of the true time over the model's."""
        encoded = self.encoded(given)
        count, width = encoded.shape
        x = np.zeros((ceil_div(count, _BLOCK), _BLOCK, width), np.float32)
        x.reshape(-1, width)[:count] = encoded
        for weights, biases in self.layers[:-1]:
            x = x @ (weights / WEIGHT_STEPS)
            x += biases / WEIGHT_STEPS
            np.rint(np.maximum(x, 0, out=x), out=x)
        weights, biases = self.layers[-1]
        tenths = (x.astype(float) @ weights + biases).ravel()[:count] / _OUTPUT_STEPS
        return np.asarray(np.exp(tenths / 10).clip(*_FACTORS))


@cache
def network() -> Network:
    stored = json.loads(resources.files(__package__).joinpath("correction.json").read_text())
    layers = [(np.array(w, np.float32), np.array(b, np.float32)) for w, b in stored["layers"]]
    return Network(stored["ranges"], layers)
