"""Divides an SM's shared memory between the stages and the epilogue."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

from qgemm.errors import PlanError
from qgemm.planner.config.kernel import (
    BARRIER_BYTES,
    SWIZZLE_PERIOD,
    EpiStaging,
    Region,
    TileConfig,
)
from qgemm.planner.target import Target
from qgemm.values import round_up

_MIN_STAGES, ENOUGH_STAGES, MAX_STAGES = 2, 4, 16
_STAGES_WORTH_SLOTS, _FEWEST_SLOTS = 5, 2
_STAGE_BARRIER_BYTES = 2 * BARRIER_BYTES
_FAIR_PITCH = 64  # bytes; a stored line is one L2 request, however short


@cache
def _rank(name: str) -> int:
    """The regions with the strictest alignment come first."""
    kinds = ("stages", "slots", "scales", "")
    return next(rank for rank, kind in enumerate(kinds) if name.endswith(kind))


def lay_out(sizes: Mapping[str, int]) -> tuple[Region, ...]:
    """Each size must be a multiple of the alignment that the next needs: nothing is padded."""
    regions, end = [], 0
    for name, nbytes in sorted(sizes.items(), key=lambda item: _rank(item[0])):
        if nbytes:
            regions.append(Region(name, end, nbytes))
            end += nbytes
    return tuple(regions)


def _without_loads(staging: EpiStaging) -> EpiStaging:
    """The last resort: threads read the `Tile` inputs, which then take no shared memory."""
    epi_tiles = tuple(epi_tile._replace(loads=()) for epi_tile in staging.epi_tiles)
    return staging._replace(epi_tiles=epi_tiles, load_buffer_bytes=0)


class Division(NamedTuple):
    stages: int
    staging: EpiStaging
    sizes: dict[str, int]  # of the regions of both
    extra_stages: int  # from here on, as in a `KernelConfig`
    spared_slots: int


class Budget(NamedTuple):
    """What is left for the stages and the epilogue, and what each takes."""

    free_bytes: int
    stage: Mapping[str, int]  # its bytes in each region, but for the barriers
    warps: int  # that have an epilogue
    transposing_bytes: int  # that each needs of its output slot, before the epilogue
    may_cover_slots: bool  # with extra stages, in a single wave
    may_spare_slots: bool

    def divide(
        self, options: list[EpiStaging], tiling: TileConfig, target: Target, useful: int
    ) -> Division:
        sparable = self.may_spare_slots * (self.warps - _FEWEST_SLOTS)
        if sparable:
            useful = max(self._stages_beside(options[0]), _STAGES_WORTH_SLOTS)
        most = partial(self._stages_beside, spared=sparable)
        stages, staging = _choose(options, most, tiling, target, useful)
        spared = next(x for x in range(sparable + 1) if self._stages_beside(staging, x) >= stages)
        sizes = self._epilogue_sizes(staging, spared)
        sizes = {name: stages * size for name, size in self.stage.items()} | sizes
        extra = 0
        if self.may_cover_slots and ENOUGH_STAGES >= stages >= self._stages_beside(staging):
            others = sum(sizes.values()) - sizes["output slots"] + stages * _STAGE_BARRIER_BYTES
            extra = (self.free_bytes - others) // self._stage_bytes
        uncovered = max(extra * sum(self.stage.values()) - sizes["output slots"], 0)
        sizes["extra stages"] = uncovered
        sizes = {"stage barriers": (stages + extra) * _STAGE_BARRIER_BYTES} | sizes
        return Division(stages, staging, sizes, extra, spared)

    @property
    def _stage_bytes(self) -> int:
        return sum(self.stage.values()) + _STAGE_BARRIER_BYTES

    def _epilogue_sizes(self, staging: EpiStaging, spared: int) -> dict[str, int]:
        loaded = staging.buffers * staging.load_buffer_bytes
        stored = staging.buffers * staging.store_buffer_bytes
        if self.transposing_bytes:
            stored = round_up(max(stored, self.transposing_bytes), SWIZZLE_PERIOD)
        return {
            "output slots": (self.warps - spared) * stored,
            "input slots": self.warps * loaded,
            "input barriers": self.warps * staging.buffers * BARRIER_BYTES * bool(loaded),
        }

    def _stages_beside(self, staging: EpiStaging, spared: int = 0) -> int:
        taken = sum(self._epilogue_sizes(staging, spared).values())
        return (self.free_bytes - taken) // self._stage_bytes


def _choose(
    options: list[EpiStaging],
    stages_beside: Callable[[EpiStaging], int],
    tiling: TileConfig,
    target: Target,
    useful: int,
) -> tuple[int, EpiStaging]:
    """Enough stages come first, then stores of a fair width, then more, up to `useful`."""

    def capacity(staging: EpiStaging) -> int:
        return min(stages_beside(staging), MAX_STAGES if tiling.stages else useful)

    def narrowest(staging: EpiStaging) -> int:
        return min([_FAIR_PITCH, *(transfer.box.pitch for transfer in staging.epi_tiles[0].stores)])

    fair_pitch = narrowest(options[0])

    def merit(option: tuple[int, EpiStaging]) -> tuple[int, ...]:
        stages, staging = option
        # In ping-pong, the other group's mainloop hides the wait for a single buffer.
        overlaps = staging.buffers > 1 or tiling.layout.pingpong
        fair = overlaps and narrowest(staging) >= fair_pitch
        room = staging.epi_tiles[0].width * staging.buffers
        return min(stages, ENOUGH_STAGES), fair, stages, room, staging.buffers

    fitting = [(capacity(staging), staging) for staging in options]
    if max(stages for stages, _ in fitting) < _MIN_STAGES:
        fitting = [(capacity(staging), staging) for staging in map(_without_loads, options)]
    most = max(stages for stages, _ in fitting)
    wanted = _MIN_STAGES if tiling.stages is None else tiling.stages
    if wanted < _MIN_STAGES:
        raise PlanError(f"the pipeline needs at least {_MIN_STAGES} stages, not {wanted}")
    if wanted > most:
        raise PlanError(
            f"{wanted} stages and the epilogue's slots do not fit in "
            f"{target.smem_bytes:,} bytes of shared memory; at most {max(most, 0)} stages do"
        )
    return max(((tiling.stages or n, staging) for n, staging in fitting if n >= wanted), key=merit)
