"""The ways in which an epilogue's matrices can pass through shared memory."""

import math
from functools import lru_cache
from itertools import accumulate

from qgemm.errors import PlanError, SpecError
from qgemm.frontend.ir import WHOLE, Columns, Output, output_name, shift
from qgemm.frontend.problem import Form
from qgemm.frontend.scales import BLOCKS
from qgemm.frontend.storage import ALIGNMENT, Order, Storage
from qgemm.planner.blueprint import STRIP_ROWS, Box, Port, Staging, Step
from qgemm.values import round_up

_FRAGMENT_COLUMNS = 8  # the four threads of a row hold this many together
_STEPS = (128, 64, 32, 16)
_MAX_PITCH = 128
_MAX_BOX_LINES = 256
_SLOT_ALIGNMENT = 256  # so that a warpgroup's slots end on the longest swizzle period


def column_run(columns: Columns, form: Form, span: int) -> int:
    """How many columns of a segment stay side by side in memory, of those that go with `span`."""
    blocks = [block // 2 for block in columns.folds if block != WHOLE]
    if blocks and WHOLE in columns.folds:
        blocks.append(columns.per_segment(form.grain))
    return math.gcd(columns.per_segment(span), *blocks)


def legal_steps(form: Form) -> list[int]:
    """The sub-tile widths at which every value of the epilogue is whole fragments, side by side."""
    steps = [
        step
        for step in _STEPS
        if all(
            _FRAGMENT_COLUMNS <= columns.per_segment(step) == column_run(columns, form, step)
            for columns in form.program.widths
        )
    ]
    if not steps:
        raise SpecError(
            "the epilogue's splits are too fine for a kernel: each half of a block needs a "
            "multiple of 8 columns after any further split, and the narrowest value needs at "
            "least a sixteenth of the accumulator's width"
        )
    return steps


def _only_quantizes(form: Form) -> bool:
    return all(output.quantized for output in form.program.outputs)


def quantizing_step(form: Form, output: Output) -> int:
    """The accumulator columns that `ql.quantize` takes at a time: along a row, whole blocks."""
    assert output.quantized is not None
    least, columns = legal_steps(form)[-1], output.columns
    if output.quantized.axis == 0:
        return least
    block = BLOCKS[output.quantized.quantizer.kind][1]
    step = max(least, shift(block, len(columns.folds) - columns.exponent))
    if straddles(form, columns, step) or any(
        c.per_segment(step) != column_run(c, form, step) for c in form.program.widths
    ):
        raise SpecError(
            f"ql.quantize needs each half of a split to be whole blocks of {block} columns"
        )
    return step


@lru_cache(maxsize=4096)
def stagings(form: Form, tile_n: int) -> list[Staging]:
    """The stagings for a tile, the roomiest first."""
    legal = legal_steps(form)
    multiple = max(
        [legal[-1], *(quantizing_step(form, o) for o in form.program.outputs if o.quantized)]
    )
    if tile_n % multiple:
        raise PlanError(f"this epilogue needs a tile whose n is a multiple of {multiple}")
    widths = [width for width in legal if width <= tile_n]
    if any(columns.folds for columns in form.program.widths):
        # A step must not run past the end of a half, since TMA cannot clip it there.
        widths = [width for width in widths if tile_n % width == 0]
        widths = [width for width in widths if width <= form.grain] or widths
    # Past a full line of 16-bit values, a wider step only costs registers.
    narrowest = min(form.program.widths, key=lambda columns: columns.per_segment(_STEPS[0]))
    widths = [width for width in widths if narrowest.per_segment(width) <= 64] or widths[-1:]
    return [staging for widest in widths for staging in _stagings(form, tile_n, widest)]


def _stagings(form: Form, tile_n: int, widest: int) -> list[Staging]:
    """Narrower steps finish a tile that the widest does not divide."""
    steps, offset = [], 0
    for width in (width for width in _STEPS if width <= widest):
        while offset + width <= tile_n:
            steps.append(Step(offset, width, *_ports(form, width)))
            offset += width
    sizes = _slot_bytes(steps[0].loads), _slot_bytes(steps[0].stores)
    return [Staging(tuple(steps), slots, *sizes) for slots in (2, 1)]


@lru_cache(maxsize=1024)
def _ports(form: Form, step: int) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    loads = [
        _port(form, form.storage[name], node.columns, step)
        for name, node in form.program.arguments.items()
        if node.op == "tile" and node.columns and not _only_quantizes(form)
    ]
    stores = [
        _port(form, form.storage[output_name(position)], output.columns, step, mirrored)
        for position, output in enumerate(form.program.outputs)
        if output.is_matrix
        for mirrored in ((False, True) if form.symmetric else (False,))
    ]
    if form.scatter:
        stores = [port._replace(transport="threads") for port in stores]
    # An input that TMA cannot load is read straight into registers.
    loads = [port for port in loads if port.transport == "tma"]
    return _pack(loads), _pack(stores)


def _port(
    form: Form, storage: Storage, columns: Columns, step: int, mirrored: bool = False
) -> Port:
    width, size = columns.per_segment(step), storage.element_bytes
    order: Order = "col" if (storage.order == "col") != mirrored else "row"
    if order == "row":
        box = Box(order, min(width, _MAX_PITCH // size), STRIP_ROWS, size)
    else:
        box = Box(order, STRIP_ROWS, min(width, _MAX_BOX_LINES), size)
    by_tma = (
        storage.aligned
        and box.pitch >= ALIGNMENT
        and not (form.ragged_rows and order == "col")
        and not straddles(form, columns, step)
    )
    boxes = width // box.columns
    return Port(storage.name, columns, box, boxes, "tma" if by_tma else "threads", mirrored)


def straddles(form: Form, columns: Columns, step: int) -> bool:
    """Whether a step can run past the end of one half of a matrix, into the next."""
    return WHOLE in columns.folds and step > form.grain


def _pack(ports: list[Port]) -> tuple[Port, ...]:
    """Lays ports out in a slot. With the widest first, each starts on its swizzle's period."""
    ordered = sorted(ports, key=lambda port: -port.box.pitch)
    offsets = accumulate((port.nbytes for port in ordered), initial=0)
    return tuple(port._replace(offset=at) for port, at in zip(ordered, offsets, strict=False))


def _slot_bytes(ports: tuple[Port, ...]) -> int:
    alignment = max([_SLOT_ALIGNMENT, *(8 * port.box.pitch for port in ports)])
    return round_up(sum(port.nbytes for port in ports), alignment)
