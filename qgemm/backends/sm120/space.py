"""The legal plans on RTX Blackwell, and what each needs of an SM."""

from qgemm.frontend.problem import Form
from qgemm.planner.blueprint import K_BLOCKS, LINE_BYTES, STRIP_ROWS, Choice
from qgemm.planner.feeds import line_depth, plan_feeds
from qgemm.planner.outline import Outline, check_choice, check_room, stage_releases
from qgemm.planner.roles import BESIDE_ACCUMULATOR, register_roles
from qgemm.planner.target import Target

HEIGHTS = {"cooperative": (128, 256), "pingpong": (64, 128)}
CLUSTERS = ((1, 1),)  # there is no multicast
_SCHEDULERS = ("static", "dynamic", "one_tile")
_MMA_COLUMNS = 8
_SPLIT_SCALE_STATE = 24  # registers that the assembler takes to split K under block scales


def _fragment_registers(form: Form, choice: Choice, strips: int) -> int:
    if form.arithmetic.promotes:  # a stage of A and of 16 columns of B, and sums on their way
        return 4 * K_BLOCKS * (strips + 1) + 16 * strips
    # B's fragments are refilled as they are used, and A's and the scales are held twice.
    n = choice.tile[1]
    scales = 2 + n // 16 + _SPLIT_SCALE_STATE * choice.splits
    return n // 4 + 8 * strips + form.arithmetic.block_scaled * scales


def outline(form: Form, choice: Choice, target: Target) -> Outline:
    """A warp multiplies its strips by the tile's whole width, as the epilogue wants them."""
    check_choice(form, choice, HEIGHTS, CLUSTERS, _SCHEDULERS)
    m, n = choice.tile
    warps = 4 if choice.schedule == "pingpong" else 8  # to a tile
    strips, tile = m // STRIP_ROWS // warps, (m, n, line_depth(form))
    held = strips * n // 2 + _fragment_registers(form, choice, strips)
    feeds = plan_feeds(form, tile, choice.cluster)
    sharing = "take tiles in turn" if choice.schedule == "pingpong" else "share each tile"
    roles = register_roles(
        form, feeds, 2, held, f"warp MMA, then the epilogue; 2 warpgroups {sharing}"
    )
    check_room(choice, held, roles[-1].registers - BESIDE_ACCUMULATOR)
    # The assembler puts promotions off for as long as it can, so only twice the sums never spill.
    held += form.arithmetic.promotes * strips * n // 2
    reads = (m + warps * n) * LINE_BYTES
    releases = stage_releases(choice, feeds, warps)
    return Outline(tile, feeds, roles, 4, held, _MMA_COLUMNS, reads, ("consumer",), releases)
