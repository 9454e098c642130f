"""From what an architecture decides about a tiling to a whole config."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from qgemm.errors import PlanError
from qgemm.frontend.storage import ALIGNMENT
from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.epi_staging import quantizing_step, stagings
from qgemm.planner.config.footprint import SECOND_PRODUCT_REGISTERS, footprint
from qgemm.planner.config.kept import ROW_BARRIERS, ROW_TOTALS, exchange_bytes, kept_registers
from qgemm.planner.config.kernel import (
    BARRIER_BYTES,
    CLAIMING_SCHEDULERS,
    CLUSTER_BARRIERS,
    CLUSTER_SUMS,
    SCALE_BYTES,
    STRIP_ROWS,
    WARP,
    Arrivals,
    KernelConfig,
    Layout,
    OperandLoad,
    PipelineConfig,
    Region,
    Role,
    TileConfig,
    stores_transposed,
    work_fields,
)
from qgemm.planner.config.loads import StageLoads
from qgemm.planner.config.roles import COPIERS, launch_registers
from qgemm.planner.config.rolling import rolls
from qgemm.planner.config.smem import MAX_STAGES, Budget, lay_out
from qgemm.planner.config.split_k import SUM_BYTES
from qgemm.planner.target import Target
from qgemm.values import ceil_div, round_up

TILE_WIDTHS = range(16, 257, 16)
SPLIT_TILE = 192 * 192
TRIMMED_ROWS = 32  # a kernel with trims has a multiple of these, and serves down to the one before
FEWEST_STAGES = 3  # two hide too little latency
_OWN_SUM_BYTES = 16 << 10  # a cluster's sums up to this size get room beside the stages
_MAX_CLUSTER = 8
_STATE_REGISTERS = 20  # the kernel's own, which the epilogue cannot borrow
_SPLIT_REGISTERS = 40  # to add partial sums as they load
_SPLIT_MIRROR_REGISTERS = 72  # the addresses that ptxas then hoists, for both triangles


class ArchConfig(NamedTuple):
    tile: tuple[int, int, int]
    loads: StageLoads
    roles: tuple[Role, ...]
    mma_group_warps: int
    held_registers: int  # a consumer's sums and fragments, during the mainloop
    mma_columns: int
    smem_reads: int
    stage_readers: tuple[str, ...]
    stage_releases: int  # the arrivals that free a stage
    pipelines: tuple[PipelineConfig, ...] = ()  # beside those of the stages and the mailbox
    regions: tuple[tuple[str, int], ...] = ()
    tmem: tuple[Region, ...] = ()
    useful_stages: int = MAX_STAGES
    transposing_bytes: int = 0  # that each strip needs
    column_shares: int = 1  # from here on, as in a `KernelConfig`
    trimmed_loads: tuple[OperandLoad, ...] = ()


class TileShapes(NamedTuple):
    """Those that an architecture offers in one layout."""

    heights: Collection[int]
    widths: Collection[int] = TILE_WIDTHS


class SearchLimits(NamedTuple):
    """Which of an architecture's legal configs the planner offers, unless pins ask for others."""

    split_tile: float = SPLIT_TILE  # the largest area: a CTA's sums must leave registers free
    split_cluster: int = _MAX_CLUSTER  # the most CTAs that share the loads of a split tile
    block_scaled_stages: int = FEWEST_STAGES  # the fewest, where the tensor cores apply scales


def check_tiling(
    desc: GemmDesc,
    tiling: TileConfig,
    shapes: Mapping[Layout, TileShapes],
    clusters: Collection[tuple[int, int]],
    schedulers: Collection[str],
    splits_in_clusters: bool = False,
) -> None:
    arch, layout = desc.arithmetic.arch, tiling.layout
    if layout not in shapes:
        raise PlanError(f"{arch} has no {str(layout)!r} schedule, only {tuple(map(str, shapes))}")
    if tiling.scheduler not in schedulers:
        raise PlanError(f"{arch} has no {tiling.scheduler!r} scheduler, only {tuple(schedulers)}")
    for name, size, legal in zip("mn", tiling.tile, shapes[layout], strict=True):
        if size in legal:
            continue
        if isinstance(legal, range):
            raise PlanError(
                f"a tile's {name} needs to be a multiple of {legal.step} from {legal[0]} to "
                f"{legal[-1]}, not {size}"
            )
        raise PlanError(f"a {layout} tile needs an {name} among {tuple(legal)}, not {size}")
    if tiling.cluster not in clusters:
        raise PlanError(f"a cluster needs to be one of {tuple(clusters)}, not {tiling.cluster}")
    if tiling.cluster_k == 1:
        return
    if not splits_in_clusters or desc.varlen == "k":
        what = "a ragged K" if splits_in_clusters else f"K on {arch}"
        raise PlanError(f"a cluster cannot split {what}, so it needs cluster_k=1")
    if tiling.cluster_size > _MAX_CLUSTER:
        raise PlanError(f"a cluster has at most {_MAX_CLUSTER} CTAs, not {tiling.cluster_size}")
    if tiling.scheduler != "one_tile" or tiling.splits:
        raise PlanError("a cluster that splits K takes one whole tile, with scheduler='one_tile'")


def stage_releases(tiling: TileConfig, loads: StageLoads, warps: int) -> int:
    """A warp frees a stage once in each CTA that fills it. Where its lanes read scales that
    `cp.async` wrote, each also arrives for itself, which racecheck can follow."""
    return warps * (sum(tiling.cluster) - 1 + WARP * bool(loads.routes.copy))


def check_room(tiling: TileConfig, held: int, free: int) -> None:
    if held > free:
        raise PlanError(
            "a {}x{} {} tile takes ".format(*tiling.tile, tiling.layout)
            + f"{held} accumulator registers a thread, and at most {free} are free"
        )


def complete(desc: GemmDesc, tiling: TileConfig, target: Target, arch: ArchConfig) -> KernelConfig:
    (m, n, _), loads, (down, across) = arch.tile, arch.loads, tiling.cluster
    short, long = sorted((m * down, n * across))
    if desc.symmetric and long % short:
        raise PlanError(
            f"a symmetric product needs clusters that tile a square, and {short} does not "
            f"divide {long}"
        )
    consumers, groups = arch.roles[-1].warps, tiling.layout.pingpong_groups
    rows = m * groups
    group_rows = rows * arch.mma_group_warps // consumers
    epilogue_warps = min(consumers // groups, ceil_div(m, STRIP_ROWS)) * arch.column_shares
    width = n // arch.column_shares
    totals = ceil_div(group_rows, STRIP_ROWS * arch.mma_group_warps) * width // 2  # of a thread
    hosted = ceil_div(epilogue_warps, tiling.cluster_k)  # a portion has no more rows than these
    sum_bytes = hosted * (tiling.cluster_k - 1) * WARP * totals * SUM_BYTES // (1 + (m == 8))
    if stores_transposed(desc, tiling):
        totals = min(totals, arch.held_registers)
    mainloop, mailbox = _shared_pipelines(tiling, arch)
    pipelines = (mailbox, *arch.pipelines)
    row_totals, row_barriers = exchange_bytes(desc.program, tiling, groups * epilogue_warps)
    fixed = {
        ROW_TOTALS: row_totals,
        "block maxima": rows // STRIP_ROWS * _maxima_bytes(desc, group_rows, arch.mma_group_warps),
        "mailbox": mailbox.stages * round_up(4 * len(work_fields(desc, tiling.splits)), ALIGNMENT),
        **dict(arch.regions),
        CLUSTER_SUMS: sum_bytes * (sum_bytes <= _OWN_SUM_BYTES),
        ROW_BARRIERS: row_barriers,
        CLUSTER_BARRIERS: (1 + hosted) * BARRIER_BYTES * (tiling.cluster_k > 1),
        **{f"{each.name} barriers": 2 * each.stages * BARRIER_BYTES for each in pipelines},
    }
    # The warps of a tile with trims all leave the stages before any of them writes an output slot.
    shares_memory = bool(arch.trimmed_loads) and tiling.cluster_k == 1
    budget = Budget(
        free_bytes=target.smem_bytes - sum(fixed.values()),
        stage=loads.stage_bytes,
        warps=groups * epilogue_warps,
        transposing_bytes=arch.transposing_bytes // arch.column_shares,
        may_cover_slots=shares_memory,
        may_spare_slots=shares_memory and stores_transposed(desc, tiling),
    )
    division = budget.divide(stagings(desc, m, width), tiling, target, arch.useful_stages)
    stages = division.stages
    if tiling.cluster_k > 1:
        if fixed["block maxima"]:
            raise PlanError("quantising down columns needs cluster_k=1")
        if sum_bytes > max(stages * sum(x.stage_bytes for x in loads.operands), _OWN_SUM_BYTES):
            raise PlanError(f"the sums of {tiling.cluster_k} parts do not fit in the stages")
    registers = _registers_needed(desc, tiling, arch, totals)
    free_registers = arch.roles[-1].registers - registers
    return KernelConfig(
        arch=target.arch,
        chip=target.chip,
        desc=desc,
        tiling=tiling._replace(stages=stages),
        tile=arch.tile,
        roles=arch.roles,
        mma_group_warps=arch.mma_group_warps,
        launch_registers=launch_registers(arch.roles),
        registers_needed=registers,
        mma_columns=arch.mma_columns,
        smem_reads=arch.smem_reads,
        loads=loads.operands,
        scale_loads=loads.scales,
        microscale_loads=loads.microscales,
        pipelines=(mainloop._replace(stages=stages), *pipelines),
        staging=division.staging,
        regions=lay_out(fixed | division.sizes),
        tmem=arch.tmem,
        column_shares=arch.column_shares,
        trimmed_loads=arch.trimmed_loads,
        extra_stages=division.extra_stages,
        spared_slots=division.spared_slots,
        rolls_epilogue=rolls(desc, division.staging, totals, free_registers),
    )


def _shared_pipelines(tiling: TileConfig, arch: ArchConfig) -> tuple[PipelineConfig, ...]:
    """The mainloop's, whose stages are still to be counted, and the tile scheduler's."""
    warps = {role.name: role.warps for role in arch.roles}
    fillers = {name: warps[name] for name in ("loader", *COPIERS, "widener") if name in warps}
    full = sum(count * (WARP if name in COPIERS else 1) for name, count in fillers.items())
    readers = {name: count for name, count in warps.items() if name not in ("scheduler", "spare")}
    # A scheduler that claims tiles must not claim ahead: an idle cluster could be running them.
    depth = tiling.layout.pingpong_groups * (1 if tiling.scheduler in CLAIMING_SCHEDULERS else 2)
    stage_arrivals = Arrivals(full, arch.stage_releases)
    tile_arrivals = Arrivals(1, sum(readers.values()) * tiling.scheduled_ctas)
    return (
        PipelineConfig("stage", 0, tuple(fillers), arch.stage_readers, stage_arrivals),
        PipelineConfig("mailbox", depth, ("scheduler",), tuple(readers), tile_arrivals),
    )


def _registers_needed(desc: GemmDesc, tiling: TileConfig, arch: ArchConfig, totals: int) -> int:
    held_scales = sum(2 * load.entries if load.run > 1 else 4 for load in arch.loads.scales)
    outer_scales = 4 * sum(
        x.scale_at == "epilogue" or x.scale.global_scale for x in desc.arithmetic.operands
    )
    in_mainloop = arch.held_registers + held_scales + 5 * tiling.splits
    in_epilogue = totals + footprint(desc.program).registers + outer_scales
    width = arch.tile[1] // arch.column_shares
    in_epilogue += 2 * totals // width * kept_registers(desc.program, width)
    if desc.has_second_product:
        in_epilogue = max(in_epilogue, totals + SECOND_PRODUCT_REGISTERS + outer_scales)
    if tiling.splits and desc.symmetric:
        reads_tiles = any(node.op == "tile" for node in desc.program.nodes)
        in_epilogue += reads_tiles * _SPLIT_MIRROR_REGISTERS
    return _STATE_REGISTERS + max(
        in_mainloop, in_epilogue, totals + _SPLIT_REGISTERS * tiling.splits
    )


def _maxima_bytes(desc: GemmDesc, group_rows: int, group_warps: int) -> int:
    """Quantising down columns: an MMA group's strips trade their maxima of one sub-tile."""
    widest = 0
    for output in desc.program.outputs:
        if output.quantized and output.quantized.axis == 0:
            block = output.quantized.quantizer.kind.block
            if group_rows % block or group_rows % (STRIP_ROWS * group_warps):
                rows = max(block, STRIP_ROWS * group_warps)
                raise PlanError(f"quantising down columns needs warpgroups of {rows} rows")
            if block > STRIP_ROWS:
                widest = max(widest, output.columns.per_segment(quantizing_step(desc, output)))
    return widest * SCALE_BYTES
