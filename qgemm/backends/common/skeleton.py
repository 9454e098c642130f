"""The persistent, warp-specialised kernel: its launch, and which warp does what.

An architecture supplies the consumers' `Mainloop`, and the duties of any roles of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from cutlass import cute, pipeline

from qgemm.backends.common import tma
from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.async_loader import load_asynchronously
from qgemm.backends.common.consumer import MainloopType, consume
from qgemm.backends.common.context import Context
from qgemm.backends.common.epilogue.fold import launch_folds
from qgemm.backends.common.epilogue.inputs import initialise_input_barriers
from qgemm.backends.common.flow import either, when
from qgemm.backends.common.naming import name_kernel
from qgemm.backends.common.scheduler import schedule
from qgemm.backends.common.tma_loader import load_by_tma
from qgemm.backends.common.unowned import zero_unowned_rows
from qgemm.backends.common.widening_loader import load_and_widen
from qgemm.planner.blueprint import Blueprint, Role
from qgemm.planner.roles import COPIERS

Duty = Callable[[Context], None]


class Kernel:
    def __init__(self, blueprint: Blueprint, body: Duty) -> None:
        """Every warp runs `body`, once the barriers are ready."""
        self.blueprint, self.body = blueprint, body

    @cute.jit(preprocess=False)
    def __call__(self, values: Any, table: Any, stream: Any) -> None:
        self._launch(values, table, stream)

    def _launch(self, values: Any, table: Any, stream: Any) -> None:
        blueprint = self.blueprint
        arguments = Arguments(blueprint, values, table)
        maps = [route.kind.encode(route, arguments) for route in tma.routes(blueprint)]
        name_kernel(Kernel.qgemm, blueprint.kernel_name)
        self.qgemm(values, table, maps).launch(
            grid=(arguments.sizes.clusters * blueprint.cluster_size, 1, 1),
            block=(blueprint.threads, 1, 1),
            cluster=(blueprint.cluster_size, 1, 1) if blueprint.cluster_size > 1 else None,
            smem=blueprint.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )
        launch_folds(blueprint, values, table, stream)

    @cute.kernel(preprocess=False)
    def qgemm(self, values: Any, table: Any, maps: Any) -> None:
        context = Context(Arguments(self.blueprint, values, table), maps)
        _start(context)
        self.body(context)


def _start(context: Context) -> None:
    """Everything before a role's `griddepcontrol_wait` overlaps the end of the previous kernel."""
    cute.arch.griddepcontrol_launch_dependents()
    with when(context.warp == 1):
        for tensor_map in context.maps.values():
            tensor_map.prefetch_descriptor()
    initialise_input_barriers(context)
    pipeline.pipeline_init_arrive(context.blueprint.cluster, is_relaxed=True)
    pipeline.pipeline_init_wait(context.blueprint.cluster)


def run_roles(context: Context, mainloop: MainloopType, **own_duties: Duty) -> None:
    roles = context.blueprint.role
    helper = next(roles[name] for name in (*COPIERS, "spare") if name in roles)
    duties: dict[str, Duty] = {
        "loader": load_by_tma,
        "scheduler": schedule,
        helper.name: partial(_help, role=helper),
        "widener": load_and_widen,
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
    if roles[0].registers > context.blueprint.launch_registers:
        cute.arch.setmaxregister_increase(roles[0].registers)
    else:
        cute.arch.setmaxregister_decrease(roles[0].registers)
    for role in roles:
        if role.name in duties:
            within = context.warp_within(role.name)
            with when(len(roles) == 1 or (within >= 0) & (within < role.warps)):
                duties[role.name](context)


def _help(context: Context, role: Role) -> None:
    if role.name in COPIERS:
        load_asynchronously(context, role)
    zero_unowned_rows(context, role)
