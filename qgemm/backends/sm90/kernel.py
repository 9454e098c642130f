"""Hopper's kernel: the shared skeleton around a WGMMA mainloop."""

from functools import partial

from qgemm.backends.common.consumer import MainloopType
from qgemm.backends.common.skeleton import Kernel, run_roles
from qgemm.backends.sm90.mainloop import AccumulatingMainloop, PromotingMainloop, WideningMainloop
from qgemm.planner.blueprint import Blueprint


def _mainloop(blueprint: Blueprint) -> MainloopType:
    if blueprint.form.arithmetic.promotes:
        return PromotingMainloop
    return WideningMainloop if blueprint.widens_in_registers else AccumulatingMainloop


def build(blueprint: Blueprint) -> Kernel:
    return Kernel(blueprint, partial(run_roles, mainloop=_mainloop(blueprint)))
