"""RTX Blackwell's kernel: the shared skeleton around a warp-MMA mainloop."""

from functools import partial

from qgemm.backends.common.skeleton import Kernel, run_roles
from qgemm.backends.sm120.mainloop import AccumulatingMainloop, PromotingMainloop
from qgemm.planner.blueprint import Blueprint


def build(blueprint: Blueprint) -> Kernel:
    mainloop = PromotingMainloop if blueprint.form.arithmetic.promotes else AccumulatingMainloop
    return Kernel(blueprint, partial(run_roles, mainloop=mainloop))
