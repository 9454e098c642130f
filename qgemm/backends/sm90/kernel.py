"""Hopper's kernel: the shared skeleton around a WGMMA mainloop."""

from qgemm.backends.common.skeleton import RegisterKernel
from qgemm.backends.sm90.mainloop import AccumulatingMainloop, PromotingMainloop
from qgemm.planner.blueprint import Blueprint


def build(blueprint: Blueprint) -> RegisterKernel:
    promotes = blueprint.form.arithmetic.promotes
    return RegisterKernel(blueprint, PromotingMainloop if promotes else AccumulatingMainloop)
