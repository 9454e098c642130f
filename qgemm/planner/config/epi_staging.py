"""The ways in which an epilogue's matrices can pass through shared memory."""

import math
from functools import lru_cache
from itertools import accumulate

from qgemm.errors import PlanError, SpecError
from qgemm.frontend.ir.program import WHOLE, Columns, Output, output_name, shift
from qgemm.frontend.storage import ALIGNMENT, Order, Storage
from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.kept import check_tile_holds_blocks
from qgemm.planner.config.kernel import STRIP_ROWS, Box, EpiStaging, EpiTile, EpiTransfer
from qgemm.values import round_up

_FRAGMENT_COLUMNS = 8  # the four threads of a row hold this many together
_STEPS = (128, 64, 32, 16)
_MAX_PITCH = 128
_MAX_BOX_LINES = 256
_BUFFER_ALIGNMENT = 256  # so that a warpgroup's buffers end on the longest swizzle period

Orders = tuple[Order, ...]  # of the matrices that TMA may store


def column_run(columns: Columns, desc: GemmDesc, span: int) -> int:
    """How many columns of a segment stay side by side in memory, of those that go with `span`."""
    blocks = [block // 2 for block in columns.folds if block != WHOLE]
    if blocks and WHOLE in columns.folds:
        blocks.append(columns.per_segment(desc.grain))
    return math.gcd(columns.per_segment(span), *blocks)


def legal_steps(desc: GemmDesc) -> list[int]:
    """The sub-tile widths at which every value of the epilogue is whole fragments, side by side."""
    steps = [
        step
        for step in _STEPS
        if all(
            _FRAGMENT_COLUMNS <= columns.per_segment(step) == column_run(columns, desc, step)
            for columns in desc.program.widths
        )
    ]
    if not steps:
        raise SpecError(
            "the epilogue's splits are too fine for a kernel: each half of a block needs a "
            "multiple of 8 columns after any further split, and the narrowest value needs at "
            "least a sixteenth of the accumulator's width"
        )
    return steps


def _only_quantizes(desc: GemmDesc) -> bool:
    return all(output.quantized for output in desc.program.outputs)


def quantizing_step(desc: GemmDesc, output: Output) -> int:
    """The accumulator columns that `ql.quantize` takes at a time: along a row, whole blocks."""
    assert output.quantized is not None
    least, columns = legal_steps(desc)[-1], output.columns
    if output.quantized.axis == 0:
        return least
    block = output.quantized.quantizer.kind.block
    step = max(least, shift(block, len(columns.folds) - columns.exponent))
    if straddles(desc, columns, step) or any(
        c.per_segment(step) != column_run(c, desc, step) for c in desc.program.widths
    ):
        raise SpecError(
            f"ql.quantize needs each half of a split to be whole blocks of {block} columns"
        )
    return step


def stagings(desc: GemmDesc, tile_m: int, tile_n: int) -> list[EpiStaging]:
    """The stagings for a tile, the roomiest first."""
    # Half of a strip may belong to the next tile. TMA can leave that out only of a row-major box.
    orders: Orders = ("row", "col") if tile_m % STRIP_ROWS == 0 else ("row",)
    return _every_staging(desc, tile_n, orders * (tile_m >= STRIP_ROWS))


@lru_cache(maxsize=4096)
def _every_staging(desc: GemmDesc, tile_n: int, by_tma: Orders) -> list[EpiStaging]:
    legal = legal_steps(desc)
    multiple = max(
        [legal[-1], *(quantizing_step(desc, o) for o in desc.program.outputs if o.quantized)]
    )
    if tile_n % multiple:
        raise PlanError(f"this epilogue needs a tile whose n is a multiple of {multiple}")
    check_tile_holds_blocks(desc.program, tile_n)
    widths = [width for width in legal if width <= tile_n]
    if any(columns.folds for columns in desc.program.widths):
        # A sub-tile must not run past the end of a half, since TMA cannot clip it there.
        widths = [width for width in widths if tile_n % width == 0]
        widths = [width for width in widths if width <= desc.grain] or widths
    # Past a full line of 16-bit values, a wider sub-tile only costs registers.
    narrowest = min(desc.program.widths, key=lambda columns: columns.per_segment(_STEPS[0]))
    widths = [width for width in widths if narrowest.per_segment(width) <= 64] or widths[-1:]
    return [staging for widest in widths for staging in _stagings(desc, tile_n, widest, by_tma)]


def _stagings(desc: GemmDesc, tile_n: int, widest: int, by_tma: Orders) -> list[EpiStaging]:
    """Narrower sub-tiles finish a tile that the widest does not divide."""
    steps, offset = [], 0
    for width in (width for width in _STEPS if width <= widest):
        while offset + width <= tile_n:
            steps.append(EpiTile(offset, width, *_transfers(desc, width, by_tma)))
            offset += width
    sizes = _buffer_bytes(steps[0].loads), _buffer_bytes(steps[0].stores)
    return [EpiStaging(tuple(steps), buffers, *sizes) for buffers in (2, 1)]


@lru_cache(maxsize=1024)
def _transfers(
    desc: GemmDesc, step: int, by_tma: Orders
) -> tuple[tuple[EpiTransfer, ...], tuple[EpiTransfer, ...]]:
    loads = [
        _transfer(desc, desc.storage[name], node.columns, step)
        for name, node in desc.program.arguments.items()
        if node.op == "tile" and node.columns and not _only_quantizes(desc)
    ]
    stores = [
        _transfer(desc, desc.storage[output_name(position)], output.columns, step, mirrored)
        for position, output in enumerate(desc.program.outputs)
        if output.is_matrix
        for mirrored in ((False, True) if desc.symmetric else (False,))
    ]
    stores = [
        x if x.box.order in by_tma and not desc.scatter else x._replace(transport="threads")
        for x in stores
    ]
    if "col" not in by_tma:  # a strip can start on any eighth row, and TMA needs 16 bytes
        loads = [x for x in loads if x.box.order == "row" or x.box.element_bytes > 1]
    # An input that TMA cannot load is read straight into registers.
    loads = [transfer for transfer in loads if transfer.transport == "tma"]
    return _pack(loads), _pack(stores)


def _transfer(
    desc: GemmDesc, storage: Storage, columns: Columns, step: int, mirrored: bool = False
) -> EpiTransfer:
    width, size = columns.per_segment(step), storage.element_bytes
    order: Order = "col" if (storage.order == "col") != mirrored else "row"
    if order == "row":
        box = Box(order, min(width, _MAX_PITCH // size), STRIP_ROWS, size)
    else:
        box = Box(order, STRIP_ROWS, min(width, _MAX_BOX_LINES), size)
    by_tma = (
        storage.aligned
        and box.pitch >= ALIGNMENT
        and not (desc.ragged_rows and order == "col")
        and not straddles(desc, columns, step)
    )
    boxes = width // box.columns
    return EpiTransfer(storage.name, columns, box, boxes, "tma" if by_tma else "threads", mirrored)


def straddles(desc: GemmDesc, columns: Columns, step: int) -> bool:
    """Whether a sub-tile can run past the end of one half of a matrix, into the next."""
    return WHOLE in columns.folds and step > desc.grain


def _pack(transfers: list[EpiTransfer]) -> tuple[EpiTransfer, ...]:
    """Lays them out in a buffer. With the widest first, each starts on its swizzle's period."""
    ordered = sorted(transfers, key=lambda transfer: -transfer.box.pitch)
    offsets = accumulate((transfer.nbytes for transfer in ordered), initial=0)
    return tuple(
        transfer._replace(offset=at) for transfer, at in zip(ordered, offsets, strict=False)
    )


def _buffer_bytes(transfers: tuple[EpiTransfer, ...]) -> int:
    alignment = max([_BUFFER_ALIGNMENT, *(8 * transfer.box.pitch for transfer in transfers)])
    return round_up(sum(transfer.nbytes for transfer in transfers), alignment)
