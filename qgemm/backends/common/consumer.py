"""The consumer warps: for each tile, an architecture's mainloop and then the epilogue."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cutlass import cute

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context, Crew
from qgemm.backends.common.epilogue.driver import Epilogue
from qgemm.backends.common.flow import Cell, either, when
from qgemm.backends.common.partial_sums import begin_part, gather_parts
from qgemm.backends.common.pipelines import Turns
from qgemm.backends.common.work import Work
from qgemm.planner.blueprint import STRIP_ROWS


class Mainloop:
    """One warp's part of a tile's product. How stages become sums is the architecture's affair."""

    def __init__(self, context: Context, crew: Crew) -> None:
        self.context, self.crew = context, crew
        self.cursor = context.stages.cursor(producer=False)

    @property
    def strips(self) -> Sequence[Any]:
        """The first row of each of this warp's strips, within the tile."""
        crew, count = self.crew, self.context.blueprint.strips
        return [crew.first_row + (crew.warp + i * crew.warps) * STRIP_ROWS for i in range(count)]

    def multiply(self, work: Work, issued: Callable[[], None]) -> Accumulator:
        """Consumes the work's stages, and calls `issued` once the tensor cores have them all."""
        raise NotImplementedError

    def pass_over(self, work: Work) -> None:
        """In place of `multiply`, where this crew's rows lie outside the result."""
        self.context.stages.pass_over(self.cursor, work.k_tiles(self.context.arguments))

    def as_strips(self, sums: Accumulator) -> Accumulator:
        """What `multiply` gave, as the epilogue reads it."""
        return sums


MainloopType = Callable[[Context, Crew], Mainloop]


def consume(context: Context, mainloop_type: MainloopType) -> None:
    blueprint, arguments, crew = context.blueprint, context.arguments, Crew(context)
    mainloop = mainloop_type(context, crew)
    epilogue, turns = Epilogue(context, mainloop.strips), Turns(blueprint, crew.number)
    has_strip = blueprint.crew_rows >= crew.warps * STRIP_ROWS or (
        mainloop.strips[0] < blueprint.tile[0]
    )

    def finish(work: Work, sums: Accumulator) -> None:
        strips = mainloop.as_strips(sums)
        with when(has_strip):
            if blueprint.splits:  # only now is it known which part will need the inputs
                with when(work.parts > 1):
                    epilogue.prepare(work)
            epilogue.run(work, strips)

    def compute(work: Work) -> None:
        with when(has_strip & (work.parts == 1)):
            epilogue.prepare(work)
        turns.wait()
        if blueprint.splits:
            begin_part(context, crew, work)
        sums = mainloop.multiply(work, turns.hand_over)
        with when(not blueprint.splits or gather_parts(context, crew, work, sums)):
            finish(work, sums)

    def sit_out(work: Work) -> None:
        turns.wait()
        mainloop.pass_over(work)
        turns.hand_over()

    def take(work: Work) -> None:
        row = work.row + crew.first_row
        needed = (row < work.rows(arguments)) & (work.column < arguments.sizes.n)
        if context.form.symmetric:
            needed &= work.column < row + blueprint.crew_rows
        either(needed, partial(compute, work), partial(sit_out, work))

    cute.arch.griddepcontrol_wait()
    waiting = Cell(crew.number) if blueprint.teams > 1 else None  # teams take alternate tiles
    for work in context.mailbox.tiles():
        if waiting is None:
            take(work)
        else:
            skip = partial(mainloop.cursor.skip, work.k_tiles(arguments))
            either(waiting.value == 0, partial(take, work), skip)
            waiting.value ^= 1
    epilogue.finish()
