"""The GPUs that the planner knows."""

from dataclasses import dataclass, replace

from qgemm.errors import PlanError
from qgemm.values import suggestion


@dataclass(frozen=True)
class Target:
    name: str
    arch: str
    sms: int
    smem_bytes: int  # for one CTA
    l2_bytes: int
    hbm_bytes_per_us: float  # as a large copy measures it
    cycles_per_us: float  # the boost clock
    flops_per_cycle: int  # of one SM, on 16-bit operands


_H100 = Target("h100", "sm90", 132, 232_448, 50 << 20, 3.0e6, 1980.0, 4096)
TARGETS = {
    "h100": _H100,
    "h200": replace(_H100, name="h200", l2_bytes=60 << 20, hbm_bytes_per_us=4.3e6),
}
_WITHOUT_BACKEND = {
    "b200": "sm100",
    "b300": "sm100",
    "rtx5090": "sm120",
    "rtxpro6000": "sm120",
    "spark": "sm120",
}


def find_target(name: object) -> Target:
    key = name.lower() if isinstance(name, str) else None
    if key in TARGETS:
        return TARGETS[key]
    choices = " or ".join(TARGETS)
    if key in _WITHOUT_BACKEND:
        raise PlanError(
            f"target {name!r} needs the {_WITHOUT_BACKEND[key]} backend, which is not built yet; "
            f"use {choices}"
        )
    raise PlanError(f"target is {name!r}; it needs to be {choices}{suggestion(name, TARGETS)}")
