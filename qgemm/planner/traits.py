"""What the cost model needs of each blueprint: counts of lines, bytes and issue slots."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qgemm.planner.blueprint import STRIP_ROWS, WARP, WIDENED_CHUNK, Blueprint
from qgemm.planner.footprint import footprint

Array = NDArray[Any]

_WIDENING_SLOTS = {4: 3.2, 6: 5.5, 8: 3.6}  # an element, by its bits
_SCALE_SLOTS = 12  # to load a scale that many columns share, and multiply it by the rows'
_THREAD_STORE_CYCLES = 12  # an element, where threads store in place of TMA
_COPY_SLOTS = 40  # to copy 32 words of scales: unmeasured, so high enough to favour TMA
_LANES = 4 * WARP  # of an SM's four schedulers


class Traits(NamedTuple):
    """Columns, with a row for each blueprint."""

    tile_m: Array
    tile_n: Array
    tile_k: Array
    cluster_m: Array
    cluster_n: Array
    teams: Array
    overlaps: Array  # whether the tensor cores go on without the consumers
    splits: Array
    parties: Array  # that each add up their own rows of a split tile
    stages: Array
    product_bytes: Array  # a stage's multiply-adds, times the bytes of an element
    smem_bytes: Array  # read and written for one stage
    lines: Array  # that arrive for one stage
    copying_slots: Array  # that copying a stage's block scales takes from the warps that multiply
    fetched_lines: Array  # those of them that this CTA fetches by TMA
    fetched_bytes: Array  # that it asks of L2 by any route
    stored_lines: Array  # of one tile
    slots: Array
    widening_slots: Array  # that one thread of the widening warps issues for one stage
    fragment_slots: Array  # that one scheduler issues to widen a stage in registers
    promotions: Array  # of one warp, for one stage
    promotion_slots: Array  # that one thread issues for them all
    promoted_slots: Array  # that all threads do
    third_promoter: Array  # whether three warpgroups apply block scales
    waited_share: Array  # of the tensor cores' time, that a promoting warp waits out
    transposed_sums: Array  # of one thread
    epilogue_cycles: Array  # issue slots of one tile, on one of the SM's four schedulers
    steps: Array  # of one warp, for one tile

    @staticmethod
    def of(blueprints: Sequence[Blueprint]) -> "Traits":
        rows = [_loading(x) | _multiplying(x) | _finishing(x) for x in blueprints]
        return Traits(*(np.array([[row[name]] for row in rows], float) for name in Traits._fields))


def _loading(blueprint: Blueprint) -> dict[str, float]:
    feeds, arithmetic = blueprint.feeds, blueprint.form.arithmetic
    copied_scales = sum(f.extent * f.k_tiles for f in blueprint.microscale_feeds if f.by == "copy")
    return {
        **dict(zip(("tile_m", "tile_n", "tile_k"), blueprint.tile, strict=True)),
        **dict(zip(("cluster_m", "cluster_n"), blueprint.cluster, strict=True)),
        "stages": blueprint.stages,
        "lines": sum(feed.boxes * feed.box.lines for feed in feeds) + copied_scales / 2,
        "copying_slots": arithmetic.block_scaled * copied_scales / WARP * _COPY_SLOTS,
        "fetched_lines": sum(f.boxes * f.box.lines / f.sharers for f in feeds if f.by == "tma"),
        "fetched_bytes": sum(feed.loaded_bytes / feed.sharers for feed in feeds),
        "widening_slots": sum(
            math.ceil(feed.extent / 64)
            * WIDENED_CHUNK
            * _WIDENING_SLOTS[arithmetic.operand(feed.name).bits]
            for feed in feeds
            if feed.by == "widening"
        ),
    }


def _multiplying(blueprint: Blueprint) -> dict[str, float]:
    (m, n, k), arithmetic = blueprint.tile, blueprint.form.arithmetic
    warps = blueprint.crews * blueprint.crew_warps
    sums = m * n / (warps * WARP) * arithmetic.promotes
    # Only WGMMA makes a warp wait for each part of its sums.
    waits = blueprint.arch == "sm90"
    promotions = 2 * sums / blueprint.mma_columns if waits else arithmetic.promotes
    each_its_own = blueprint.scale_feeds if blueprint.swapped else arithmetic.b.scale == "1x128"
    shared_scales = sum(feed.entries for feed in blueprint.scale_feeds if feed.run > 1)
    in_registers = blueprint.widens_in_registers
    return {
        "teams": blueprint.teams,
        "overlaps": bool(blueprint.tensor_memory) and not arithmetic.promotes,
        "splits": blueprint.splits,
        "parties": blueprint.parties,
        "product_bytes": m * n * k * arithmetic.staged_bits / 8,
        "smem_bytes": blueprint.smem_reads + sum(feed.stage_bytes for feed in blueprint.feeds),
        "fragment_slots": in_registers and n * k / _LANES * _WIDENING_SLOTS[arithmetic.b.bits],
        "promotions": promotions,
        "promotion_slots": sums * (2 if each_its_own else 1)
        + promotions * shared_scales * _SCALE_SLOTS,
        "promoted_slots": sums * warps * WARP * (1 + len(blueprint.scale_feeds)),
        "third_promoter": warps > 8 and bool(blueprint.scale_feeds),
        "waited_share": waits * 4 / warps,
        "transposed_sums": blueprint.swapped * blueprint.strips * n / 2,
    }


def _finishing(blueprint: Blueprint) -> dict[str, float]:
    (m, n, _), staging = blueprint.tile, blueprint.staging
    by_threads = sum(
        2.0**p.columns.exponent for p in staging.steps[0].stores if p.transport == "threads"
    )
    each = footprint(blueprint.form.program).cycles + by_threads * _THREAD_STORE_CYCLES
    lines = sum(port.nbytes // port.box.pitch for step in staging.steps for port in step.stores)
    return {
        "stored_lines": m // STRIP_ROWS * lines,
        "slots": staging.slots,
        "epilogue_cycles": each * max(m, 4 * STRIP_ROWS) * n / _LANES,
        "steps": blueprint.strips * len(staging.steps),
    }
