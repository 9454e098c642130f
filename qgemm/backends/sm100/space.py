"""The legal plans on data-centre Blackwell, and what each needs of an SM."""

from qgemm.errors import PlanError
from qgemm.frontend.problem import Form
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.blueprint import LINE_BYTES, SCHEDULERS, Arrivals, Choice, Region, Ring, Role
from qgemm.planner.feeds import Feeds, line_depth, plan_feeds
from qgemm.planner.memory import MAX_STAGES, lay_out
from qgemm.planner.outline import Outline, check_choice, check_room
from qgemm.planner.roles import (
    BESIDE_ACCUMULATOR,
    helper_role,
    in_order,
    leading_roles,
    widener_role,
)
from qgemm.planner.target import Target

LANES, COLUMNS = 128, 512  # of tensor memory; a CTA's tile has a row in each lane
SCALE_TILE_COLUMNS = 4  # that one tile of scales takes there
PROMOTED_COLUMNS = 32  # that a consumer loads and adds at a time

HEIGHTS = {"cooperative": (LANES, 2 * LANES)}  # of one CTA, and of a pair
CLUSTERS = ((1, 1), (2, 1), (1, 2))
_PINNABLE_CLUSTERS = (*CLUSTERS, (2, 2))
_CONSUMER_WARPS = 8
_WITHOUT_INT8 = "sm_103a"


def outline(form: Form, choice: Choice, target: Target) -> Outline:
    check_choice(form, choice, HEIGHTS, _PINNABLE_CLUSTERS, SCHEDULERS)
    (m, n), (down, across), arithmetic = choice.tile, choice.cluster, form.arithmetic
    integers, paired = arithmetic.staged("a") == "int8", m > LANES
    if integers and target.chip == _WITHOUT_INT8:
        raise PlanError(f"{target.name} has no int8 tensor-core instruction; use FP8 or bfloat16")
    if paired and down != 2:
        raise PlanError(f"a tile of {m} rows is a pair of CTAs, so it needs a cluster of 2 along M")
    if paired and integers and n % 32:
        raise PlanError(f"a pair of CTAs multiplies int8 only where n is a multiple of 32, not {n}")

    tile = (LANES, n, line_depth(form))
    feeds = plan_feeds(form, tile, choice.cluster, paired)
    roles = _roles(form, feeds, paired)
    held = (n + arithmetic.promotes * PROMOTED_COLUMNS) // 2
    check_room(choice, held, roles[-1].registers - BESIDE_ACCUMULATOR)

    accumulators, tensor_memory = _tensor_memory(feeds, n, 4 if arithmetic.promotes else 2)
    drained = Arrivals(1, _CONSUMER_WARPS * (1 + paired))
    rings = [Ring("accumulator", accumulators, ("issuer",), ("consumer",), drained)]
    regions = [("tensor memory address", ALIGNMENT)]
    if choice.scheduler == "clc":
        rings.append(Ring("launch control", 1, ("scheduler",), ("scheduler",), Arrivals(1, 1)))
        regions.append(("launch control", ALIGNMENT))
    if paired:  # a slot for each stage
        rings.append(Ring("peer", MAX_STAGES, ("issuer",), ("issuer",), Arrivals(1, 1)))

    # Every issuer that reads what this CTA loads commits once, and consumers read the scales.
    commits = across if paired else down + across - 1
    return Outline(
        tile=tile,
        feeds=feeds,
        roles=roles,
        crew_warps=_CONSUMER_WARPS,
        held_registers=held,
        mma_columns=n,
        smem_reads=sum(feed.extent for feed in feeds.operands) * LINE_BYTES,
        stage_readers=("issuer", "consumer") if feeds.scales else ("issuer",),
        stage_releases=commits + _CONSUMER_WARPS * bool(feeds.scales),
        rings=tuple(rings),
        regions=tuple(regions),
        tensor_memory=tensor_memory,
    )


def _tensor_memory(feeds: Feeds, n: int, most: int) -> tuple[int, tuple[Region, ...]]:
    """As many accumulators as fit beside one stage of scales."""
    scales = {
        f"{feed.name} scale columns": feed.row_tiles * feed.k_tiles * SCALE_TILE_COLUMNS
        for feed in feeds.microscales
    }
    count = min((COLUMNS - sum(scales.values())) // n, most)
    return count, lay_out({f"accumulator {i}": n for i in range(count)} | scales)


def _roles(form: Form, feeds: Feeds, paired: bool) -> tuple[Role, ...]:
    copies, widens = feeds.names("gather") or feeds.names("copy"), feeds.names("widening")
    if widens:
        leader, copier, widener, consumer = (40, 56, 112, 136) if copies else (40, 0, 120, 176)
    else:
        leader, copier, widener, consumer = (40, 72, 0, 200) if copies else (56, 0, 0, 224)
    issuing = "issues tcgen05.mma" + ", or in a pair's second CTA reports its stages" * paired
    if copies:
        helpers = [("spare", 1, leader, "idle"), helper_role(form, feeds, 4, copier)]
    else:
        helpers = [helper_role(form, feeds, 1, leader)]
    draining = "promotes each stage's sum" if feeds.scales else "drains tensor memory"
    return in_order(
        [
            *leading_roles(feeds, leader),
            ("issuer", 1, leader, f"{issuing}; owns tensor memory"),
            *helpers,
            *widener_role(feeds, widener),
            ("consumer", _CONSUMER_WARPS, consumer, f"{draining}, then the epilogue"),
        ]
    )
