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
    """Only kernels that L2 can slow. FP8 in blocks took up to 6% longer when it was placed."""
    desc, is_alone = config.desc, config.cluster_size == 1 and config.scheduler == "static"
    is_plain = not (desc.varlen or desc.arithmetic.promotes or config.dequantizes_in_registers)
    is_plain &= all(load.by == "tma" for load in config.loads)
    return config.arch == "sm90" and config.splits and is_alone and is_plain


def is_placed(config: KernelConfig, sizes: Any) -> Any:
    """From a launch's sizes, on the host and on the device alike."""
    if not can_place(config):
        return False
    all_split = (sizes.whole_tiles == 0) & sizes.is_one_wave & (sizes.clusters == PLACED_SMS)
    is_long = sizes.k // sizes.pitch >= LEAST_STAGES * config.tile[2]
    return all_split & is_long & (sizes.m > config.tile[0])
