"""From what an architecture decides about a choice to a whole blueprint."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from qgemm.errors import PlanError
from qgemm.frontend.problem import Form
from qgemm.frontend.scales import BLOCKS
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.blueprint import (
    BARRIER_BYTES,
    SCALE_BYTES,
    STRIP_ROWS,
    WARP,
    Arrivals,
    Blueprint,
    Choice,
    Region,
    Ring,
    Role,
    Staging,
    work_fields,
)
from qgemm.planner.feeds import Feeds
from qgemm.planner.footprint import footprint
from qgemm.planner.memory import MAX_STAGES, divide_smem, lay_out
from qgemm.planner.roles import COPIERS, launch_registers
from qgemm.planner.staging import quantizing_step, stagings
from qgemm.planner.target import Target
from qgemm.values import ceil_div, round_up

TILE_WIDTHS = range(16, 257, 16)
_STATE_REGISTERS = 20  # the kernel's own, which the epilogue cannot borrow
_SPLIT_REGISTERS = 40  # to add partial sums as they load
_SPLIT_MIRROR_REGISTERS = 72  # the addresses that the assembler then hoists, for both triangles


class Outline(NamedTuple):
    tile: tuple[int, int, int]
    feeds: Feeds
    roles: tuple[Role, ...]
    crew_warps: int
    held_registers: int  # a consumer's sums and fragments, during the mainloop
    mma_columns: int
    smem_reads: int
    stage_readers: tuple[str, ...]
    stage_releases: int  # the arrivals that free a stage
    rings: tuple[Ring, ...] = ()  # beside those of the stages and the mailbox
    regions: tuple[tuple[str, int], ...] = ()
    tensor_memory: tuple[Region, ...] = ()
    useful_stages: int = MAX_STAGES


def check_choice(
    form: Form,
    choice: Choice,
    heights: Mapping[str, Collection[int]],
    clusters: Collection[tuple[int, int]],
    schedulers: Collection[str],
) -> None:
    """`heights` lists the tile heights of each schedule."""
    (m, n), arch = choice.tile, form.arithmetic.arch
    for name, legal in (("schedule", heights), ("scheduler", schedulers)):
        if getattr(choice, name) not in legal:
            raise PlanError(f"{arch} has no {getattr(choice, name)!r} {name}, only {tuple(legal)}")
    if m not in heights[choice.schedule]:
        among = tuple(heights[choice.schedule])
        raise PlanError(f"a {choice.schedule} tile needs an m among {among}, not {m}")
    if n not in TILE_WIDTHS:
        raise PlanError(f"a tile's n needs to be a multiple of 16 from 16 to 256, not {n}")
    if choice.cluster not in clusters:
        raise PlanError(f"a cluster needs to be one of {tuple(clusters)}, not {choice.cluster}")


def stage_releases(choice: Choice, feeds: Feeds, warps: int) -> int:
    """A warp frees a stage once in each CTA that fills it. Where its lanes read scales that
    `cp.async` wrote, each also arrives for itself, which racecheck can follow."""
    return warps * (sum(choice.cluster) - 1 + WARP * bool(feeds.names("copy")))


def check_room(choice: Choice, held: int, free: int) -> None:
    if held > free:
        raise PlanError(
            "a {}x{} {} tile takes ".format(*choice.tile, choice.schedule)
            + f"{held} accumulator registers a thread, and at most {free} are free"
        )


def complete(form: Form, choice: Choice, target: Target, outline: Outline) -> Blueprint:
    (m, n, _), feeds, (down, across) = outline.tile, outline.feeds, choice.cluster
    short, long = sorted((m * down, n * across))
    if form.symmetric and long % short:
        raise PlanError(
            f"a symmetric product needs clusters that tile a square, and {short} does not "
            f"divide {long}"
        )
    warps = {role.name: role.warps for role in outline.roles}
    teams = 2 if choice.schedule == "pingpong" else 1
    crew_rows = m * teams * outline.crew_warps // warps["consumer"]

    fillers = {name: warps[name] for name in ("loader", *COPIERS, "widener") if name in warps}
    full = sum(count * (WARP if name in COPIERS else 1) for name, count in fillers.items())
    stage = Ring(
        "stage", 0, tuple(fillers), outline.stage_readers, Arrivals(full, outline.stage_releases)
    )
    readers = {name: count for name, count in warps.items() if name not in ("scheduler", "spare")}
    # A scheduler that claims tiles must not look further ahead: others could start them.
    slots = teams * (1 if choice.scheduler in ("dynamic", "clc") else 2)
    arrivals = Arrivals(1, sum(readers.values()) * down * across)
    rings = (Ring("mailbox", slots, ("scheduler",), tuple(readers), arrivals), *outline.rings)
    fixed = {
        "block maxima": m * teams // STRIP_ROWS * _maxima_bytes(form, crew_rows, outline),
        "mailbox": slots * round_up(4 * len(work_fields(form, choice.splits)), ALIGNMENT),
        **dict(outline.regions),
        **{f"{ring.name} barriers": 2 * ring.slots * BARRIER_BYTES for ring in rings},
    }
    per_stage = feeds.stage_bytes

    def sizes(stages: int, staging: Staging) -> dict[str, int]:
        slots = min(warps["consumer"], m * teams // STRIP_ROWS) * staging.slots
        return {
            **{name: stages * size for name, size in per_stage.items() if name.endswith("stages")},
            "output slots": slots * staging.store_slot_bytes,
            "input slots": slots * staging.load_slot_bytes,
            **{name: stages * size for name, size in per_stage.items() if name.endswith("scales")},
            **fixed,
            "stage barriers": 2 * stages * BARRIER_BYTES,
            "input barriers": slots * BARRIER_BYTES if staging.load_slot_bytes else 0,
        }

    stages, staging = divide_smem(stagings(form, n), sizes, choice, target, outline.useful_stages)
    totals = ceil_div(crew_rows, STRIP_ROWS * outline.crew_warps) * n // 2
    return Blueprint(
        arch=target.arch,
        chip=target.chip,
        form=form,
        choice=choice._replace(stages=stages),
        tile=outline.tile,
        roles=outline.roles,
        crew_warps=outline.crew_warps,
        launch_registers=launch_registers(outline.roles),
        registers_needed=_registers_needed(form, choice, outline, totals),
        mma_columns=outline.mma_columns,
        smem_reads=outline.smem_reads,
        feeds=feeds.operands,
        scale_feeds=feeds.scales,
        microscale_feeds=feeds.microscales,
        rings=(stage._replace(slots=stages), *rings),
        staging=staging,
        regions=lay_out(sizes(stages, staging)),
        tensor_memory=outline.tensor_memory,
    )


def _registers_needed(form: Form, choice: Choice, outline: Outline, totals: int) -> int:
    held_scales = sum(2 * feed.entries if feed.run > 1 else 4 for feed in outline.feeds.scales)
    outer_scales = 4 * sum(
        operand.scale in ("tensor", "channel", "nvfp4") for operand in form.arithmetic.operands
    )
    in_mainloop = outline.held_registers + held_scales + 5 * choice.splits
    in_epilogue = totals + footprint(form.program).registers + outer_scales
    if choice.splits and form.symmetric:
        reads_tiles = any(node.op == "tile" for node in form.program.nodes)
        in_epilogue += reads_tiles * _SPLIT_MIRROR_REGISTERS
    return _STATE_REGISTERS + max(
        in_mainloop, in_epilogue, totals + _SPLIT_REGISTERS * choice.splits
    )


def _maxima_bytes(form: Form, crew_rows: int, outline: Outline) -> int:
    """Quantising down columns: a crew's strips trade their maxima of one step."""
    widest = 0
    for output in form.program.outputs:
        if output.quantized and output.quantized.axis == 0:
            block = BLOCKS[output.quantized.quantizer.kind][1]
            if crew_rows % block or crew_rows % (STRIP_ROWS * outline.crew_warps):
                rows = max(block, STRIP_ROWS * outline.crew_warps)
                raise PlanError(f"quantising down columns needs warpgroups of {rows} rows")
            if block > STRIP_ROWS:
                widest = max(widest, output.columns.per_segment(quantizing_step(form, output)))
    return widest * SCALE_BYTES
