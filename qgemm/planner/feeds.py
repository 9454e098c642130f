"""How a stage is filled: each operand's boxes, and the scales that travel with them."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from qgemm.errors import PlanError
from qgemm.frontend.arithmetic import PROMOTED
from qgemm.frontend.ir import WHOLE
from qgemm.frontend.problem import Form
from qgemm.frontend.scales import BLOCKS, MICROSCALED, TILE_COLUMNS, TILE_ROWS
from qgemm.planner.blueprint import LINE_BYTES, Box, Feed, MicroscaleFeed, ScaleFeed
from qgemm.planner.staging import column_run
from qgemm.values import ceil_div

_RAGGED_BOX_ROWS = 64  # so that a group's last tile has few lines to fill with zeros
_WIDENED_CHUNKS = 4  # that a widening thread has registers for, twice over


class Feeds(NamedTuple):
    operands: tuple[Feed, Feed]
    scales: tuple[ScaleFeed, ...]
    microscales: tuple[MicroscaleFeed, ...]

    def names(self, by: str) -> list[str]:
        """What comes by one route."""
        names = [feed.name.upper() for feed in self.operands if feed.by == by]
        scales = by == "copy" and self.scales
        return names + ["scales"] * bool(scales or any(f.by == by for f in self.microscales))

    @property
    def stage_bytes(self) -> dict[str, int]:
        sizes = {f"{feed.name} stages": feed.stage_bytes for feed in self.operands}
        scales: tuple[ScaleFeed | MicroscaleFeed, ...] = (*self.microscales, *self.scales)
        return sizes | {f"{feed.name} scales": feed.stage_bytes for feed in scales}


def line_depth(form: Form) -> int:
    """The elements along K that fill a staged line."""
    return 8 * LINE_BYTES // form.arithmetic.staged_bits


def plan_feeds(
    form: Form,
    tile: tuple[int, int, int],
    cluster: tuple[int, int],
    paired: bool = False,
    narrow_b: bool = False,
) -> Feeds:
    """Each CTA of a pair stages half of B. With `narrow_b`, B is staged as it is stored."""
    m, n, depth = tile
    a_run = math.gcd(m, _RAGGED_BOX_ROWS) if form.ragged_rows else m
    b_extent = n // 2 if paired else n
    b_run = math.gcd(b_extent, column_run(form.program.accumulator, form, n))
    a = _feed(form, "a", m, a_run, depth, cluster[1], False)
    b = _feed(form, "b", b_extent, b_run, depth, 1 if paired else cluster[0], narrow_b)
    for feed, axis in ((a, "N"), (b, "M")):
        if feed.by != "tma" and feed.sharers > 1:
            raise PlanError(
                f"{feed.by} cannot multicast {feed.name}, so it needs a cluster of 1 along {axis}"
            )
    if sum(ceil_div(feed.extent, 64) for feed in (a, b) if feed.by == "widening") > _WIDENED_CHUNKS:
        raise PlanError(f"the widening warps take at most {64 * _WIDENED_CHUNKS} rows and columns")
    return Feeds(
        (a, b), tuple(_scale_feeds(form, m, n)), tuple(_microscale_feeds(form, tile, narrow_b))
    )


def _feed(
    form: Form, name: str, extent: int, run: int, depth: int, sharers: int, narrow: bool
) -> Feed:
    """`run` of the `extent` rows or columns lie side by side in memory."""
    arithmetic, order = form.arithmetic, form.storage[name].order
    by: Literal["tma", "gather", "widening"] = "tma"
    if arithmetic.widens(name) and not narrow:
        by, run = "widening", extent
    elif name == "a" and form.gathers_by_copy:
        by, run = "gather", extent
    # Elements under a byte are counted in bytes.
    bits = arithmetic.operand(name).bits if narrow else arithmetic.staged_bits
    size, depth = ceil_div(bits, 8), depth * min(bits, 8) // 8
    line, k_major = min(LINE_BYTES // size, depth), order == ("row" if name == "a" else "col")
    length, lines = (line, run) if k_major else (math.gcd(run, line), depth)
    boxes = extent * depth // (length * lines)
    cuts = sharers // math.gcd(boxes, sharers)
    box = Box(order, length, lines // cuts, size)
    if box.lines % 8:
        raise PlanError(f"this tile would load {name} in boxes of under 8 lines")
    layers, padded = depth // line if k_major else 1, arithmetic.operand(name).bits
    return Feed(
        name,
        k_major,
        extent,
        box,
        boxes * cuts,
        sharers,
        by,
        layers,
        padded * arithmetic.pads(name),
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


def _microscale_feeds(
    form: Form, tile: tuple[int, int, int], narrow_b: bool
) -> Iterator[MicroscaleFeed]:
    """Scales move four at a time. TMA loads the tiles that the user's tensor holds whole."""
    reordered = {"a": form.gather, "b": bool(form.program.accumulator.folds)}
    for operand, extent in zip(form.arithmetic.operands, tile, strict=False):
        if form.arithmetic.block_scaled or (narrow_b and operand.scale in MICROSCALED):
            storage = form.storage[operand.scale_key]
            k_tiles = tile[2] // BLOCKS[str(operand.scale)][1] // TILE_COLUMNS
            in_fours = storage.aligned or storage.order in ("row", "col")
            if form.arithmetic.block_scaled or (in_fours and k_tiles):
                whole = storage.aligned and extent % TILE_ROWS == 0 and not reordered[operand.name]
                yield MicroscaleFeed(operand.name, extent, k_tiles, "tma" if whole else "copy")
