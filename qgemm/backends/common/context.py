"""What every role of a CTA works with."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Int32, cute

from qgemm.backends.common import ptx
from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.pipelines import Barriers, Mailbox, Stages
from qgemm.backends.common.shared import SharedMemory, cluster_coordinates, uniform
from qgemm.backends.common.tma import routes
from qgemm.planner.blueprint import WARP, Feed

_FIRST_CREW_BARRIER = 3  # after those of the CTA and of the ping-pong turns


class Context:
    def __init__(self, arguments: Arguments, encoded_maps: Sequence[Any]) -> None:
        self.arguments, self.blueprint, self.form = arguments, arguments.blueprint, arguments.form
        self.warp = uniform(cute.arch.warp_idx())
        self.memory = SharedMemory(self.blueprint)
        self.stages = Stages(self.blueprint, self.memory)
        self.mailbox = Mailbox(self.blueprint, self.memory)
        self.rings = {
            ring.name: Barriers(ring, self.memory)
            for ring in self.blueprint.rings
            if ring.name not in ("stage", "mailbox")
        }
        self.maps = {
            route.key: route.kind(route, encoded, arguments)
            for route, encoded in zip(routes(self.blueprint), encoded_maps, strict=True)
        }

    def warp_within(self, role: str) -> Any:
        return self.warp - self.blueprint.role[role].first_warp

    def stage_address(self, feed: Feed, stage: Any) -> Any:
        return self.memory.address(f"{feed.name} stages") + stage * feed.stage_bytes

    def first_line(self, feed: Feed) -> Any:
        """Within the tile, of those that this CTA stages: in a pair, each has half of B."""
        halved = self.blueprint.paired and feed.name == "b"
        return cluster_coordinates(self.blueprint)[0] * feed.extent if halved else 0


class Crew:
    """The consumer warps that go through a tile together, as one of them sees it."""

    def __init__(self, context: Context) -> None:
        blueprint, warp = context.blueprint, context.warp_within("consumer")
        self.warps, alone = blueprint.crew_warps, blueprint.crews * blueprint.teams == 1
        self.warp = warp & (self.warps - 1)
        self.number = 0 if alone else warp >> (self.warps.bit_length() - 1)
        self.place = self.number if blueprint.crews > 1 else 0  # within its team
        self.first_row = self.place * blueprint.crew_rows

    def meet(self) -> None:
        cute.arch.barrier(
            barrier_id=_FIRST_CREW_BARRIER + self.number, number_of_threads=self.warps * WARP
        )

    def any(self, condition: Any) -> Any:
        """Meets, and tells every thread whether the condition holds for one of them."""
        text = f"bar.red.or.pred $0, $1, {self.warps * WARP}, $2;"
        return ptx.assemble(text, [Boolean], Int32(_FIRST_CREW_BARRIER + self.number), condition)[0]
