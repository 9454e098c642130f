"""The GPUs that the planner knows. Blackwell's figures are from NVIDIA's data sheets."""

from dataclasses import dataclass, replace

from qgemm.errors import PlanError
from qgemm.values import suggestion


@dataclass(frozen=True)
class Target:
    name: str
    arch: str
    chip: str  # what a kernel is compiled for
    sms: int
    smem_bytes: int  # for one CTA
    l2_bytes: int
    hbm_bytes_per_us: float  # as a large copy measures it; for Blackwell, 0.9 of the peak
    cycles_per_us: float  # the boost clock
    flops_per_cycle: int  # of one SM, on 16-bit operands
    unthrottled_gain: int = 1  # GeForce halves fp32 sums, except those that are block-scaled


_H100 = Target("h100", "sm90", "sm_90a", 132, 232_448, 50 << 20, 3.0e6, 1980.0, 4096)
_B200 = Target("b200", "sm100", "sm_100a", 148, 232_448, 126 << 20, 7.2e6, 1860.0, 8192)
TARGETS = {
    target.name: target
    for target in (
        _H100,
        replace(_H100, name="h200", l2_bytes=60 << 20, hbm_bytes_per_us=4.3e6),
        _B200,
        replace(_B200, name="b300", chip="sm_103a"),
        Target("rtx5090", "sm120", "sm_120a", 170, 101_376, 96 << 20, 1.61e6, 2407.0, 512, 2),
        Target("rtxpro6000", "sm120", "sm_120a", 188, 101_376, 128 << 20, 1.61e6, 2617.0, 1024),
        Target("spark", "sm120", "sm_121a", 48, 101_376, 24 << 20, 0.246e6, 2540.0, 1024),
    )
}


def find_target(name: object) -> Target:
    key = name.lower() if isinstance(name, str) else None
    if key in TARGETS:
        return TARGETS[key]
    raise PlanError(
        f"target is {name!r}; it needs to be one of {', '.join(TARGETS)}{suggestion(name, TARGETS)}"
    )
