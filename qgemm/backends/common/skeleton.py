"""The persistent, warp-specialised kernel for accumulators that live in registers.

An architecture supplies only its `Mainloop`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from cutlass import cute, pipeline

from qgemm.backends.common import tma
from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.async_loader import load_asynchronously
from qgemm.backends.common.context import Context
from qgemm.backends.common.epilogue.driver import Epilogue
from qgemm.backends.common.epilogue.fold import launch_folds
from qgemm.backends.common.epilogue.fragments import Accumulator
from qgemm.backends.common.epilogue.inputs import initialise_input_barriers
from qgemm.backends.common.flow import Cell, either, when
from qgemm.backends.common.pipelines import Cursor, Turns
from qgemm.backends.common.scheduler import schedule
from qgemm.backends.common.tma_loader import load_by_tma
from qgemm.backends.common.unowned import zero_unowned_rows
from qgemm.backends.common.widening_loader import load_and_widen
from qgemm.backends.common.work import Work
from qgemm.planner.blueprint import Blueprint


class Mainloop(Protocol):
    """One warpgroup's part of a tile's product.

    How it turns stages into an accumulator is its own affair: it may promote partial sums between
    stages, or take an operand through registers.
    """

    strips: Sequence[Any]  # the first row of each of this warp's strips, within the tile

    def __init__(self, context: Context, first_row: Any) -> None: ...

    def multiply(self, cursor: Cursor, k_tiles: Any, issued: Callable[[], None]) -> Accumulator:
        """Consumes `k_tiles` stages, and calls `issued` once the tensor cores have them all."""


class RegisterKernel:
    def __init__(self, blueprint: Blueprint, mainloop: type[Mainloop]) -> None:
        self.blueprint, self.mainloop = blueprint, mainloop

    @cute.jit(preprocess=False)
    def __call__(self, values: Any, table: Any, stream: Any) -> None:
        self._launch(values, table, stream)

    def _launch(self, values: Any, table: Any, stream: Any) -> None:
        blueprint = self.blueprint
        arguments = Arguments(blueprint, values, table)
        maps = [tma.encode(route, arguments) for route in tma.routes(blueprint)]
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
        self._run(Context(Arguments(self.blueprint, values, table), maps))

    def _run(self, context: Context) -> None:
        _start(context)
        roles = self.blueprint.role
        others = partial(_produce, context)
        if "widener" in roles:
            widening = context.warp >= roles["widener"].first_warp
            others = partial(either, widening, partial(_widen, context), others)
        consuming = context.warp >= roles["consumer"].first_warp
        either(consuming, partial(_consume, context, self.mainloop), others)


def _start(context: Context) -> None:
    """Everything before a role's `griddepcontrol_wait` overlaps the end of the previous kernel."""
    cute.arch.griddepcontrol_launch_dependents()
    with when(context.warp == 1):
        for tensor_map in context.maps.values():
            tensor_map.prefetch_descriptor()
    initialise_input_barriers(context)
    pipeline.pipeline_init_arrive(context.blueprint.cluster, is_relaxed=True)
    pipeline.pipeline_init_wait(context.blueprint.cluster)


def _take_registers(context: Context, role: str) -> None:
    """Every warp of a warpgroup must do this, or the kernel hangs."""
    registers = context.blueprint.role[role].registers
    if registers > context.blueprint.launch_registers:
        cute.arch.setmaxregister_increase(registers)
    else:
        cute.arch.setmaxregister_decrease(registers)


def _produce(context: Context) -> None:
    loader, scheduler, helper, *_ = context.blueprint.roles
    _take_registers(context, loader.name)
    with when(context.warp == loader.first_warp):
        load_by_tma(context)
    leads_cluster = cute.arch.block_idx()[0] % context.blueprint.cluster_size == 0
    with when((context.warp == scheduler.first_warp) & leads_cluster):
        schedule(context.arguments, context.mailbox)
    with when(context.warp >= helper.first_warp):
        if helper.name != "spare":
            load_asynchronously(context, helper)
        zero_unowned_rows(context, helper)


def _widen(context: Context) -> None:
    _take_registers(context, "widener")
    load_and_widen(context)


def _consume(context: Context, mainloop_type: type[Mainloop]) -> None:
    blueprint, arguments, stages = context.blueprint, context.arguments, context.stages
    _take_registers(context, "consumer")
    warpgroup = context.warp_within("consumer") >> 2
    first_row = warpgroup * blueprint.warpgroup_rows if blueprint.teams == 1 else 0
    mainloop = mainloop_type(context, first_row)
    epilogue = Epilogue(context, mainloop.strips)
    cursor, turns = stages.cursor(producer=False), Turns(blueprint, warpgroup)

    def compute(work: Work) -> None:
        epilogue.prepare(work)
        turns.wait()
        epilogue.run(work, mainloop.multiply(cursor, work.k_tiles(arguments), turns.hand_over))

    def sit_out(work: Work) -> None:
        turns.wait()
        stages.pass_over(cursor, work.k_tiles(arguments))
        turns.hand_over()

    def take(work: Work) -> None:
        row = work.row + first_row
        needed = (row < work.rows(arguments)) & (work.column < arguments.sizes.n)
        if context.form.symmetric:
            needed &= work.column < row + blueprint.warpgroup_rows
        either(needed, partial(compute, work), partial(sit_out, work))

    cute.arch.griddepcontrol_wait()
    waiting = Cell(warpgroup)  # in ping-pong, the teams take alternate tiles
    for work in context.mailbox.tiles():
        if blueprint.teams == 1:
            take(work)
        else:
            either(
                waiting.value == 0,
                partial(take, work),
                partial(cursor.skip, work.k_tiles(arguments)),
            )
            waiting.value ^= 1
    epilogue.finish()
