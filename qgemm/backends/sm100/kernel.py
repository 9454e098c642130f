"""Data-centre Blackwell's kernel: the shared roles and an issuer, with TMEM allocated for them."""

from functools import partial

from cutlass import cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import when
from qgemm.backends.common.scheduler.warp import TileScheduler
from qgemm.backends.common.skeleton import PersistentKernel, run_roles
from qgemm.backends.sm100 import launch_control, tcgen05
from qgemm.backends.sm100.issuer import Issuer
from qgemm.backends.sm100.mainloop import DequantMainloop, DrainingMainloop
from qgemm.planner.arch.sm100 import COLUMNS
from qgemm.planner.config.kernel import KernelConfig


def build(config: KernelConfig) -> PersistentKernel:
    return PersistentKernel(config, _run)


def _run(context: Context, scheduler: TileScheduler) -> None:
    config, slot = context.config, context.memory.address("tensor memory address")
    # A CTA has its SM to itself, so it takes all of TMEM. A pair's addresses then agree.
    size = COLUMNS, 1 + config.paired
    owns = context.warp_within("issuer") == 0
    with when(owns):  # after the cluster's barrier, so the peer CTA has started too
        tcgen05.allocate(slot, *size)
    _sync(config)
    (tmem,) = ptx.load_shared(slot, 4)

    ids = launch_control.CancelledIds if config.scheduler == "clc" else None
    mainloop = DequantMainloop if config.dequantizes_in_registers else DrainingMainloop
    run_roles(
        context,
        scheduler,
        partial(mainloop, tmem=tmem),
        issuer=lambda context: Issuer(context, tmem).run(),
        scheduler=partial(scheduler.run, source=ids),
    )

    _sync(config)
    with when(owns):
        tcgen05.free(ptx.load_shared(slot, 4)[0], *size)


def _sync(config: KernelConfig) -> None:
    """Waits for every thread that can touch this CTA's TMEM, or signal its barriers."""
    tcgen05.fence("before")
    if config.cluster_size > 1:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()
    tcgen05.fence("after")
