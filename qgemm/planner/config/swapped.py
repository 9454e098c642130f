"""What the architectures' swapped tiles share: the products that they take, and their stages."""

from contextlib import suppress

from qgemm.errors import PlanError
from qgemm.lowering.problem import GemmDesc
from qgemm.lowering.prologue import blocks_along_k
from qgemm.planner.config.epi_staging import stagings
from qgemm.planner.config.kernel import (
    K_BLOCK_BYTES,
    LINE_BYTES,
    STRIP_ROWS,
    TileConfig,
    needs_no_strips,
)
from qgemm.planner.config.loads import StageLoads, line_depth
from qgemm.planner.config.smem import ENOUGH_STAGES, MAX_STAGES
from qgemm.planner.config.split_k import SUM_BYTES
from qgemm.values import ceil_div

_LARGEST_STAGE = 2**21  # multiply-adds, where a stage is deepened to give narrow weights long lines
_DEEPEST_STAGE = 256  # elements, all of whose fragments are in registers at once
_MOST_FETCHED_BLOCKS = 16
_LEAST_REDUCED_SHARE = 32  # columns: each share leaves a partial result for the second kernel
_STAGES_BESIDE_L1 = 163 << 10  # bytes: L1 has what shared memory leaves of 256 KiB


def swapped_depth(
    desc: GemmDesc, tiling: TileConfig, strips: int, largest: int = _LARGEST_STAGE
) -> int:
    """A stage's extent along K, where each warp has so many strips of B."""
    (m, n), arithmetic = tiling.tile, desc.arithmetic.swapped
    if desc.symmetric or desc.varlen == "k":
        raise PlanError("a swapped tile takes neither symmetric=True nor varlen='k'")
    if "shared memory" in (arithmetic.a.decode_at, arithmetic.b.decode_at):
        raise PlanError(
            "a swapped tile dequantises only a 4-bit or 8-bit b, and runs a prologue only on b's "
            "integers, without block scales"
        )
    narrow, depth = arithmetic.dequantizes("b"), line_depth(desc)
    if narrow and arithmetic.promotes and arithmetic.arch != "sm90":
        raise PlanError(
            f"on {arithmetic.arch}, a swapped tile that dequantises b takes no blocks of 128 scales"
        )
    if narrow and not arithmetic.promotes and desc.storage["a"].order == "row":
        deepest = min(8 * LINE_BYTES // arithmetic.b.bits, max(largest // (m * n), depth))
        depth = 1 << deepest.bit_length() - 1
    while depth > line_depth(desc) and _is_too_deep(desc, strips, depth):
        depth //= 2
    if depth * arithmetic.b.bits < 8 * K_BLOCK_BYTES:
        raise PlanError(f"this tile would load b in lines of under {K_BLOCK_BYTES} bytes")
    return depth


def fetched_blocks(desc: GemmDesc, strips: int, depth: int) -> int:
    """The entries of its prologue's `Blocks` that a thread loads for a stage of B."""
    program = desc.arithmetic.b.program
    steps = blocks_along_k(program, "b").values() if program else ()
    return sum(2 * strips * ceil_div(depth, step) for step in steps)


def _is_too_deep(desc: GemmDesc, strips: int, depth: int) -> bool:
    return depth > _DEEPEST_STAGE or fetched_blocks(desc, strips, depth) > _MOST_FETCHED_BLOCKS


def column_shares(desc: GemmDesc, tiling: TileConfig, warps: int) -> int:
    """One warp has all the rows of a short tile, and alone takes microseconds to finish them."""
    (m, n), outputs = tiling.tile, desc.program.outputs
    spans_tile = any(x.k or (x.quantized and x.quantized.axis == 0) for x in outputs)
    if m > STRIP_ROWS or needs_no_strips(desc, tiling) or spans_tile or desc.program.keeps_rows:
        return 1
    least = _LEAST_REDUCED_SHARE if any(x.axis == 1 for x in outputs) else 1
    for shares in (8, 4, 2):
        if shares <= warps and n // shares >= least:
            with suppress(PlanError):
                if stagings(desc, m, n // shares):
                    return shares
    return 1


def transposing_bytes(n: int) -> int:
    """That each epilogue warp needs, to take eight rows at a time."""
    return 8 * n * SUM_BYTES


def useful_stages(desc: GemmDesc, loads: StageLoads) -> int:
    """Threads that fetch B's MX or NVFP4 scales need L1 to keep a line for each column."""
    if desc.arithmetic.swapped.b.scale_at != "registers" or "scales" in loads.routes.tma:
        return MAX_STAGES
    return stages_beside_l1(loads)


def stages_beside_l1(loads: StageLoads) -> int:
    return min(max(_STAGES_BESIDE_L1 // sum(loads.stage_bytes.values()), ENOUGH_STAGES), MAX_STAGES)
