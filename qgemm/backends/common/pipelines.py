"""The pipelines that connect the warp roles: operand stages, work tiles, and ping-pong order."""

from collections.abc import Iterator
from typing import Any

from cutlass import Int32, Int64, cute
from cutlass import pipeline as dsl_pipeline

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, loop, repeat_while, select, when
from qgemm.backends.common.smem import (
    SharedMemory,
    cluster_coordinates,
    k_rank,
    shared_pointer,
    uniform,
)
from qgemm.backends.common.timeline import Timeline
from qgemm.backends.common.work import WorkTile
from qgemm.planner.config.kernel import (
    BARRIER_BYTES,
    WARP,
    Arrivals,
    KernelConfig,
    PipelineConfig,
    work_fields,
)
from qgemm.planner.config.timeline import waiting_for
from qgemm.values import ceil_div

Message = dict[str, Cell]  # the fields of a work tile


def _groups(arrivals: Arrivals) -> dict[str, Any]:
    full, empty = (
        dsl_pipeline.CooperativeGroup(dsl_pipeline.Agent.Thread, count) for count in arrivals
    )
    return {"producer_group": full, "consumer_group": empty}


class PipelineState:
    """One role's stage and phase. A producer starts in the other phase: every stage is free."""

    def __init__(self, stages: Any, producer: bool) -> None:
        self.stages, self.index, self.phase = stages, Cell(Int32(0)), Cell(Int32(int(producer)))

    @property
    def for_dsl(self) -> Any:
        return dsl_pipeline.PipelineState(self.stages, Int32(0), self.index.value, self.phase.value)

    def advance(self) -> None:
        wraps = self.index.value == self.stages - 1
        self.index.value = select(wraps, 0, self.index.value + 1)
        self.phase.value ^= select(wraps, 1, 0)

    def ahead(self, count: Any) -> "PipelineState":
        """By less than a lap."""
        other, position = PipelineState(self.stages, producer=False), self.index.value + count
        wraps = position >= self.stages
        other.index.value = select(wraps, position - self.stages, position)
        other.phase.value = self.phase.value ^ select(wraps, 1, 0)
        return other

    def skip(self, count: Any) -> None:
        position = self.index.value + count
        self.index.value = position % self.stages
        self.phase.value ^= (position // self.stages) & 1


class Pipeline:
    """A pipeline's barriers by address, for roles that signal them in ways of their own."""

    _kind: Any = dsl_pipeline.PipelineAsync

    def __init__(
        self, pipeline: PipelineConfig, memory: SharedMemory, timeline: Timeline, **options: Any
    ) -> None:
        self._name, self._timeline = pipeline.name, timeline
        self.count, self._address = pipeline.stages, memory.address(f"{pipeline.name} barriers")
        self._pipeline = self._kind.create(
            num_stages=pipeline.stages,
            barrier_storage=memory.barriers(f"{pipeline.name} barriers"),
            defer_sync=True,
            **_groups(pipeline.arrivals),
            **options,
        )

    def state(self, producer: bool) -> PipelineState:
        return PipelineState(self.count, producer)

    def full_address(self, index: Any) -> Any:
        return self._address + index * BARRIER_BYTES

    def empty_address(self, index: Any) -> Any:
        return self.full_address(index + self.count)

    def full_barrier(self, state: PipelineState) -> Any:
        return self._pipeline.producer_get_barrier(state.for_dsl)

    def wait_until_free(self, state: PipelineState) -> None:
        with self._timeline.span(waiting_for("free", self._name)):
            self._pipeline.sync_object_empty.wait(state.index.value, state.phase.value)

    def wait_until_full(self, state: PipelineState) -> None:
        with self._timeline.span(waiting_for("full", self._name)):
            self._pipeline.consumer_wait(state.for_dsl)

    def drain(self, state: PipelineState) -> None:
        """A CTA must outlive the releases that its cluster still sends to it."""
        # The DSL's `producer_tail` would also wait for extra stages that are not in use.
        for _ in loop(0, state.stages):
            self.wait_until_free(state)
            state.advance()


class MainloopPipeline(Pipeline):
    """The stages of A and B. One is free once every CTA that shares it has released it."""

    _kind = dsl_pipeline.PipelineTmaAsync

    def __init__(self, arguments: Arguments, memory: SharedMemory, timeline: Timeline) -> None:
        config = arguments.config
        self._in_use = config.stages + arguments.extra_stages
        self._multicasts = config.cluster != (1, 1)
        layout = cute.make_layout((1, *config.cluster, config.cluster_k if self._multicasts else 1))
        # Shuffled, or ptxas would read the slow special register for every release.
        lane = cute.arch.shuffle_sync(cute.arch.lane_idx(), cute.arch.lane_idx())
        lane &= WARP - 1  # which shortens the DSL's signed divisions of it
        options = {"tx_count": 0, "cta_layout_vmnk": layout, "tidx": lane}  # `expect` counts bytes
        pipeline = config.pipeline["stage"]._replace(stages=config.stages + config.extra_stages)
        super().__init__(pipeline, memory, timeline, **options)
        copied = (load.by == "copy" for load in config.microscale_loads)
        self._every_lane_arrives = bool(config.copied_scales) or any(copied)

    def state(self, producer: bool) -> PipelineState:
        return PipelineState(self._in_use, producer)

    def expect(self, state: PipelineState, nbytes: Any) -> None:
        """The loader's arrival, with the bytes that TMA will bring."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.full_barrier(state), nbytes)

    def drain(self, state: PipelineState) -> None:
        if self._multicasts:
            super().drain(state)

    def release(self, index: Any) -> None:
        if self._every_lane_arrives:
            cute.arch.mbarrier_arrive(shared_pointer(Int64, self.empty_address(index), 8))
        self._pipeline.consumer_release(
            dsl_pipeline.PipelineState(self.count, Int32(0), index, Int32(0))
        )

    def pass_over(self, state: PipelineState, count: Any) -> None:
        """Releases stages without reading them."""
        for _ in loop(0, count):
            self.wait_until_full(state)
            cute.arch.sync_warp()
            self.release(state.index.value)
            state.advance()


class SchedulerPipeline(Pipeline):
    """Carries work tiles from a scheduler warp to the other warps of its CTA, or its cluster."""

    def __init__(self, arguments: Arguments, memory: SharedMemory, timeline: Timeline) -> None:
        config, self._arguments = arguments.config, arguments
        self._ctas = config.tiling.scheduled_ctas
        scheduler_rank = Int32(0) if self._ctas > 1 else None
        super().__init__(config.pipeline["mailbox"], memory, timeline, consumer_mask=scheduler_rank)
        self.config, self._messages = config, memory.address("mailbox")
        self._fields = work_fields(config.desc, config.splits)

    def _slot(self, state: PipelineState) -> list[Any]:
        vectors = ceil_div(len(self._fields), 4)
        return [self._messages + 16 * (state.index.value * vectors + i) for i in range(vectors)]

    def post(self, state: PipelineState, work: WorkTile) -> None:
        words = (*(Int32(getattr(work, name)) for name in self._fields), *[Int32(0)] * 3)
        parts = [(at, words[4 * i : 4 * i + 4]) for i, at in enumerate(self._slot(state))]
        barrier, rank = self.full_barrier(state), cute.arch.lane_idx()
        cute.arch.sync_warp()
        with when(rank < self._ctas):
            if self._ctas == 1:
                for address, part in parts:
                    ptx.store_shared(address, 16, part)
                cute.arch.mbarrier_arrive(barrier)
            else:
                cute.arch.mbarrier_arrive_and_expect_tx(barrier, 16 * len(parts), rank)
                for address, part in parts:
                    pointer = shared_pointer(Int32, address, 16)
                    cute.arch.store_async_dsmem(pointer, part, barrier, rank)
        state.advance()

    def blank_message(self) -> Message:
        return {name: Cell(Int32(0)) for name in self._fields}

    def tiles(self, first: Message | None = None) -> Iterator[WorkTile]:
        """Loops over this CTA's tiles. A warp that knows the first does not wait for its post."""
        state, batch = self.state(producer=False), Cell(Int32(0))
        message = first or self.blank_message()
        if first:
            self._take(message, [cell.value for cell in first.values()])
            self._free(state)
        for _ in repeat_while(lambda: batch.value >= 0):
            if not first:
                self._receive(state, message)
            work = WorkTile(**{name: word.value for name, word in message.items()})
            work, batch.value = self._own_part(work), work.batch
            with when(work.batch >= 0):
                yield work
                if first:
                    self._receive(state, message)

    def _receive(self, state: PipelineState, message: Message) -> None:
        self.wait_until_full(state)
        # One lane both reads the slot and frees it, which racecheck can follow.
        reads = cute.arch.lane_idx() == 0
        words = [word for at in self._slot(state) for word in ptx.load_shared(at, 16, reads)]
        self._take(message, words)
        if self._ctas > 1:  # the next message comes through the async proxy
            cute.arch.fence_proxy("async.shared", space="cta")
        self._free(state)

    def _take(self, message: Message, words: list[Any]) -> None:
        """The shuffles also keep the slot from being freed while a lane still waits for it."""
        for cell, word in zip(message.values(), words, strict=False):
            cell.value = uniform(word)

    def _free(self, state: PipelineState) -> None:
        with when(cute.arch.lane_idx() == 0):
            self._pipeline.consumer_release(state.for_dsl)
        state.advance()

    def _own_part(self, work: WorkTile) -> WorkTile:
        """Of a cluster's tile."""
        if self.config.cluster_k > 1:
            work = work.part_of(self._arguments, k_rank(self.config), self.config.cluster_k)
        down, across = cluster_coordinates(self.config)
        row = work.row + down * self._arguments.tile_rows
        return work._replace(row=row, column=work.column + across * self.config.tile[1])


class OrderBarrier:
    """Hands the tensor cores from one ping-pong group to the other, if there are two."""

    def __init__(self, config: KernelConfig, pingpong_group: Any) -> None:
        self._pingpong_group, self._alone = pingpong_group, config.pingpong_groups == 1
        self._threads = config.role["consumer"].warps * WARP
        if not self._alone:
            with when(pingpong_group == 1):
                self.hand_over()

    def wait(self) -> None:
        if not self._alone:
            cute.arch.barrier(barrier_id=1 + self._pingpong_group, number_of_threads=self._threads)

    def hand_over(self) -> None:
        if not self._alone:
            cute.arch.barrier_arrive(
                barrier_id=2 - self._pingpong_group, number_of_threads=self._threads
            )
