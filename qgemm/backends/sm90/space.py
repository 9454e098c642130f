"""The legal plans on Hopper, and what each needs of an SM."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Literal

from qgemm.errors import PlanError
from qgemm.frontend.arithmetic import PROMOTED
from qgemm.frontend.ir import WHOLE
from qgemm.frontend.problem import Form
from qgemm.frontend.scales import BLOCKS
from qgemm.planner.blueprint import (
    BARRIER_BYTES,
    SCALE_BYTES,
    STRIP_ROWS,
    WARP,
    WORK_BYTES,
    Arrivals,
    Blueprint,
    Box,
    Choice,
    Feed,
    Region,
    Role,
    ScaleFeed,
    Staging,
)
from qgemm.planner.footprint import footprint
from qgemm.planner.staging import column_run, quantizing_step, stagings
from qgemm.planner.target import Target
from qgemm.values import ceil_div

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
_WIDENED_CHUNKS = 4  # that a widening thread has registers for, twice over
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
    totals = m * n * teams // (_WARPGROUPS[choice.schedule][m] * 4 * WARP)
    # Promotion also holds one instruction's sums, so the widest tile goes in two halves.
    mma_columns = n // 2 if form.arithmetic.promotes and n == TILE_WIDTHS[-1] else n
    accumulator = totals + (mma_columns // 2 if form.arithmetic.promotes else 0)
    roles = _roles(form, choice, accumulator)
    consumers, threads = roles[-1], WARP * sum(role.warps for role in roles)
    launch_registers = _REGISTER_FILE // threads // 8 * 8
    # The assembler also wants each single WGMMA to fit in the registers at launch.
    free = consumers.registers - _BESIDE_ACCUMULATOR
    if mma_columns // 2 > launch_registers - _BESIDE_ACCUMULATOR:
        free = launch_registers - _BESIDE_ACCUMULATOR
    if accumulator > free:
        raise PlanError(
            f"a {m}x{n} {choice.schedule} tile takes {accumulator} accumulator registers a "
            f"thread, and at most {free} are free"
        )

    options = stagings(form, n)
    a_run = _RAGGED_BOX_ROWS if form.ragged_rows else m
    b_run = column_run(form.program.accumulator, form, n)
    feeds = _feed(form, "a", m, a_run, cluster_n), _feed(form, "b", n, b_run, cluster_m)
    _check_feeds(feeds, choice)
    scale_feeds = tuple(_scale_feeds(form, m, n))
    rings = {f"{feed.name} stages": feed.stage_bytes for feed in feeds}
    rings |= {f"{feed.name} scales": feed.stage_bytes for feed in scale_feeds}
    # A dynamic scheduler that looked further ahead would claim tiles that others could start.
    mailbox_slots = teams * (1 if choice.scheduler == "dynamic" else 2)
    regions = partial(_regions, rings, _maxima_bytes(form, choice), consumers.warps, mailbox_slots)
    stages, staging = _divide_smem(options, regions, choice, target)

    copiers = sum(role.warps for role in roles if role.name in ("gatherer", "fetcher"))
    wideners = sum(role.warps for role in roles if role.name == "widener")
    held_scales = sum(2 * feed.entries if feed.run > 1 else 4 for feed in scale_feeds)
    in_mainloop = accumulator + _MAINLOOP_REGISTERS + held_scales
    outer_scales = 4 * sum(
        operand.scale in ("tensor", "channel", "nvfp4") for operand in form.arithmetic.operands
    )
    in_epilogue = totals + _MAINLOOP_REGISTERS + footprint(form.program).registers + outer_scales
    return Blueprint(
        arch="sm90",
        form=form,
        tile=(m, n, LINE_BYTES // form.arithmetic.staged_bytes),
        cluster=choice.cluster,
        schedule=choice.schedule,
        scheduler=choice.scheduler,
        stages=stages,
        roles=roles,
        launch_registers=launch_registers,
        registers_needed=max(in_mainloop, in_epilogue),
        mma_columns=mma_columns,
        feeds=feeds,
        scale_feeds=scale_feeds,
        stage_arrivals=Arrivals(
            full=1 + copiers * WARP + wideners,
            empty=consumers.warps // teams * (cluster_m + cluster_n - 1),
        ),
        mailbox_slots=mailbox_slots,
        mailbox_arrivals=Arrivals(
            full=1, empty=(1 + copiers + wideners + consumers.warps) * cluster_m * cluster_n
        ),
        staging=staging,
        regions=regions(stages, staging),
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
    short, long = sorted((m * choice.cluster[0], n * choice.cluster[1]))
    if form.symmetric and long % short:
        raise PlanError(
            f"a symmetric product needs clusters that tile a square, and {short} does not "
            f"divide {long}"
        )


def _check_feeds(feeds: tuple[Feed, Feed], choice: Choice) -> None:
    for feed, sharers, axis in zip(feeds, choice.cluster[::-1], "NM", strict=True):
        if feed.by != "tma" and sharers > 1:
            raise PlanError(
                f"{feed.by} cannot multicast {feed.name}, so it needs a cluster of 1 along {axis}"
            )
    if sum(ceil_div(feed.extent, 64) for feed in feeds if feed.by == "widening") > _WIDENED_CHUNKS:
        raise PlanError(f"the widening warps take at most {64 * _WIDENED_CHUNKS} rows and columns")


def _registers(form: Form, choice: Choice, accumulator: int) -> tuple[int, int, int]:
    """Of a producer, a widener and a consumer. `setmaxnreg` sets a whole warpgroup's at once."""
    widens = any(map(form.arithmetic.widens, "ab"))
    if _WARPGROUPS[choice.schedule][choice.tile[0]] == 3:
        if form.gathers_by_copy or widens:
            raise PlanError(
                "gather and widening leave too few registers for three consumer warpgroups"
            )
        return 32, 0, 160
    if widens:
        return (56, 104, 176) if form.gathers_by_copy else (40, 120, 176)
    if form.gathers_by_copy:
        return 56, 0, 224
    roomy = accumulator + _BESIDE_ACCUMULATOR <= 232 or form.arithmetic.has_stage_scales
    return (40, 0, 232) if roomy else (24, 0, 240)


def _roles(form: Form, choice: Choice, accumulator: int) -> tuple[Role, ...]:
    producer, widener, consumer = _registers(form, choice, accumulator)
    by_tma, widened = (
        " and ".join(x.upper() for x in "ab" if _route(form, x) == by) for by in ("tma", "widening")
    )
    duties = {
        "loads A by index, with cp.async": form.gathers_by_copy,
        "loads scales with cp.async": form.arithmetic.has_stage_scales,
        "zeroes the rows that no group owns": any(
            storage.zero_unowned for storage in form.storages
        ),
    }
    helper = (
        "gatherer"
        if form.gathers_by_copy
        else "fetcher"
        if form.arithmetic.has_stage_scales
        else "spare"
    )
    roles = [
        Role("loader", 0, 1, producer, f"loads {by_tma} by TMA" if by_tma else "opens each stage"),
        Role("scheduler", 1, 1, producer, "finds the next tile and posts it to the other roles"),
        Role(helper, 2, 2, producer, "; ".join(d for d, has in duties.items() if has) or "idle"),
    ]
    if widened:
        roles.append(Role("widener", 4, 4, widener, f"loads {widened}, and widens to 16 bits"))
    warpgroups = _WARPGROUPS[choice.schedule][choice.tile[0]]
    sharing = "take tiles in turn" if choice.schedule == "pingpong" else "share each tile"
    duty = f"WGMMA, then the epilogue; {warpgroups} warpgroups {sharing}"
    return (*roles, Role("consumer", sum(r.warps for r in roles), 4 * warpgroups, consumer, duty))


def _route(form: Form, name: str) -> Literal["tma", "gather", "widening"]:
    if form.arithmetic.widens(name):
        return "widening"
    return "gather" if name == "a" and form.gathers_by_copy else "tma"


def _feed(form: Form, name: str, extent: int, run: int, sharers: int) -> Feed:
    """`run` of the `extent` rows or columns lie side by side in memory."""
    order, size, by = form.storage[name].order, form.arithmetic.staged_bytes, _route(form, name)
    line, run = LINE_BYTES // size, run if by == "tma" else extent
    k_major = order == ("row" if name == "a" else "col")
    length, lines = (line, run) if k_major else (math.gcd(run, line), line)
    boxes = extent * line // (length * lines)
    cuts = sharers // math.gcd(boxes, sharers)
    return Feed(
        name, k_major, extent, Box(order, length, lines // cuts, size), boxes * cuts, sharers, by
    )


def _scale_feeds(form: Form, m: int, n: int) -> Iterator[ScaleFeed]:
    a, b = form.arithmetic.operands
    if a.scale in PROMOTED:
        yield ScaleFeed("a", m, 1)
    if b.scale in PROMOTED:
        columns = form.program.accumulator
        run = math.gcd(BLOCKS[str(b.scale)][0], column_run(columns, form, n))
        run = math.gcd(run, columns.per_segment(form.grain)) if WHOLE in columns.folds else run
        run = run if run >= 8 else 1  # the four lanes of a row must share an entry, or none
        yield ScaleFeed("b", n // run, run)


def _maxima_bytes(form: Form, choice: Choice) -> int:
    """Quantising down columns: a warpgroup's strips trade their maxima of one step."""
    m, teams, widest = choice.tile[0], 2 if choice.schedule == "pingpong" else 1, 0
    for output in form.program.outputs:
        if output.quantized and output.quantized.axis == 0:
            block = BLOCKS[output.quantized.quantizer.kind][1]
            if m * teams // _WARPGROUPS[choice.schedule][m] % block:
                raise PlanError(f"quantising down columns needs warpgroups of {block} rows")
            if block > STRIP_ROWS:
                widest = max(widest, output.columns.per_segment(quantizing_step(form, output)))
    return m * teams // STRIP_ROWS * widest * SCALE_BYTES


def _regions(
    rings: dict[str, int],
    maxima: int,
    warps: int,
    mailbox_slots: int,
    stages: int,
    staging: Staging,
) -> tuple[Region, ...]:
    """Each size is a multiple of the alignment that the next needs, so nothing is padded."""
    slots = warps * staging.slots
    sizes = {
        **{name: stages * size for name, size in rings.items() if name.endswith("stages")},
        "output slots": slots * staging.store_slot_bytes,
        "input slots": slots * staging.load_slot_bytes,
        **{name: stages * size for name, size in rings.items() if name.endswith("scales")},
        "block maxima": maxima,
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
    regions: Callable[[int, Staging], tuple[Region, ...]],
    choice: Choice,
    target: Target,
) -> tuple[int, Staging]:
    """Enough stages come first, then stores of a fair width, then more stages."""

    def capacity(staging: Staging) -> int:
        fixed, one = (
            sum(region.nbytes for region in regions(stages, staging)) for stages in (0, 1)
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
        raise PlanError(
            f"{wanted} stages and the epilogue's slots do not fit in "
            f"{target.smem_bytes:,} bytes of shared memory; at most {max(most, 0)} stages do"
        )
    return max(((choice.stages or n, staging) for n, staging in fitting if n >= wanted), key=merit)
