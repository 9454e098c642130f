"""What every role of a CTA works with."""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.pipelines import Mailbox, Stages
from qgemm.backends.common.shared import SharedMemory
from qgemm.backends.common.tma import TensorMap, routes


class Context:
    def __init__(self, arguments: Arguments, encoded_maps: Sequence[Any]) -> None:
        self.arguments, self.blueprint, self.form = arguments, arguments.blueprint, arguments.form
        self.warp = Int32(cute.arch.make_warp_uniform(cute.arch.warp_idx()))
        self.memory = SharedMemory(self.blueprint)
        self.stages = Stages(self.blueprint, self.memory)
        self.mailbox = Mailbox(self.blueprint, self.memory)
        self.maps = {
            route.key: TensorMap(route, encoded, arguments)
            for route, encoded in zip(routes(self.blueprint), encoded_maps, strict=True)
        }

    def warp_within(self, role: str) -> Any:
        return self.warp - self.blueprint.role[role].first_warp
