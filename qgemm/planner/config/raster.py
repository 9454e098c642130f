"""The raster order of tiles. The kernels and a plan's page walk by the same code."""

import math
from typing import Any


def triangular(rows: Any) -> Any:
    return (rows * (rows + 1)) >> 1


class Raster:
    """On Python integers. Kernels replace the first four methods, to walk on traced ones."""

    def select(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        return if_true if condition else if_false

    def smaller(self, x: Any, y: Any) -> Any:
        return min(x, y)

    def quotient(self, x: Any, y: Any) -> Any:
        return x // y

    def root_of_twice(self, index: Any) -> Any:
        return int(math.sqrt(2 * index))

    def serpentine(
        self, index: Any, down: Any, across: Any, band_height: Any, stripe: int = 1
    ) -> tuple[Any, Any]:
        """Walks a rectangle in bands of rows, column by column, turning round at each band's end.

        The tiles of a wave then share rows of A and columns of B, and a new band starts on the
        columns that L2 still holds. With a `stripe`, which is a power of two, it walks the rows of
        that many columns at a time, so that the tiles of a GPC share them too.
        """
        band_height = self.smaller(band_height, down)
        band = self.quotient(index, band_height * across)
        first = band * band_height
        within, height = index - first * across, self.smaller(band_height, down - first)
        column = self.quotient(within, height)
        row = first + within - column * height
        if stripe > 1:
            left, is_whole = column & -stripe, (column | (stripe - 1)) < across
            in_stripe = within - left * height
            row = self.select(is_whole, first + (in_stripe >> (stripe.bit_length() - 1)), row)
            column = self.select(is_whole, left + (in_stripe & (stripe - 1)), column)
        return row, self.select((band & 1) == 0, column, across - 1 - column)

    def _triangle_row(self, index: Any) -> Any:
        guess = self.root_of_twice(index)
        return guess - self.select(triangular(guess) > index, 1, 0)

    def lower_triangle(self, index: Any, side: Any, band_height: Any) -> tuple[Any, Any]:
        """Walks each band's rectangle column by column, then its corner on the diagonal by rows."""
        band = self.quotient(self._triangle_row(index), band_height)
        first = band * band_height
        within, height = index - triangular(first), self.smaller(band_height, side - first)
        in_corner = within - first * height
        corner_row = self._triangle_row(self.select(in_corner < 0, 0, in_corner))
        column = self.quotient(within, height)
        row = first + self.select(in_corner < 0, within - column * height, corner_row)
        return row, self.select(in_corner < 0, column, first + in_corner - triangular(corner_row))
