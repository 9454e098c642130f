"""Data-centre Blackwell's kernel: the shared roles and an issuer, round tensor memory."""

from functools import partial

from cutlass import cute

from qgemm.backends.common import ptx
from qgemm.backends.common.context import Context
from qgemm.backends.common.flow import when
from qgemm.backends.common.scheduler import schedule
from qgemm.backends.common.skeleton import Kernel, run_roles
from qgemm.backends.sm100 import launch_control, tcgen05
from qgemm.backends.sm100.issuer import Issuer
from qgemm.backends.sm100.mainloop import DrainingMainloop
from qgemm.backends.sm100.space import COLUMNS
from qgemm.planner.blueprint import Blueprint


def build(blueprint: Blueprint) -> Kernel:
    return Kernel(blueprint, _run)


def _run(context: Context) -> None:
    blueprint, slot = context.blueprint, context.memory.address("tensor memory address")
    # A CTA has its SM to itself. With every column, a pair's addresses are sure to agree.
    size = COLUMNS, 1 + blueprint.paired
    owns = context.warp_within("issuer") == 0
    with when(owns):  # the cluster has met by now, so a peer is there to allocate too
        tcgen05.allocate(slot, *size)
    _meet(blueprint)
    (tensor_memory,) = ptx.load_shared(slot, 4)

    ids = launch_control.CancelledIds if blueprint.scheduler == "clc" else None
    run_roles(
        context,
        partial(DrainingMainloop, tensor_memory=tensor_memory),
        issuer=lambda context: Issuer(context, tensor_memory).run(),
        scheduler=partial(schedule, source=ids),
    )

    _meet(blueprint)
    with when(owns):
        tcgen05.free(ptx.load_shared(slot, 4)[0], *size)


def _meet(blueprint: Blueprint) -> None:
    """Every thread that can touch this CTA's tensor memory, or signal its barriers."""
    tcgen05.fence("before")
    if blueprint.cluster_size > 1:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()
    tcgen05.fence("after")
