"""The persistent, warp-specialised kernel: its launch, and which warp does what.

An architecture supplies the consumers' `Mainloop`, and the duties of any roles of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from cutlass import cute
from cutlass import pipeline as dsl_pipeline

from qgemm.backends.common import tma
from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.consumer.cluster_split import initialise_cluster_barriers
from qgemm.backends.common.consumer.warps import MainloopType, consume
from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl.flow import either, when
from qgemm.backends.common.dsl.naming import name_kernel
from qgemm.backends.common.epilogue.finalize import launch_finalizers
from qgemm.backends.common.epilogue.inputs import initialise_input_barriers
from qgemm.backends.common.epilogue.row_exchange import initialise_row_barriers
from qgemm.backends.common.producer.async_loader import load_asynchronously
from qgemm.backends.common.producer.dequant_loader import load_and_dequantize
from qgemm.backends.common.producer.tma_loader import load_by_tma
from qgemm.backends.common.producer.unowned import zero_unowned_rows
from qgemm.backends.common.scheduler.warp import TileScheduler
from qgemm.planner.config.kernel import KernelConfig, Role
from qgemm.planner.config.roles import COPIERS

Duty = Callable[[Context], None]


class PersistentKernel:
    def __init__(
        self, config: KernelConfig, body: Callable[[Context, TileScheduler], None]
    ) -> None:
        """Every warp runs `body`, once the barriers are ready."""
        self.config, self.body = config, body

    @cute.jit(preprocess=False)
    def __call__(self, values: Any, table: Any, stream: Any) -> None:
        self._launch(values, table, stream)

    def _launch(self, values: Any, table: Any, stream: Any) -> None:
        config = self.config
        arguments = Arguments(config, values, table)
        maps = [setup.kind.encode(setup, arguments) for setup in tma.tensor_map_configs(config)]
        name_kernel(PersistentKernel.qgemm, config.kernel_name)
        self.qgemm(values, table, maps).launch(
            grid=(arguments.sizes.clusters * config.cluster_size, 1, 1),
            block=(config.threads, 1, 1),
            cluster=(config.cluster_size, 1, 1) if config.cluster_size > 1 else None,
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )
        launch_finalizers(config, values, table, stream)

    @cute.kernel(preprocess=False)
    def qgemm(self, values: Any, table: Any, maps: Any) -> None:
        context = Context(Arguments(self.config, values, table), maps)
        scheduler = TileScheduler(context)
        _start(context, scheduler)
        self.body(context, scheduler)
        context.timeline.close()


def _start(context: Context, scheduler: TileScheduler) -> None:
    """With PDL, all before a role's `griddepcontrol_wait` overlaps the previous kernel."""
    with when(context.arguments.sizes.placed == 0):  # otherwise the consumers do it
        cute.arch.griddepcontrol_launch_dependents()
    with when(context.warp_within("consumer") == 0):
        for tensor_map in context.maps.values():
            tensor_map.prefetch_descriptor()
    initialise_input_barriers(context)
    initialise_cluster_barriers(context)
    initialise_row_barriers(context)
    cluster = (context.config.cluster_size, 1)
    dsl_pipeline.pipeline_init_arrive(cluster, is_relaxed=True)
    scheduler.locate_first_tile()
    dsl_pipeline.pipeline_init_wait(cluster)
    context.timeline.end_setup()


def run_roles(
    context: Context, tile_scheduler: TileScheduler, mainloop: MainloopType, **own_duties: Duty
) -> None:
    roles = context.config.role
    helpers = [roles[name] for name in (*COPIERS, "spare") if name in roles]
    duties: dict[str, Duty] = {
        "loader": partial(load_by_tma, first_tile=tile_scheduler.first_tile),
        "scheduler": tile_scheduler.run,
        **{helper.name: partial(_help, role=helper) for helper in helpers[:1]},
        "widener": load_and_dequantize,
        "consumer": partial(consume, mainloop_type=mainloop),
        **own_duties,
    }
    by_warpgroup = groupby(roles.values(), key=lambda role: role.first_warp // 4)
    _branch(context, [list(group) for _, group in by_warpgroup], duties)


def _branch(context: Context, groups: Sequence[list[Role]], duties: Mapping[str, Duty]) -> None:
    """`setmaxnreg` takes effect only in the arms of one if-else."""
    *others, last = groups
    run_last = partial(_run_warpgroups, context, last, duties)
    if others:
        rest = partial(_branch, context, others, duties)
        either(context.warp >= last[0].first_warp, run_last, rest)
    else:
        run_last()


def _run_warpgroups(context: Context, roles: list[Role], duties: Mapping[str, Duty]) -> None:
    # Every warp of a warpgroup must do this, or the kernel hangs.
    if roles[0].registers > context.config.launch_registers:
        cute.arch.setmaxregister_increase(roles[0].registers)
    else:
        cute.arch.setmaxregister_decrease(roles[0].registers)
    for role in roles:
        if role.name in duties:
            with when(len(roles) == 1 or context.has_role(role.name)):
                duties[role.name](context)


def _help(context: Context, role: Role) -> None:
    if role.name in COPIERS:
        load_asynchronously(context, role)
    zero_unowned_rows(context, role)
