"""Which epilogues are one loop over a warp's sub-tiles. That compiles in about 60% of the time."""

from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.footprint import footprint
from qgemm.planner.config.kernel import EpiStaging

_FEWEST_TURNS = 3
_LEAST_TURN_CYCLES = 300  # issue slots, beside which the loop's own are few
_OVERESTIMATE = 4  # registers, that ptxas can be relied on to save


def rolls(desc: GemmDesc, staging: EpiStaging, sums: int, free_registers: int) -> bool:
    """A thread holds so many `sums`. Refilling staged inputs from a loop cost up to 11%."""
    program, first, last = desc.program, staging.epi_tiles[0], staging.epi_tiles[-1]
    if program.kept or staging.load_buffer_bytes or any(x.quantized for x in program.outputs):
        return False
    moved, cost = first.width // 2, footprint(program)
    is_long = not cost.is_light and cost.cycles * moved >= _LEAST_TURN_CYCLES
    repeats = first.width == last.width and sums >= _FEWEST_TURNS * moved
    return is_long and repeats and moved <= free_registers + _OVERESTIMATE
