"""Which launches keep neighbouring tiles in one GPC, where their requests to L2 merge.

A GPU that is idle deals a grid out to its GPCs in a known order. One that is still running the
previous kernel gives each CTA whichever SM falls free. So a *placed* launch numbers its clusters by
that order, and releases its dependents only as it ends, since the next product is likely to be as
large. Any other order of the hardware's costs only time.
"""

from typing import Any

import numpy as np

from qgemm.planner.config.kernel import KernelConfig
from qgemm.planner.target import Target

GPC_SMS = 16  # on Hopper, but for one small GPC; some have two more
_KNOWN_GPU = "sm90", 132  # the architecture and the SMs of those whose order was probed
_SHORT_EPILOGUE_TILE = 128 * 80  # elements that are stored before the next grid can start
_LEAST_READERS = 2  # of an average line
_STRIPE = 4


def least_placed_bytes(config: KernelConfig) -> float:
    """From L2. A shorter launch gains more by an early release. 1e8 takes about 10 us."""
    down, across = config.cluster
    if down == 1 < across and config.cluster_k == 1 and releases_before_epilogue(config):
        return 5e7  # all of its B merges, but only if it is placed
    return 1.6e8 if config.cluster_size > 1 else 1e8


def is_placed(target: Target, sms: int, least_bytes: Any, l2_bytes: Any, hbm_bytes: Any) -> Any:
    """For numbers or arrays of them."""
    is_known = (target.arch, target.sms) == _KNOWN_GPU and sms == target.sms
    return is_known & (l2_bytes >= np.maximum(least_bytes, _LEAST_READERS * hbm_bytes))


def releases_before_epilogue(config: KernelConfig) -> bool:
    """Launching the next grid hides a last epilogue, but then an SM may be late to fall free.

    That disorders all later clusters, which costs most where B or both operands must merge.
    """
    is_short = config.desc.only_rounds and config.tile[0] * config.tile[1] <= _SHORT_EPILOGUE_TILE
    return config.arch == "sm90" and (config.cluster_size == config.cluster[0] or is_short)


def stripe_width(config: KernelConfig) -> int:
    """Multicast requests never merge. Where those are B's, a GPC's clusters should share A."""
    only_shares_b = config.cluster[0] > 1 and config.cluster[1] == 1
    walks_rectangle = not config.desc.symmetric
    return _STRIPE if config.arch == "sm90" and only_shares_b and walks_rectangle else 1
