"""RTX Blackwell's kernel: the shared skeleton around a warp-MMA mainloop."""

from functools import partial

from qgemm.backends.common.skeleton import PersistentKernel, run_roles
from qgemm.backends.sm120.mainloop import AccumulatingMainloop, PromotingMainloop
from qgemm.planner.config.kernel import KernelConfig


def build(config: KernelConfig) -> PersistentKernel:
    mainloop = PromotingMainloop if config.desc.arithmetic.promotes else AccumulatingMainloop
    return PersistentKernel(config, partial(run_roles, mainloop=mainloop))
