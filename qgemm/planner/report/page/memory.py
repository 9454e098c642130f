"""The maps of shared and TMEM."""

from collections.abc import Iterator
from typing import NamedTuple

from qgemm.planner.config.kernel import Region
from qgemm.planner.plan import Plan

_TENSOR_MEMORY_COLUMNS = 512


class MemoryMap(NamedTuple):
    title: str
    unit: str
    capacity: int
    regions: tuple[Region, ...]

    @property
    def used(self) -> int:
        return max(offset + size for _, offset, size in self.regions)


def maps(plan: Plan) -> Iterator[MemoryMap]:
    yield MemoryMap("Shared memory", "bytes", plan.target.smem_bytes, plan.config.regions)
    if regions := plan.config.tmem:
        yield MemoryMap("Tensor memory", "columns", _TENSOR_MEMORY_COLUMNS, regions)
