"""Which loaders ask for stages no faster than the tensor cores can take them.

If every SM asks for all of its stages at once, its first arrives behind the later ones of other
SMs. Pacing starts a mainloop about 0.4 us sooner. It has been timed only on Hopper.
"""

from qgemm.planner.config.kernel import Candidate, KernelConfig, OperandLoad

_SUMS_A_CYCLE = 32  # that WGMMA takes through one line of K, in any format
_SHARE = 0.97  # of a stage's time: any more than all of it would hold the tensor cores back
_LOOP_CYCLES, _BOX_CYCLES = 270, 50  # that a paced loader needs for a stage, and for each box


def is_paced(config: KernelConfig, load: OperandLoad) -> bool:
    """A loader that barely keeps up is slow enough, and has no time to read the clock."""
    (m, n, _), has_own_warp = config.tile, config.role["loader"].warps > 1
    has_time = m * n / _SUMS_A_CYCLE >= _LOOP_CYCLES + load.boxes // load.sharers * _BOX_CYCLES
    is_timed = config.arch == "sm90" and not config.dequantizes_in_registers
    return is_timed and has_own_warp and has_time


def load_interval(candidate: Candidate) -> int:
    """The cycles from one stage's loads to the next's, or 0 if neither loader is paced."""
    config = candidate.config
    if not any(is_paced(config, load) for load in config.loads):
        return 0
    return int(_SHARE * candidate.rows * config.tile[1] / _SUMS_A_CYCLE)
