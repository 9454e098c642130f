"""What every role of a CTA works with."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Int32, cute

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.pipelines import MainloopPipeline, Pipeline, SchedulerPipeline
from qgemm.backends.common.smem import SharedMemory, cluster_coordinates, uniform
from qgemm.backends.common.timeline import Timeline
from qgemm.backends.common.tma import tensor_map_configs
from qgemm.planner.config.kernel import WARP, OperandLoad
from qgemm.planner.config.timeline import PREVIOUS_KERNEL

_FIRST_GROUP_BARRIER = 3  # after those of the CTA and of the ping-pong turns


class Context:
    def __init__(self, arguments: Arguments, encoded_maps: Sequence[Any]) -> None:
        self.arguments, self.config, self.desc = arguments, arguments.config, arguments.desc
        self.warp = uniform(cute.arch.warp_idx())
        self.timeline = Timeline(arguments, self.warp)
        self.memory = SharedMemory(self.config)
        self.stages = MainloopPipeline(arguments, self.memory, self.timeline)
        self.work_tiles = SchedulerPipeline(arguments, self.memory, self.timeline)
        self.pipelines = {
            pipeline.name: Pipeline(pipeline, self.memory, self.timeline)
            for pipeline in self.config.pipelines
            if pipeline.name not in ("stage", "mailbox")
        }
        self.maps = {
            setup.key: setup.kind(setup, encoded, arguments)
            for setup, encoded in zip(tensor_map_configs(self.config), encoded_maps, strict=True)
        }

    def wait_for_previous_kernel(self) -> None:
        with self.timeline.span(PREVIOUS_KERNEL):
            cute.arch.griddepcontrol_wait()

    def epilogue_warp(self) -> Any:
        """This consumer warp's number among those that have epilogue buffers."""
        config, warp = self.config, self.warp_within("consumer")
        if config.pingpong_groups == 1 or config.epilogue_warps == config.tile_warps:
            return warp
        return warp // config.tile_warps * config.epilogue_warps + warp % config.tile_warps

    def output_slots(self, mma_group: Any) -> Any:
        """The address of the output buffers that the warps of a swapped tile share."""
        each = self.config.output_slots * self.config.output_bytes
        return self.memory.address("output slots") + mma_group * each

    def warp_within(self, role: str) -> Any:
        return self.warp - self.config.role[role].first_warp

    def has_role(self, role: str) -> Any:
        within = self.warp_within(role)
        return (within >= 0) & (within < self.config.role[role].warps)

    def stage_address(self, load: OperandLoad, stage: Any) -> Any:
        first, config = self.memory.address(f"{load.name} stages"), self.config
        if config.extra_stages and load.name == "b":  # they follow A's extra ones
            first += self.arguments.extra_stages * config.loads[0].stage_bytes
        return first + stage * load.stage_bytes

    def first_line(self, load: OperandLoad) -> Any:
        """Within the tile, of those that this CTA stages: in a pair, each has half of B."""
        halved = self.config.paired and load.name == "b"
        return cluster_coordinates(self.config)[0] * load.extent if halved else 0


class MmaGroup:
    """The consumer warps that go through a tile together, as one of them sees it."""

    def __init__(self, context: Context) -> None:
        config, warp = context.config, context.warp_within("consumer")
        self.warps, alone = config.mma_group_warps, config.mma_groups * config.pingpong_groups == 1
        self.warp = warp if alone else warp & (self.warps - 1)
        self.number = 0 if alone else warp >> (self.warps.bit_length() - 1)
        self.place = self.number if config.mma_groups > 1 else 0  # within its ping-pong group
        self.first_row = self.place * config.mma_group_rows

    def sync(self) -> None:
        cute.arch.barrier(
            barrier_id=_FIRST_GROUP_BARRIER + self.number, number_of_threads=self.warps * WARP
        )

    def any(self, condition: Any) -> Any:
        """Synchronises, and tells every thread whether the condition holds for one of them."""
        text = f"bar.red.or.pred $0, $1, {self.warps * WARP}, $2;"
        barrier = Int32(_FIRST_GROUP_BARRIER + self.number)
        return ptx.assemble(text, [Boolean], barrier, condition)[0]
