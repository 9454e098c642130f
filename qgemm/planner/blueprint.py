"""The part of a plan that a kernel is built from. It holds no sizes, so it is the kernel's key."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from qgemm.frontend.ir import Columns
from qgemm.frontend.problem import Form
from qgemm.frontend.storage import ALIGNMENT, Order
from qgemm.values import round_up

WARP = 32
STRIP_ROWS = 16  # of the accumulator, that one warp holds at a time
BARRIER_BYTES = 8
SCALE_BYTES = 4
WIDENED_CHUNK = 32  # elements that one thread widens at a time
WORK_BYTES = 32  # one message from the scheduler

SCHEDULES = ("cooperative", "pingpong")
SCHEDULERS = ("static", "dynamic", "one_tile")


class Choice(NamedTuple):
    """The decisions from which the rest of a blueprint follows."""

    tile: tuple[int, int]
    cluster: tuple[int, int]
    schedule: str
    scheduler: str
    stages: int | None = None  # None: as many as fit

    def __str__(self) -> str:
        stages = f", {self.stages} stages" if self.stages else ""
        return "{}x{} {}, cluster {}x{}".format(*self.tile, self.schedule, *self.cluster) + stages


class Role(NamedTuple):
    name: str
    first_warp: int
    warps: int
    registers: int
    duty: str


class Region(NamedTuple):
    name: str
    offset: int
    nbytes: int


class Box(NamedTuple):
    """A rectangle in shared memory that one TMA instruction moves: `lines` contiguous runs."""

    order: Order
    length: int
    lines: int
    element_bytes: int

    @property
    def pitch(self) -> int:
        """A line's bytes, and from 32 up the width of the swizzle."""
        return self.length * self.element_bytes

    @property
    def nbytes(self) -> int:
        return self.pitch * self.lines

    @property
    def rows(self) -> int:
        return self.lines if self.order == "row" else self.length

    @property
    def columns(self) -> int:
        return self.length if self.order == "row" else self.lines


class Feed(NamedTuple):
    """How one operand's stage is filled: `boxes` boxes, one after another."""

    name: str
    k_major: bool
    extent: int  # along M or N
    box: Box
    boxes: int
    sharers: int  # the CTAs that each load a share and multicast it
    by: Literal["tma", "gather", "widening"]

    @property
    def stage_bytes(self) -> int:
        return self.boxes * self.box.nbytes


class ScaleFeed(NamedTuple):
    """One operand's scales in a stage: an fp32 entry for every `run` rows or columns."""

    name: str
    entries: int
    run: int

    @property
    def stage_bytes(self) -> int:
        return round_up(self.entries * SCALE_BYTES, ALIGNMENT)


class Port(NamedTuple):
    """How one matrix passes through a warp's epilogue slot, a step at a time."""

    name: str
    columns: Columns
    box: Box
    boxes_per_segment: int
    transport: Literal["tma", "threads"]
    mirrored: bool = False
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return self.columns.segments * self.boxes_per_segment * self.box.nbytes

    @property
    def key(self) -> str:
        """The name of its tensor map."""
        return f"{self.name} {self.box.order} {self.box.columns}"


class Step(NamedTuple):
    """A sub-tile: `width` columns of a strip of the accumulator, and the matrices it moves."""

    offset: int
    width: int
    loads: tuple[Port, ...]
    stores: tuple[Port, ...]


class Staging(NamedTuple):
    """Each consumer warp's two rings of slots: one for `Tile` inputs, one for outputs."""

    steps: tuple[Step, ...]  # the widest first
    slots: int
    load_slot_bytes: int
    store_slot_bytes: int


class Arrivals(NamedTuple):
    """The arrival counts of a pipeline's barriers."""

    full: int
    empty: int


@dataclass(frozen=True)
class Blueprint:
    arch: str
    form: Form
    tile: tuple[int, int, int]
    cluster: tuple[int, int]
    schedule: str
    scheduler: str
    stages: int
    roles: tuple[Role, ...]
    launch_registers: int
    registers_needed: int  # by a consumer thread, as estimated
    mma_columns: int  # of one instruction
    feeds: tuple[Feed, Feed]
    scale_feeds: tuple[ScaleFeed, ...]
    stage_arrivals: Arrivals
    mailbox_slots: int
    mailbox_arrivals: Arrivals
    staging: Staging
    regions: tuple[Region, ...]

    @property
    def choice(self) -> Choice:
        return Choice(self.tile[:2], self.cluster, self.schedule, self.scheduler, self.stages)

    @cached_property
    def role(self) -> dict[str, Role]:
        return {role.name: role for role in self.roles}

    @cached_property
    def region(self) -> dict[str, Region]:
        return {region.name: region for region in self.regions}

    @property
    def smem_bytes(self) -> int:
        return self.regions[-1].offset + self.regions[-1].nbytes

    @property
    def threads(self) -> int:
        return WARP * sum(role.warps for role in self.roles)

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns that one cluster computes at a time."""
        return self.tile[0] * self.cluster[0], self.tile[1] * self.cluster[1]

    @property
    def teams(self) -> int:
        """The sets of consumer warps that take tiles in turn."""
        return 2 if self.schedule == "pingpong" else 1

    @property
    def warpgroup_rows(self) -> int:
        return self.tile[0] * self.teams * 4 // self.role["consumer"].warps
