"""The consumer warps: for each tile, an architecture's mainloop and then the epilogue."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cutlass import cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.consumer.cluster_split import ClusterFixup
from qgemm.backends.common.consumer.partial_sums import has_portion
from qgemm.backends.common.consumer.split_k import ALL_PORTIONS, begin_part, reduce_parts
from qgemm.backends.common.consumer.transpose import transposed
from qgemm.backends.common.consumer.transposed_store import TransposedStore
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.dsl.flow import Cell, either, when
from qgemm.backends.common.epilogue.driver import WarpEpilogue
from qgemm.backends.common.pipelines import OrderBarrier
from qgemm.backends.common.work import WorkTile
from qgemm.planner.config.kernel import STRIP_ROWS
from qgemm.planner.config.placement import releases_before_epilogue
from qgemm.planner.config.timeline import EPILOGUE, MAINLOOP, SPLIT_K, TRANSPOSE, TURN


class Mainloop:
    """One warp's part of a tile's product. How stages become sums is the architecture's affair."""

    def __init__(self, context: Context, mma_group: MmaGroup) -> None:
        self.context, self.mma_group = context, mma_group
        self.state = context.stages.state(producer=False)

    @property
    def strips(self) -> Sequence[Any]:
        """The first row of each of this warp's strips, within the tile."""
        group, count = self.mma_group, self.context.config.strips
        if self.context.config.column_shares > 1:
            return [0]
        return [group.first_row + (group.warp + i * group.warps) * STRIP_ROWS for i in range(count)]

    def multiply(self, work: WorkTile, issued: Callable[[], None]) -> Accumulator:
        """Consumes the work's stages, and calls `issued` once the tensor cores have them all."""
        raise NotImplementedError

    def pass_over(self, work: WorkTile) -> None:
        """In place of `multiply`, where this MMA group's rows lie outside the result."""
        self.context.stages.pass_over(self.state, work.k_tiles(self.context.arguments))

    @property
    def first_column(self) -> Any:
        """In a swapped tile, of this warp's 16. Any further ones lie a warpgroup's rows apart."""
        raise NotImplementedError


MainloopType = Callable[[Context, MmaGroup], Mainloop]


class _Consumer:
    def __init__(self, context: Context, mainloop_type: MainloopType) -> None:
        self._context, self._config, self._span = context, context.config, context.timeline.span
        self._group = group = MmaGroup(context)
        self._mainloop = mainloop_type(context, group)
        self._epilogue = WarpEpilogue(context, self._mainloop.strips)
        self._order = OrderBarrier(self._config, group.number)
        self._cluster = ClusterFixup(context, group) if self._config.cluster_k > 1 else None
        all_have_strips = self._config.epilogue_warps == self._config.tile_warps
        self._has_strip = all_have_strips or group.warp < self._config.epilogue_warps
        self._finishes = (
            self._has_strip & self._cluster.is_host if self._cluster else self._has_strip
        )

    def run(self) -> None:
        context = self._context
        # Ping-pong groups take alternate tiles.
        waiting = Cell(self._group.number) if self._config.pingpong_groups > 1 else None
        for work in context.work_tiles.tiles():
            if waiting is None:
                self._take(work)
            else:
                skip = partial(self._mainloop.state.skip, work.k_tiles(context.arguments))
                either(waiting.value == 0, partial(self._take, work), skip)
                waiting.value ^= 1
        with when(self._finishes & (waiting is None or waiting.value == 1)):  # it had the last tile
            cute.arch.griddepcontrol_launch_dependents()
        self._epilogue.finish()

    def _take(self, work: WorkTile) -> None:
        needed = work.needs(self._context.arguments, self._group.first_row)
        either(needed, partial(self._compute, work), partial(self._sit_out, work))

    def _sit_out(self, work: WorkTile) -> None:
        self._order.wait()
        self._mainloop.pass_over(work)
        self._order.hand_over()
        if self._cluster:
            self._cluster.leave_stages()
            self._cluster.wait_for_stages()

    def _compute(self, work: WorkTile) -> None:
        context, group, splits = self._context, self._group, self._config.splits
        context.wait_for_previous_kernel()  # as late as can be; after the first tile it is free
        share, exists = self._share_of(work)
        with when(self._finishes & exists & (work.parts == 1)):
            self._epilogue.prepare(share)
        with self._span(TURN):
            self._order.wait()
        if splits:
            begin_part(context, group, work)
        with self._span(MAINLOOP):
            sums = self._mainloop.multiply(work, self._order.hand_over)
        if self._cluster:
            self._cluster.leave_stages()
        with self._span(SPLIT_K):
            whole = self._add_parts(work, sums)
        with when(whole != 0):
            self._finish(work, sums, whole)

    def _add_parts(self, work: WorkTile, sums: Accumulator) -> Any:
        """Returns the portions to finish. Where a cluster adds up strips, `_finish` does that."""
        if self._config.splits:
            return reduce_parts(self._context, self._group, work, sums)
        if self._cluster and self._config.stores_transposed:
            self._cluster.wait_for_stages()
            rows = work.rows(self._context.arguments) - work.row
            return self._cluster.reduce_portions(sums, rows)
        return ALL_PORTIONS

    def _release_early(self) -> None:
        """Before the epilogue, but no sooner: the next grid must find the SMs free."""
        if releases_before_epilogue(self._config):
            with when(self._context.arguments.sizes.is_one_wave):
                cute.arch.griddepcontrol_launch_dependents()

    def _share_of(self, work: WorkTile) -> tuple[WorkTile, Any]:
        """The tile as this warp's epilogue sees it, and whether that lies within the result."""
        if self._config.column_shares == 1:
            return work, True
        column = work.column + self._group.warp * self._config.epilogue_width
        return work._replace(column=column), column < self._context.arguments.sizes.n

    def _finish(self, work: WorkTile, sums: Accumulator, portions: Any) -> None:
        """A warp whose own rows lack some of K still helps to transpose those of the others."""
        context, mainloop, strips = self._context, self._mainloop, sums
        if self._config.stores_transposed:
            with self._span(EPILOGUE):
                self._release_early()
                subs, column = self._epilogue.sub_tiles(work), mainloop.first_column
                return TransposedStore(context, self._group, column, subs).run(sums, portions)
        if self._config.swap_ab:
            with self._span(TRANSPOSE):
                strips = transposed(context, self._group, sums, mainloop.first_column)
        work, exists = self._share_of(work)
        if self._cluster:
            with self._span(SPLIT_K):
                self._cluster.wait_for_stages()
                row = work.row + mainloop.strips[0]
                with when(self._has_strip & exists & (row < work.rows(context.arguments))):
                    self._cluster.reduce(strips)
        has_whole_k = self._config.portions == 1 or has_portion(portions, self._group.warp)
        with when(self._finishes & exists & has_whole_k), self._span(EPILOGUE):
            self._release_early()
            if self._config.splits:  # only now is it known which part will need the inputs
                with when(work.parts > 1):
                    self._epilogue.prepare(work)
            self._epilogue.run(work, strips)


def consume(context: Context, mainloop_type: MainloopType) -> None:
    _Consumer(context, mainloop_type).run()
