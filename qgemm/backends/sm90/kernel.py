"""Hopper's kernel: the shared skeleton around the WGMMA mainloop."""

from qgemm.backends.common.skeleton import RegisterKernel
from qgemm.backends.sm90.mainloop import WgmmaMainloop
from qgemm.planner.blueprint import Blueprint


def build(blueprint: Blueprint) -> RegisterKernel:
    return RegisterKernel(blueprint, WgmmaMainloop)
