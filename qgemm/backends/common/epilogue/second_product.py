"""`a2 @ b2`, which each warp adds to its own strips with warp MMA, before the epilogue reads them.

The fragments come straight from global memory. Any order along K gives the same sum if both
operands share it, so a lane takes 8 adjacent bytes of a line where the instruction means two
separate words.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from cutlass import Float32, Int32

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.dsl import ptx, warp_mma
from qgemm.backends.common.dsl.flow import loop, when
from qgemm.backends.common.epilogue.fragments import ROWS, Pair
from qgemm.backends.common.epilogue.outer_scales import column_scale, row_scales
from qgemm.backends.common.epilogue.subtile import SubTile
from qgemm.frontend.formats.elements import ELEMENTS
from qgemm.lowering.placement import FRAGMENT_BYTES
from qgemm.planner.config.footprint import SECOND_PRODUCT_COLUMNS
from qgemm.planner.config.kernel import K_BLOCK_BYTES, WARP

_MMA_COLUMNS = 8


def _rank_bytes(arguments: Arguments) -> Any:
    a2 = arguments.tensors["a2"]
    return Int32(a2.view.columns) * a2.storage.element_bytes


def prefetch_second_product(strips: Sequence[SubTile]) -> None:
    """Brings the warp's rows of a2, and the tile's columns of b2, to L1 during the mainloop."""
    arguments, work, lane = strips[0].arguments, strips[0].work, strips[0].lane
    a2, b2, width = (
        arguments.tensors["a2"],
        arguments.tensors["b2"],
        arguments.config.epilogue_width,
    )
    for depth in loop(0, _rank_bytes(arguments), K_BLOCK_BYTES):
        for strip in strips:
            address = a2.address(work.batch, strip.tensor_row() + (lane & 15))
            ptx.prefetch_global(address + depth, (lane & 15) < strip.rows_left())
        for first in loop(0, width, WARP):
            column = work.source_line(arguments, "b", first + lane)
            wanted = (first + lane < width) & (column >= 0)
            ptx.prefetch_global(b2.address(work.batch, 0, column) + depth, wanted)


def add_second_product(strips: Sequence[SubTile], sums: Accumulator) -> Accumulator:
    """`strips` holds a sub-tile of each of the warp's strips."""
    totals = Accumulator(sums.strips, sums.columns, Float32, scaled=True)
    for strip in range(sums.strips):
        totals.put(strip, 0, [Float32(value) for value in sums.get(strip)])
    arguments, work = strips[0].arguments, strips[0].work
    by_row = [row_scales(strip) for strip in strips]  # which must not reach the second product
    for columns in _batches(sums.columns, arguments.desc.program.accumulator.segments):
        # The branch also keeps ptxas from starting every load at once, which would spill.
        with when(work.source_column(arguments, columns[0]) < arguments.sizes.n):
            for column in columns:
                _scale(strips[0], totals, column, by_row)
            for depth in loop(0, _rank_bytes(arguments), K_BLOCK_BYTES):
                _multiply(strips, totals, columns, depth)
    return totals


def _batches(width: int, segments: int) -> Iterator[range]:
    """The first columns of the instructions that load together. Each batch is in one segment."""
    length = width // segments
    for end in range(length, width + 1, length):
        for first in range(end - length, end, SECOND_PRODUCT_COLUMNS):
            yield range(first, min(first + SECOND_PRODUCT_COLUMNS, end), _MMA_COLUMNS)


def _scale(sub: SubTile, totals: Accumulator, column: int, by_row: Sequence[Pair | None]) -> None:
    """Applies the outer scales to eight columns."""
    arguments, work, by_column = sub.arguments, sub.work, []
    if column_scale(arguments.desc):
        scales, has_k = arguments.tensors["b_scale"], work.depth(arguments) > 0
        left = work.source_column(arguments, column) + 2 * (sub.lane & 3)
        by_column = [
            scales.load(scales.address(work.batch, 0, at), has_k & (at < arguments.sizes.n))
            for at in (left, left + 1)
        ]
    for strip, rows in enumerate(by_row):
        values = totals.get(strip, column, _MMA_COLUMNS)
        if rows:
            values = [value * rows[i // 2] for i, value in enumerate(values)]
        if by_column:
            values = [value * by_column[i % 2] for i, value in enumerate(values)]
        totals.put(strip, column, values)


def _multiply(strips: Sequence[SubTile], totals: Accumulator, columns: range, depth: Any) -> None:
    """One instruction's depth of the rank, from `depth` bytes into each line."""
    arguments, work, lane = strips[0].arguments, strips[0].work, ptx.lane_index()
    a2, b2 = arguments.tensors["a2"], arguments.tensors["b2"]
    line, offset = lane >> 2, depth + (lane & 3) * FRAGMENT_BYTES
    within_rank = offset < _rank_bytes(arguments)

    def load(address: Any, exists: Any) -> ptx.Words:
        return ptx.load_global(address + offset, FRAGMENT_BYTES, exists & within_rank)

    a_fragments = []
    for strip in strips:
        top, bottom = (
            load(a2.address(work.batch, strip.tensor_row() + row), row < strip.rows_left())
            for row in (line + ahead for ahead in ROWS)
        )
        a_fragments.append([top[0], bottom[0], top[1], bottom[1]])
    sources = [work.source_column(arguments, column) + line for column in columns]
    b_fragments = [load(b2.address(work.batch, 0, at), at < arguments.sizes.n) for at in sources]
    elements = [ELEMENTS[a2.storage.dtype]] * 2
    for column, b in zip(columns, b_fragments, strict=True):
        for number, a in enumerate(a_fragments):
            sums = totals.get(number, column, _MMA_COLUMNS)
            totals.put(number, column, warp_mma.multiply(elements, sums, a, b))
