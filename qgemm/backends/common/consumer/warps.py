"""The consumer warps: for each tile, an architecture's mainloop and then the epilogue."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cutlass import cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.consumer.split_k import begin_part, reduce_parts
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.dsl.flow import Cell, either, when
from qgemm.backends.common.epilogue.driver import WarpEpilogue
from qgemm.backends.common.pipelines import OrderBarrier
from qgemm.backends.common.work import WorkTile
from qgemm.planner.config.kernel import STRIP_ROWS


class Mainloop:
    """One warp's part of a tile's product. How stages become sums is the architecture's affair."""

    def __init__(self, context: Context, mma_group: MmaGroup) -> None:
        self.context, self.mma_group = context, mma_group
        self.state = context.stages.state(producer=False)

    @property
    def strips(self) -> Sequence[Any]:
        """The first row of each of this warp's strips, within the tile."""
        mma_group, count = self.mma_group, self.context.config.strips
        return [
            mma_group.first_row + (mma_group.warp + i * mma_group.warps) * STRIP_ROWS
            for i in range(count)
        ]

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        """Consumes the work's stages, and calls `issued` once the tensor cores have them all."""
        raise NotImplementedError

    def pass_over(self, work: WorkTile) -> None:
        """In place of `multiply`, where this MMA group's rows lie outside the result."""
        self.context.stages.pass_over(self.state, work.k_tiles(self.context.arguments))

    def as_strips(self, sums: Accumulator) -> Accumulator:
        """What `multiply` gave, as the epilogue reads it."""
        return sums


MainloopType = Callable[[Context, MmaGroup], Mainloop]


def consume(context: Context, mainloop_type: MainloopType) -> None:
    config, arguments, mma_group = context.config, context.arguments, MmaGroup(context)
    mainloop = mainloop_type(context, mma_group)
    epilogue, order_barrier = (
        WarpEpilogue(context, mainloop.strips),
        OrderBarrier(config, mma_group.number),
    )
    has_strip = config.mma_group_rows >= mma_group.warps * STRIP_ROWS or (
        mainloop.strips[0] < config.tile[0]
    )

    def finish(work: WorkTile, sums: Accumulator) -> None:
        strips = mainloop.as_strips(sums)
        with when(has_strip):
            if config.splits:  # only now is it known which part will need the inputs
                with when(work.parts > 1):
                    epilogue.prepare(work)
            epilogue.run(work, strips)

    def compute(work: WorkTile) -> None:
        with when(has_strip & (work.parts == 1)):
            epilogue.prepare(work)
        order_barrier.wait()
        if config.splits:
            begin_part(context, mma_group, work)
        sums = mainloop.multiply(work, order_barrier.hand_over)
        with when(not config.splits or reduce_parts(context, mma_group, work, sums)):
            finish(work, sums)

    def sit_out(work: WorkTile) -> None:
        order_barrier.wait()
        mainloop.pass_over(work)
        order_barrier.hand_over()

    def take(work: WorkTile) -> None:
        row = work.row + mma_group.first_row
        needed = (row < work.rows(arguments)) & (work.column < arguments.sizes.n)
        if context.desc.symmetric:
            needed &= work.column < row + config.mma_group_rows
        either(needed, partial(compute, work), partial(sit_out, work))

    cute.arch.griddepcontrol_wait()
    waiting = Cell(mma_group.number) if config.pingpong_groups > 1 else None  # tiles to skip
    for work in context.work_tiles.tiles():
        if waiting is None:
            take(work)
        else:
            skip = partial(mainloop.state.skip, work.k_tiles(arguments))
            either(waiting.value == 0, partial(take, work), skip)
            waiting.value ^= 1
    epilogue.finish()
