"""The order in which tiles are visited. Each function takes traced or Python integers."""

from typing import Any

from cutlass import Float32, Int32, cute

from qgemm.backends.common.dsl import flow
from qgemm.planner.config.raster import Raster, triangular

__all__ = ["lower_triangle", "serpentine", "triangular"]


class _TracedRaster(Raster):
    def select(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        return flow.select(condition, if_true, if_false)

    def smaller(self, x: Any, y: Any) -> Any:
        return flow.smaller(x, y)

    def quotient(self, x: Any, y: Any) -> Any:
        return flow.quotient(x, y)

    def root_of_twice(self, index: Any) -> Any:
        if isinstance(index, int):
            return super().root_of_twice(index)
        return Int32(cute.math.sqrt(2.0 * Float32(index), fastmath=True))


serpentine, lower_triangle = _TracedRaster().serpentine, _TracedRaster().lower_triangle
