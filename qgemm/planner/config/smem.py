"""Divides an SM's shared memory between the stages and the epilogue."""

from collections.abc import Callable, Mapping
from functools import cache

from qgemm.errors import PlanError
from qgemm.planner.config.kernel import EpiStaging, Region, TileConfig
from qgemm.planner.target import Target

_MIN_STAGES, ENOUGH_STAGES, MAX_STAGES = 2, 4, 16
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


def divide_smem(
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
