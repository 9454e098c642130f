"""Which launches give the tiles of each part of K to one GPC.

Only requests for a line from one GPC merge on their way to L2. The hardware deals CTAs out to the
GPCs in turn, so with many parts of a few tiles, hardly any two CTAs of a GPC would want the same
line. Such a launch has a CTA for every SM, and each claims the work that belongs to its SM.
"""

from typing import Any

from qgemm.planner.config.kernel import KernelConfig

PLACED_SMS, GPC_SMS = 132, 16  # of the GPUs whose numbering of SMs is known
LEAST_STAGES = 40  # of a part, to repay the claim


def can_place(config: KernelConfig) -> bool:
    is_alone = config.cluster_size == 1 and config.scheduler == "static"
    by_tma = all(load.by == "tma" for load in config.loads) and not config.dequantizes_in_registers
    return (
        config.arch == "sm90" and config.splits and is_alone and by_tma and not config.desc.varlen
    )


def is_placed(config: KernelConfig, sizes: Any) -> Any:
    """From a launch's sizes, on the host and on the device alike."""
    if not can_place(config):
        return False
    all_split = (sizes.whole_tiles == 0) & sizes.is_one_wave & (sizes.clusters == PLACED_SMS)
    is_long = sizes.k // sizes.pitch >= LEAST_STAGES * config.tile[2]
    return all_split & is_long & (sizes.m > config.tile[0])
