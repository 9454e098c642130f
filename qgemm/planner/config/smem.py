"""Divides an SM's shared memory between the stages and the epilogue."""

from collections.abc import Callable, Mapping

from qgemm.errors import PlanError
from qgemm.planner.config.kernel import EpiStaging, Region, TileConfig
from qgemm.planner.target import Target

_MIN_STAGES, ENOUGH_STAGES, MAX_STAGES = 2, 4, 16
_FAIR_PITCH = 64  # bytes; a stored line is one L2 request, however short

RegionSizes = Callable[
    [int, EpiStaging], Mapping[str, int]
]  # of the regions, given stages and a staging


def lay_out(sizes: Mapping[str, int]) -> tuple[Region, ...]:
    """Each size must be a multiple of the alignment that the next needs: nothing is padded."""
    regions, end = [], 0
    for name, nbytes in sizes.items():
        if nbytes:
            regions.append(Region(name, end, nbytes))
            end += nbytes
    return tuple(regions)


def _without_loads(staging: EpiStaging) -> EpiStaging:
    """The last resort: threads read the `Tile` inputs, which then take no shared memory."""
    epi_tiles = tuple(epi_tile._replace(loads=()) for epi_tile in staging.epi_tiles)
    return staging._replace(epi_tiles=epi_tiles, load_buffer_bytes=0)


def divide_smem(
    options: list[EpiStaging], sizes: RegionSizes, tiling: TileConfig, target: Target, useful: int
) -> tuple[int, EpiStaging]:
    """Enough stages come first, then stores of a fair width, then more, up to `useful`."""

    limit = MAX_STAGES if tiling.stages else useful

    def capacity(staging: EpiStaging) -> int:
        fixed, one = (sum(sizes(stages, staging).values()) for stages in (0, 1))
        return min((target.smem_bytes - fixed) // (one - fixed), limit)

    def narrowest(staging: EpiStaging) -> int:
        return min([_FAIR_PITCH, *(transfer.box.pitch for transfer in staging.epi_tiles[0].stores)])

    def merit(option: tuple[int, EpiStaging]) -> tuple[int, ...]:
        stages, staging = option
        # In ping-pong, the other group's mainloop hides the wait for a single buffer.
        overlaps = staging.buffers > 1 or tiling.layout.pingpong
        fair = overlaps and narrowest(staging) >= narrowest(options[0])
        room = staging.epi_tiles[0].width * staging.buffers
        return min(stages, ENOUGH_STAGES), fair, stages, room, staging.buffers

    if max(map(capacity, options)) < _MIN_STAGES:
        options = [_without_loads(staging) for staging in options]
    fitting = [(capacity(staging), staging) for staging in options]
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
