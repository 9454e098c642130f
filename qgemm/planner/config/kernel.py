"""The part of a plan that a kernel is built from. It holds no sizes, and keys the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from qgemm.frontend.formats.scales import TILE_COLUMNS, TILE_ROWS
from qgemm.frontend.ir.program import Columns
from qgemm.frontend.storage import ALIGNMENT, Order
from qgemm.lowering.problem import GemmDesc
from qgemm.values import ceil_div, round_up

T = TypeVar("T")

WARP = 32
STRIP_ROWS = 16  # of the accumulator, that one warp holds at a time
WARPGROUP_ROWS = 4 * STRIP_ROWS
BARRIER_BYTES = 8
SCALE_BYTES = 4
DEQUANT_CHUNK = 32  # elements that one thread dequantises at a time
LINE_BYTES = 128  # of a K tile, and of the widest swizzle
SWIZZLE_PERIOD = 8 * LINE_BYTES
K_BLOCK_BYTES = 32  # of a line, that one tensor-core instruction multiplies
K_BLOCKS = LINE_BYTES // K_BLOCK_BYTES
BLOCK_DEPTH = K_BLOCK_BYTES // 2  # the 16-bit elements of such a block
SCALE_TILE_BYTES = TILE_ROWS * TILE_COLUMNS
_FEW_SUMS = 32  # of a thread, which can then load those of four parts of K at once
_BESIDE_PROMOTED_SUMS = 40  # registers, for the scales and the loop

CLUSTER_SUMS, CLUSTER_BARRIERS = "cluster sums", "cluster barriers"  # regions of a cluster's split

SWAPPED = "swapped"  # as a schedule's name, it stands for either schedule with swapped operands
SCHEDULES = ("cooperative", "pingpong", SWAPPED)
GRID_SCHEDULERS = ("one_tile", "clc")  # which launch a cluster for every work id
CLAIMING_SCHEDULERS = ("dynamic", "clc")  # whose clusters claim their tiles at run time
SCHEDULERS = ("static", "dynamic", *GRID_SCHEDULERS)


class Layout(NamedTuple):
    """How the consumer warps lie over a tile."""

    pingpong: bool  # two groups of them take tiles in turn; otherwise all share each tile
    swap_ab: bool = False  # the tensor cores compute the transposed product

    @property
    def schedule(self) -> str:
        """As pins and stored plans name it."""
        return SWAPPED if self.swap_ab else "pingpong" if self.pingpong else "cooperative"

    @property
    def pingpong_groups(self) -> int:
        return 1 + self.pingpong

    def __str__(self) -> str:
        return self.schedule + " pingpong" * (self.pingpong and self.swap_ab)


COOPERATIVE, PINGPONG = Layout(pingpong=False), Layout(pingpong=True)


class TileConfig(NamedTuple):
    """The independent decisions from which the rest of a `KernelConfig` follows."""

    tile: tuple[int, int]
    cluster: tuple[int, int]
    layout: Layout
    scheduler: str
    stages: int | None = None  # None: as many as fit
    splits: bool = False  # whether clusters can share a tile's K, through global memory
    cluster_k: int = 1  # the CTAs of a cluster that share each tile's K

    @staticmethod
    def from_lists(fields: Sequence[Any]) -> "TileConfig":
        """As JSON gives one back."""
        tile, cluster, layout, *rest = fields
        return TileConfig(tuple(tile), tuple(cluster), Layout(*layout), *rest)

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1] * self.cluster_k

    @property
    def divides_k(self) -> bool:
        """Whether a CTA may sum only a part of its tile's K, in either way."""
        return self.splits or self.cluster_k > 1

    @property
    def scheduled_ctas(self) -> int:
        """That one scheduler warp serves. Where tiles are not claimed, each CTA finds its own."""
        return self.cluster_size if self.scheduler in CLAIMING_SCHEDULERS else 1

    def __str__(self) -> str:
        stages = f", {self.stages} stages" if self.stages else ""
        shape = "{}x{} {}, cluster {}x{}".format(*self.tile, self.layout, *self.cluster)
        shape += f"x{self.cluster_k}" * (self.cluster_k > 1)
        return shape + stages + ", can split K" * self.splits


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
        """A line's bytes, and from 32 to 128 the width of the swizzle."""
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


class OperandLoad(NamedTuple):
    """How one operand's stage is filled: `boxes` boxes, one after another."""

    name: str
    k_major: bool
    extent: int  # along M or N
    box: Box
    boxes: int
    sharers: int  # the CTAs that each load a share and multicast it
    by: Literal["tma", "gather", "dequant"]
    layers: int = 1  # of boxes along K, where a K-major stage is deeper than a line
    padded_bits: int = 0  # of packed elements whose runs of 16 are each padded to 16 bytes
    edge_lines: int = 0  # of the small boxes that load a tile at the edge; 0 if it loads whole
    segments: int = 1  # stretches of the tile that each meet an edge, as the halves of B do
    overlap: int = 0  # lines that load twice, where the sharers cannot divide the extent evenly
    looks_ahead: bool = True  # whether threads that dequantise it have registers for a second stage

    @property
    def edge_key(self) -> str:
        """The name of those boxes' tensor map."""
        return f"{self.name} edge"

    @property
    def trimmed_key(self) -> str:
        """The name of its tensor map, if it is among a kernel's `trimmed_loads`."""
        return f"{self.name} {self.extent}"

    @property
    def stage_bytes(self) -> int:
        return self.boxes * self.box.nbytes - self.overlap * self.box.pitch

    @property
    def depth(self) -> int:
        """A stage's extent along K, in the elements of its box."""
        return self.stage_bytes // self.extent // self.box.element_bytes

    @property
    def loaded_bytes(self) -> int:
        """Those of a stage that come from global memory."""
        return self.stage_bytes * (self.padded_bits or 8) // 8

    @property
    def arriving_bytes(self) -> int:
        """Those that a whole tile's barrier expects."""
        return self.loaded_bytes + self.overlap * self.box.pitch


class ScaleLoad(NamedTuple):
    """One operand's scales in a stage: an fp32 entry for every `run` rows or columns."""

    name: str
    entries: int
    run: int
    by: Literal["copy", "consumers"] = "copy"  # the consumers load theirs straight to registers

    @property
    def stage_bytes(self) -> int:
        return round_up(self.entries * SCALE_BYTES, ALIGNMENT) * (self.by == "copy")


class MicroscaleLoad(NamedTuple):
    """One operand's MX or NVFP4 scales in a stage: tiles of the blocked layout, K fastest."""

    name: str
    extent: int
    k_tiles: int
    by: Literal["tma", "copy"]
    boxes: int = 1  # that TMA loads: one for each half of a folded tile

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.extent, TILE_ROWS)

    @property
    def stage_bytes(self) -> int:
        return self.row_tiles * self.k_tiles * SCALE_TILE_BYTES


class EpiTransfer(NamedTuple):
    """How one matrix passes through a warp's epilogue buffer, a sub-tile at a time."""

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
        return f"{self.name} {self.box.order} {self.box.length}x{self.box.lines}"

    @property
    def top_half(self) -> "EpiTransfer":
        """Of a row-major one: its first eight rows."""
        return self._replace(box=self.box._replace(lines=STRIP_ROWS // 2))


class EpiTile(NamedTuple):
    """A sub-tile: `width` columns of a strip of the accumulator, and the matrices it moves."""

    offset: int
    width: int
    loads: tuple[EpiTransfer, ...]
    stores: tuple[EpiTransfer, ...]


class EpiStaging(NamedTuple):
    """Each consumer warp's two sets of buffers: one for `Tile` inputs, one for outputs."""

    epi_tiles: tuple[EpiTile, ...]  # the widest first
    buffers: int
    load_buffer_bytes: int
    store_buffer_bytes: int


class Arrivals(NamedTuple):
    """The arrival counts of a pipeline's barriers."""

    full: int
    empty: int


class PipelineConfig(NamedTuple):
    """Stages that pass from producing roles to consuming ones, through two barriers each."""

    name: str
    stages: int
    producers: tuple[str, ...]
    consumers: tuple[str, ...]
    arrivals: Arrivals


def work_fields(desc: GemmDesc, splits: bool) -> tuple[str, ...]:
    """The words of a message from the scheduler."""
    group = ("start", "length") if desc.varlen else ()
    part = ("first_k_tile", "part_k_tiles", "slot", "part", "parts") if splits else ()
    return ("batch", "row", "column", *group, *part)


def needs_no_strips(desc: GemmDesc, tiling: TileConfig) -> bool:
    """Whether the sums are only rounded. A cluster shares out a lone strip by its columns."""
    return desc.only_rounds and (tiling.cluster_k == 1 or tiling.tile[0] > STRIP_ROWS)


def stores_transposed(desc: GemmDesc, tiling: TileConfig) -> bool:
    """Whether a swapped tile's sums go to the output buffers without becoming strips."""
    is_on_hopper = desc.arithmetic.arch == "sm90"
    return is_on_hopper and tiling.layout.swap_ab and needs_no_strips(desc, tiling)


@dataclass(frozen=True)
class KernelConfig:
    arch: str
    chip: str
    desc: GemmDesc
    tiling: TileConfig
    tile: tuple[int, int, int]  # of one CTA
    roles: tuple[Role, ...]
    mma_group_warps: int  # consumer warps that go through a tile together
    launch_registers: int
    registers_needed: int  # by a consumer thread, as estimated
    mma_columns: int  # of one instruction
    smem_reads: int  # the bytes that multiplying one stage takes
    loads: tuple[OperandLoad, OperandLoad]
    scale_loads: tuple[ScaleLoad, ...]
    microscale_loads: tuple[MicroscaleLoad, ...]
    pipelines: tuple[PipelineConfig, ...]
    staging: EpiStaging
    regions: tuple[Region, ...]
    tmem: tuple[Region, ...]  # counted in columns
    column_shares: int = 1  # the warps that divide the columns of a tile that is one strip tall
    trimmed_loads: tuple[OperandLoad, ...] = ()  # of A, for each lesser height that it serves
    extra_stages: int = 0  # over the output slots, in a launch that gives no CTA a second tile
    spared_slots: int = 0  # output slots that a stage displaced, so the rest take more rounds
    rolls_epilogue: bool = False  # into one loop over a warp's sub-tiles
    profiled: bool = False  # whether it records a timeline

    def __hash__(self) -> int:
        return hash((self.chip, self.desc, self.tiling))

    @cached_property
    def role(self) -> dict[str, Role]:
        return {role.name: role for role in self.roles}

    @cached_property
    def pipeline(self) -> dict[str, PipelineConfig]:
        return {pipeline.name: pipeline for pipeline in self.pipelines}

    @cached_property
    def region(self) -> dict[str, Region]:
        return {region.name: region for region in (*self.regions, *self.tmem)}

    @cached_property
    def trims(self) -> dict[int, OperandLoad]:
        """The rows that a launch may take off every tile, and how A then loads."""
        full = self.loads[0]
        return {full.extent - load.extent: load for load in (full, *self.trimmed_loads)}

    @property
    def has_half_strips(self) -> bool:
        """Whether a tile may end halfway down a strip."""
        return any((self.tile[0] - trim) % STRIP_ROWS for trim in self.trims)

    @property
    def burst(self) -> int:
        """Stages of B that load together: HBM is faster if a row's lines are asked for at once.

        That idles some stages, which a placed launch or a multicast B cannot spare.
        """
        if self.loads[1].sharers > 1:
            return 1
        return 4 if self.stages >= 12 else 2 if self.stages >= 8 else 1

    @property
    def kernel_name(self) -> str:
        return "{} {} {}x{}".format(self.arch, self.desc.epilogue_name, *self.tiling.tile)

    @property
    def cluster(self) -> tuple[int, int]:
        return self.tiling.cluster

    @property
    def scheduler(self) -> str:
        return self.tiling.scheduler

    @property
    def stages(self) -> int:
        return self.pipeline["stage"].stages

    @property
    def splits(self) -> bool:
        return self.tiling.splits

    @property
    def swap_ab(self) -> bool:
        return self.tiling.layout.swap_ab

    def in_mma_order(self, of_a_and_b: Sequence[T]) -> Sequence[T]:
        """First that of the operand which gives the instruction its rows."""
        return of_a_and_b[::-1] if self.swap_ab else of_a_and_b

    @property
    def dequantizes_in_registers(self) -> bool:
        """Whether B is staged as narrow as it is stored."""
        return self.swap_ab and self.desc.arithmetic.swapped.b.decode_at == "registers"

    @property
    def decodes_repacked(self) -> bool:
        """Four bits in the fragments' order, to 16, on Hopper. The next three need that."""
        arithmetic = self.desc.arithmetic
        repacked = arithmetic.b.element.run > 1 and not arithmetic.promotes
        return self.arch == "sm90" and self.dequantizes_in_registers and repacked

    @property
    def uses_warp_mma(self) -> bool:
        """In place of WGMMA. At 16 rows the two tie, unless the weights take one FMA."""
        most_rows = 16 if self.desc.is_int4_by_bf16 else 8
        return self.decodes_repacked and self.tile[0] <= most_rows and self.loads[0].k_major

    @property
    def decodes_in_one_fma(self) -> bool:
        return self.uses_warp_mma and self.desc.is_int4_by_bf16

    @property
    def decodes_across_stages(self) -> bool:
        """Whether a stage is decoded while the last one is multiplied, which holds both."""
        return self.decodes_repacked and self.tile[0] > 128 and self.stages > 2

    @property
    def waits_a_stage_ahead(self) -> bool:
        """When it promotes on Hopper. A third warpgroup fills the gaps, and would lose 2% by it."""
        promotes = self.arch == "sm90" and self.desc.arithmetic.promotes
        return promotes and not self.dequantizes_in_registers and self.role["consumer"].warps == 8

    @property
    def double_buffers_sums(self) -> bool:
        """Whether one instruction covers a warpgroup's tile, whose sums fit in registers thrice."""
        sums = self.tile[0] * self.tile[1] // (WARP * self.tile_warps)
        fits = 3 * sums + _BESIDE_PROMOTED_SUMS <= self.role["consumer"].registers
        return self.waits_a_stage_ahead and 2 * sums == self.mma_columns and fits

    @property
    def copied_scales(self) -> tuple[ScaleLoad, ...]:
        """Those in blocks of 128 that come with each stage."""
        return tuple(load for load in self.scale_loads if load.by == "copy")

    @property
    def stores_transposed(self) -> bool:
        return stores_transposed(self.desc, self.tiling)

    @property
    def paired(self) -> bool:
        """Whether two CTAs, one above the other, take part in each instruction."""
        return self.tiling.tile[0] > self.tile[0]

    @property
    def smem_bytes(self) -> int:
        return self.regions[-1].offset + self.regions[-1].nbytes

    @property
    def threads(self) -> int:
        return WARP * sum(role.warps for role in self.roles)

    @property
    def cluster_size(self) -> int:
        return self.tiling.cluster_size

    @property
    def cluster_k(self) -> int:
        return self.tiling.cluster_k

    @property
    def span_n(self) -> int:
        """The columns that one cluster computes at a time."""
        return self.tile[1] * self.cluster[1]

    @property
    def pingpong_groups(self) -> int:
        """The sets of consumer warps that take tiles in turn."""
        return self.tiling.layout.pingpong_groups

    @property
    def tile_warps(self) -> int:
        """The consumer warps that share one tile."""
        return self.role["consumer"].warps // self.pingpong_groups

    @property
    def epilogue_warps(self) -> int:
        """Those of them that have a strip of rows, or a share of one."""
        return min(self.tile_warps, ceil_div(self.tile[0], STRIP_ROWS)) * self.column_shares

    @property
    def epilogue_width(self) -> int:
        """The epilogue takes each share for a tile of its own."""
        return self.tile[1] // self.column_shares

    @property
    def output_slots(self) -> int:
        """Of one tile. Each holds a warp's output buffers, or a swapped tile's transposed strip."""
        return self.epilogue_warps - self.spared_slots

    @property
    def output_bytes(self) -> int:
        """Of one slot."""
        return self.region["output slots"].nbytes // (self.pingpong_groups * self.output_slots)

    @property
    def mma_groups(self) -> int:
        """How many share the rows of one tile."""
        return self.tile_warps // self.mma_group_warps

    @property
    def mma_group_rows(self) -> int:
        return self.tile[0] // self.mma_groups

    @property
    def reduce_group_warps(self) -> int:
        """The warps that finish their rows of a split tile together, since they trade values."""
        return self.mma_group_warps if self.swap_ab or "block maxima" in self.region else 1

    @property
    def reduce_groups(self) -> int:
        """How many share one tile."""
        return self.mma_groups * self.mma_group_warps // self.reduce_group_warps

    @property
    def portions(self) -> int:
        """Into which a reduce group divides its rows, so that other parts of K add up each."""
        if self.cluster_k > 1 and self.stores_transposed:
            return min(self.cluster_k, ceil_div(self.tile[0], STRIP_ROWS))
        is_large = self.tile[0] * self.tile[1] > _FEW_SUMS * WARP * self.tile_warps
        divides = self.swap_ab and is_large and "block maxima" not in self.region
        return self.epilogue_warps if divides else 1

    @property
    def strips(self) -> int:
        """How many a warp takes through the epilogue."""
        return ceil_div(self.mma_group_rows, STRIP_ROWS * self.mma_group_warps)


class Candidate(NamedTuple):
    """A kernel, with one of its trims."""

    config: KernelConfig
    trim: int = 0

    @property
    def rows(self) -> int:
        """Of one CTA's tile."""
        return self.config.tile[0] - self.trim

    @property
    def loads(self) -> tuple[OperandLoad, OperandLoad]:
        return self.config.trims[self.trim], self.config.loads[1]

    @property
    def tiling(self) -> TileConfig:
        m, n = self.config.tiling.tile
        return self.config.tiling._replace(tile=(m - self.trim, n))
