"""From what an architecture decides about a tiling to a whole config."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from qgemm.errors import PlanError
from qgemm.frontend.problem import GemmDesc
from qgemm.frontend.scales import BLOCKS
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.config.epi_staging import quantizing_step, stagings
from qgemm.planner.config.footprint import footprint
from qgemm.planner.config.kernel import (
    BARRIER_BYTES,
    SCALE_BYTES,
    STRIP_ROWS,
    WARP,
    Arrivals,
    EpiStaging,
    KernelConfig,
    PipelineConfig,
    Region,
    Role,
    TileConfig,
    work_fields,
)
from qgemm.planner.config.loads import StageLoads
from qgemm.planner.config.roles import COPIERS, launch_registers
from qgemm.planner.config.smem import MAX_STAGES, divide_smem, lay_out
from qgemm.planner.target import Target
from qgemm.values import ceil_div, round_up

TILE_WIDTHS = range(16, 257, 16)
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


def check_tiling(
    desc: GemmDesc,
    tiling: TileConfig,
    heights: Mapping[str, Collection[int]],
    clusters: Collection[tuple[int, int]],
    schedulers: Collection[str],
) -> None:
    """`heights` lists the tile heights of each schedule."""
    (m, n), arch = tiling.tile, desc.arithmetic.arch
    for name, legal in (("schedule", heights), ("scheduler", schedulers)):
        if getattr(tiling, name) not in legal:
            raise PlanError(f"{arch} has no {getattr(tiling, name)!r} {name}, only {tuple(legal)}")
    if m not in heights[tiling.schedule]:
        among = tuple(heights[tiling.schedule])
        raise PlanError(f"a {tiling.schedule} tile needs an m among {among}, not {m}")
    if n not in TILE_WIDTHS:
        raise PlanError(f"a tile's n needs to be a multiple of 16 from 16 to 256, not {n}")
    if tiling.cluster not in clusters:
        raise PlanError(f"a cluster needs to be one of {tuple(clusters)}, not {tiling.cluster}")


def stage_releases(tiling: TileConfig, loads: StageLoads, warps: int) -> int:
    """A warp frees a stage once in each CTA that fills it. Where its lanes read scales that
    `cp.async` wrote, each also arrives for itself, which racecheck can follow."""
    return warps * (sum(tiling.cluster) - 1 + WARP * bool(loads.names("copy")))


def check_room(tiling: TileConfig, held: int, free: int) -> None:
    if held > free:
        raise PlanError(
            "a {}x{} {} tile takes ".format(*tiling.tile, tiling.schedule)
            + f"{held} accumulator registers a thread, and at most {free} are free"
        )


def complete(
    desc: GemmDesc, tiling: TileConfig, target: Target, arch_config: ArchConfig
) -> KernelConfig:
    (m, n, _), loads, (down, across) = arch_config.tile, arch_config.loads, tiling.cluster
    short, long = sorted((m * down, n * across))
    if desc.symmetric and long % short:
        raise PlanError(
            f"a symmetric product needs clusters that tile a square, and {short} does not "
            f"divide {long}"
        )
    warps = {role.name: role.warps for role in arch_config.roles}
    pingpong_groups = 2 if tiling.schedule == "pingpong" else 1
    mma_group_rows = m * pingpong_groups * arch_config.mma_group_warps // warps["consumer"]

    fillers = {name: warps[name] for name in ("loader", *COPIERS, "widener") if name in warps}
    full = sum(count * (WARP if name in COPIERS else 1) for name, count in fillers.items())
    stage = PipelineConfig(
        "stage",
        0,
        tuple(fillers),
        arch_config.stage_readers,
        Arrivals(full, arch_config.stage_releases),
    )
    readers = {name: count for name, count in warps.items() if name not in ("scheduler", "spare")}
    # A scheduler that claims tiles must not look further ahead: others could start them.
    slots = pingpong_groups * (1 if tiling.scheduler in ("dynamic", "clc") else 2)
    arrivals = Arrivals(1, sum(readers.values()) * down * across)
    pipelines = (
        PipelineConfig("mailbox", slots, ("scheduler",), tuple(readers), arrivals),
        *arch_config.pipelines,
    )
    fixed = {
        "block maxima": m
        * pingpong_groups
        // STRIP_ROWS
        * _maxima_bytes(desc, mma_group_rows, arch_config),
        "mailbox": slots * round_up(4 * len(work_fields(desc, tiling.splits)), ALIGNMENT),
        **dict(arch_config.regions),
        **{
            f"{pipeline.name} barriers": 2 * pipeline.stages * BARRIER_BYTES
            for pipeline in pipelines
        },
    }
    per_stage = loads.stage_bytes

    def sizes(stages: int, staging: EpiStaging) -> dict[str, int]:
        slots = min(warps["consumer"], m * pingpong_groups // STRIP_ROWS) * staging.buffers
        return {
            **{name: stages * size for name, size in per_stage.items() if name.endswith("stages")},
            "output slots": slots * staging.store_buffer_bytes,
            "input slots": slots * staging.load_buffer_bytes,
            **{name: stages * size for name, size in per_stage.items() if name.endswith("scales")},
            **fixed,
            "stage barriers": 2 * stages * BARRIER_BYTES,
            "input barriers": slots * BARRIER_BYTES if staging.load_buffer_bytes else 0,
        }

    stages, staging = divide_smem(
        stagings(desc, n), sizes, tiling, target, arch_config.useful_stages
    )
    totals = ceil_div(mma_group_rows, STRIP_ROWS * arch_config.mma_group_warps) * n // 2
    return KernelConfig(
        arch=target.arch,
        chip=target.chip,
        desc=desc,
        tiling=tiling._replace(stages=stages),
        tile=arch_config.tile,
        roles=arch_config.roles,
        mma_group_warps=arch_config.mma_group_warps,
        launch_registers=launch_registers(arch_config.roles),
        registers_needed=_registers_needed(desc, tiling, arch_config, totals),
        mma_columns=arch_config.mma_columns,
        smem_reads=arch_config.smem_reads,
        loads=loads.operands,
        scale_loads=loads.scales,
        microscale_loads=loads.microscales,
        pipelines=(stage._replace(stages=stages), *pipelines),
        staging=staging,
        regions=lay_out(sizes(stages, staging)),
        tmem=arch_config.tmem,
    )


def _registers_needed(
    desc: GemmDesc, tiling: TileConfig, arch_config: ArchConfig, totals: int
) -> int:
    held_scales = sum(2 * load.entries if load.run > 1 else 4 for load in arch_config.loads.scales)
    outer_scales = 4 * sum(
        operand.scale in ("tensor", "channel", "nvfp4") for operand in desc.arithmetic.operands
    )
    in_mainloop = arch_config.held_registers + held_scales + 5 * tiling.splits
    in_epilogue = totals + footprint(desc.program).registers + outer_scales
    if tiling.splits and desc.symmetric:
        reads_tiles = any(node.op == "tile" for node in desc.program.nodes)
        in_epilogue += reads_tiles * _SPLIT_MIRROR_REGISTERS
    return _STATE_REGISTERS + max(
        in_mainloop, in_epilogue, totals + _SPLIT_REGISTERS * tiling.splits
    )


def _maxima_bytes(desc: GemmDesc, mma_group_rows: int, arch_config: ArchConfig) -> int:
    """Quantising down columns: a MMA group's strips trade their maxima of one step."""
    widest = 0
    for output in desc.program.outputs:
        if output.quantized and output.quantized.axis == 0:
            block = BLOCKS[output.quantized.quantizer.kind][1]
            if mma_group_rows % block or mma_group_rows % (
                STRIP_ROWS * arch_config.mma_group_warps
            ):
                rows = max(block, STRIP_ROWS * arch_config.mma_group_warps)
                raise PlanError(f"quantising down columns needs warpgroups of {rows} rows")
            if block > STRIP_ROWS:
                widest = max(widest, output.columns.per_segment(quantizing_step(desc, output)))
    return widest * SCALE_BYTES
