"""The order in which tiles are visited. Each function takes traced or Python integers."""

import math
from typing import Any

from cutlass import Float32, Int32, cute

from qgemm.backends.common.flow import select, smaller


def serpentine(index: Any, down: Any, across: Any, band_height: Any) -> tuple[Any, Any]:
    """Walks a rectangle in bands of rows, column by column, turning round at each band's end.

    The tiles of a wave then share rows of A and columns of B, and a new band starts on the
    columns that L2 still holds.
    """
    band_height = smaller(band_height, down)
    band = index // (band_height * across)
    first = band * band_height
    within, height = index - first * across, smaller(band_height, down - first)
    column = within // height
    row = first + within - column * height
    return row, select((band & 1) == 0, column, across - 1 - column)


def triangular(rows: Any) -> Any:
    return (rows * (rows + 1)) >> 1


def _triangle_row(index: Any) -> Any:
    if isinstance(index, int):
        guess = int(math.sqrt(2 * index))
    else:
        guess = Int32(cute.math.sqrt(2.0 * Float32(index), fastmath=True))
    return guess - select(triangular(guess) > index, 1, 0)


def lower_triangle(index: Any, side: Any, band_height: Any) -> tuple[Any, Any]:
    """Walks each band's rectangle column by column, then its corner on the diagonal by rows."""
    band = _triangle_row(index) // band_height
    first = band * band_height
    within, height = index - triangular(first), smaller(band_height, side - first)
    in_corner = within - first * height
    corner_row = _triangle_row(select(in_corner < 0, 0, in_corner))
    column = within // height
    row = first + select(in_corner < 0, within - column * height, corner_row)
    return row, select(in_corner < 0, column, first + in_corner - triangular(corner_row))
