"""The legal plans on Hopper, and what each needs of an SM."""

import math
from collections.abc import Iterator
from functools import lru_cache

from qgemm.errors import PlanError
from qgemm.frontend.problem import Form
from qgemm.planner.blueprint import (
    BARRIER_BYTES,
    WARP,
    WORK_BYTES,
    Arrivals,
    Blueprint,
    Box,
    Choice,
    Feed,
    Region,
    Role,
    Staging,
)
from qgemm.planner.footprint import footprint
from qgemm.planner.staging import column_run, stagings
from qgemm.planner.target import Target

LINE_BYTES = 128  # of a K tile, and of the widest swizzle
CLUSTERS = ((1, 1), (2, 1), (1, 2))
PINNABLE_CLUSTERS = (*CLUSTERS, (2, 2))
TILE_WIDTHS = range(16, 257, 16)

# For each schedule and tile height, the consumer warpgroups.
_WARPGROUPS = {
    "cooperative": {128: 2, 192: 3, 256: 2},
    "pingpong": {64: 2, 128: 2, 192: 2},
}
_REGISTER_FILE = 65_536
_BESIDE_ACCUMULATOR = 26  # the assembler starts an accumulator at R24, and reserves two more
_MAINLOOP_REGISTERS = 20  # those that the epilogue cannot borrow
_RAGGED_BOX_ROWS = 64  # so that a group's last tile has few lines to fill with zeros
_FAIR_PITCH = 64  # bytes; a stored line is one L2 request, however short
_MIN_STAGES, _ENOUGH_STAGES, _MAX_STAGES = 2, 4, 16


def shapes() -> Iterator[tuple[tuple[int, int], str]]:
    """Every tile, with each schedule that can run it."""
    for schedule, heights in _WARPGROUPS.items():
        for m in heights:
            for n in TILE_WIDTHS:
                yield (m, n), schedule


@lru_cache(maxsize=8192)
def design(form: Form, choice: Choice, target: Target) -> Blueprint:
    """Derives a whole blueprint, or says why the choice cannot work."""
    _check_shape(form, choice)
    (m, n), (cluster_m, cluster_n) = choice.tile, choice.cluster
    teams = 2 if choice.schedule == "pingpong" else 1
    accumulator = m * n * teams // (_WARPGROUPS[choice.schedule][m] * 4 * WARP)
    roles = _roles(form, choice, accumulator)
    consumers, threads = roles[-1], WARP * sum(role.warps for role in roles)
    launch_registers = _REGISTER_FILE // threads // 8 * 8
    # The assembler also wants each single WGMMA to fit in the registers at launch.
    free = consumers.registers - _BESIDE_ACCUMULATOR
    if n // 2 > launch_registers - _BESIDE_ACCUMULATOR:
        free = launch_registers - _BESIDE_ACCUMULATOR
    if accumulator > free:
        raise PlanError(
            f"a {m}x{n} {choice.schedule} tile takes {accumulator} accumulator registers a "
            f"thread, and at most {free} are free"
        )

    options = stagings(form, n)
    feeds = (
        _feed(
            form, "a", m, _RAGGED_BOX_ROWS if form.ragged_rows and not form.gather else m, cluster_n
        ),
        _feed(form, "b", n, column_run(form.program.accumulator, form, n), cluster_m),
    )
    # A dynamic scheduler that looked further ahead would claim tiles that others could start.
    mailbox_slots = teams * (1 if choice.scheduler == "dynamic" else 2)
    stages, staging = _divide_smem(options, feeds, consumers.warps, mailbox_slots, choice, target)

    gatherers = sum(role.warps for role in roles if role.name == "gatherer")
    return Blueprint(
        arch="sm90",
        form=form,
        tile=(m, n, LINE_BYTES // form.storage["a"].element_bytes),
        cluster=choice.cluster,
        schedule=choice.schedule,
        scheduler=choice.scheduler,
        stages=stages,
        roles=roles,
        launch_registers=launch_registers,
        registers_needed=accumulator + _MAINLOOP_REGISTERS + footprint(form.program).registers,
        feeds=feeds,
        stage_arrivals=Arrivals(
            full=1 + gatherers * WARP,
            empty=consumers.warps // teams * (cluster_m + cluster_n - 1),
        ),
        mailbox_slots=mailbox_slots,
        mailbox_arrivals=Arrivals(
            full=1, empty=(1 + gatherers + consumers.warps) * cluster_m * cluster_n
        ),
        staging=staging,
        regions=_regions(feeds, stages, staging, consumers.warps, mailbox_slots),
    )


def variants(blueprint: Blueprint, target: Target) -> Iterator[Blueprint]:
    """A blueprint, and the one that trades a stage for wider stores, if that buys any."""
    yield blueprint
    if blueprint.stages > _ENOUGH_STAGES:
        other = design(
            blueprint.form, blueprint.choice._replace(stages=blueprint.stages - 1), target
        )
        if other.staging != blueprint.staging:
            yield other


def _check_shape(form: Form, choice: Choice) -> None:
    (m, n), heights = choice.tile, _WARPGROUPS[choice.schedule]
    if m not in heights:
        raise PlanError(f"a {choice.schedule} tile needs an m among {tuple(heights)}, not {m}")
    if n not in TILE_WIDTHS:
        raise PlanError(f"a tile's n needs to be a multiple of 16 from 16 to 256, not {n}")
    if choice.cluster not in PINNABLE_CLUSTERS:
        raise PlanError(f"a cluster needs to be one of {PINNABLE_CLUSTERS}, not {choice.cluster}")
    if form.gather and choice.cluster[1] > 1:
        raise PlanError("gathered rows cannot be multicast, so gather needs a cluster of 1 along N")
    if form.gather and _WARPGROUPS[choice.schedule][m] > 2:
        raise PlanError("gather warps leave too few registers for three consumer warpgroups")
    short, long = sorted((m * choice.cluster[0], n * choice.cluster[1]))
    if form.symmetric and long % short:
        raise PlanError(
            f"a symmetric product needs clusters that tile a square, and {short} does not "
            f"divide {long}"
        )


def _roles(form: Form, choice: Choice, accumulator: int) -> tuple[Role, ...]:
    """The first four warps share a register count, since `setmaxnreg` takes a whole warpgroup."""
    warpgroups = _WARPGROUPS[choice.schedule][choice.tile[0]]
    if warpgroups == 3:
        producer, consumer = 32, 160
    elif form.gather:
        producer, consumer = 56, 224
    else:
        producer, consumer = (40, 232) if accumulator + _BESIDE_ACCUMULATOR <= 232 else (24, 240)
    duties = ["loads A by index, with cp.async"] if form.gather else []
    if any(storage.zero_unowned for storage in form.storages):
        duties.append("zeroes the rows that no group owns")
    sharing = "take tiles in turn" if choice.schedule == "pingpong" else "share each tile"
    return (
        Role("loader", 0, 1, producer, f"loads {'B' if form.gather else 'A and B'} by TMA"),
        Role("scheduler", 1, 1, producer, "finds the next tile and posts it to the other roles"),
        Role(
            "gatherer" if form.gather else "spare", 2, 2, producer, ", then ".join(duties) or "idle"
        ),
        Role(
            "consumer",
            4,
            4 * warpgroups,
            consumer,
            f"WGMMA, then the epilogue; {warpgroups} warpgroups {sharing}",
        ),
    )


def _feed(form: Form, name: str, extent: int, run: int, sharers: int) -> Feed:
    """`run` of the `extent` rows or columns lie side by side in memory."""
    storage = form.storage[name]
    line = LINE_BYTES // storage.element_bytes
    k_major = storage.order == ("row" if name == "a" else "col")
    length, lines = (line, run) if k_major else (math.gcd(run, line), line)
    boxes = extent * line // (length * lines)
    cuts = sharers // math.gcd(boxes, sharers)
    box = Box(storage.order, length, lines // cuts, storage.element_bytes)
    return Feed(name, k_major, extent, box, boxes * cuts, sharers, form.gather and name == "a")


def _regions(
    feeds: tuple[Feed, Feed], stages: int, staging: Staging, warps: int, mailbox_slots: int
) -> tuple[Region, ...]:
    """Each size is a multiple of the alignment that the next needs, so nothing is padded."""
    slots = warps * staging.slots
    sizes = {
        "a stages": stages * feeds[0].stage_bytes,
        "b stages": stages * feeds[1].stage_bytes,
        "output slots": slots * staging.store_slot_bytes,
        "input slots": slots * staging.load_slot_bytes,
        "mailbox": mailbox_slots * WORK_BYTES,
        "stage barriers": 2 * stages * BARRIER_BYTES,
        "mailbox barriers": 2 * mailbox_slots * BARRIER_BYTES,
        "input barriers": slots * BARRIER_BYTES if staging.load_slot_bytes else 0,
    }
    regions, end = [], 0
    for name, nbytes in sizes.items():
        if nbytes:
            regions.append(Region(name, end, nbytes))
            end += nbytes
    return tuple(regions)


def _divide_smem(
    options: list[Staging],
    feeds: tuple[Feed, Feed],
    warps: int,
    mailbox_slots: int,
    choice: Choice,
    target: Target,
) -> tuple[int, Staging]:
    """Enough stages come first, then stores of a fair width, then more stages."""

    def capacity(staging: Staging) -> int:
        fixed, one = (
            sum(region.nbytes for region in _regions(feeds, stages, staging, warps, mailbox_slots))
            for stages in (0, 1)
        )
        return min((target.smem_bytes - fixed) // (one - fixed), _MAX_STAGES)

    def narrowest(staging: Staging) -> int:
        return min([_FAIR_PITCH, *(port.box.pitch for port in staging.steps[0].stores)])

    def merit(option: tuple[int, Staging]) -> tuple[int, ...]:
        stages, staging = option
        # Waiting for a single slot costs nothing while the other team has the tensor cores.
        overlaps = staging.slots > 1 or choice.schedule == "pingpong"
        fair = overlaps and narrowest(staging) >= narrowest(options[0])
        room = staging.steps[0].width * staging.slots
        return min(stages, _ENOUGH_STAGES), fair, stages, room, staging.slots

    fitting = [(capacity(staging), staging) for staging in options]
    most = max(stages for stages, _ in fitting)
    wanted = _MIN_STAGES if choice.stages is None else choice.stages
    if wanted < _MIN_STAGES:
        raise PlanError(f"the pipeline needs at least {_MIN_STAGES} stages, not {wanted}")
    if wanted > most:
        stage_bytes = sum(feed.stage_bytes for feed in feeds)
        raise PlanError(
            f"{wanted} stages of {stage_bytes:,} bytes and the epilogue's slots do not fit in "
            f"{target.smem_bytes:,} bytes of shared memory; at most {max(most, 0)} stages do"
        )
    return max(((choice.stages or n, staging) for n, staging in fitting if n >= wanted), key=merit)
