"""From an output slot to global memory: by TMA, or by the warp's threads where TMA cannot."""

from functools import partial
from typing import Any

from cutlass import cute

from qgemm.backends.common import ptx
from qgemm.backends.common.context import Context
from qgemm.backends.common.epilogue.subtile import SubTile, element_offset
from qgemm.backends.common.flow import either, loop
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.blueprint import STRIP_ROWS, WARP, Port
from qgemm.planner.staging import straddles

_MAX_UNROLL = 4


def destination_rows(sub: SubTile) -> Any:
    """For scatter: lane l holds the destination of the strip's row l % 16, or -1."""
    row = sub.lane & (STRIP_ROWS - 1)
    indices = sub.arguments.tensors["out_index"]
    return indices.load_index(
        sub.work.batch, sub.tensor_row() + row, row < sub.rows_left(), 2**31 - 1
    )


def send(context: Context, sub: SubTile, port: Port, slot: Any, destinations: Any) -> None:
    by_threads = partial(_send_by_threads, sub, port, slot, destinations)
    by_tma = partial(_send_by_tma, context, sub, port, slot)
    if port.transport == "threads":
        by_threads()
    elif context.form.symmetric:  # on the diagonal, threads pick out the lower elements
        either(sub.position + sub.step.width <= sub.row, by_tma, by_threads)
    else:
        by_tma()


def _send_by_tma(context: Context, sub: SubTile, port: Port, slot: Any) -> None:
    for offset, column in sub.boxes(port):
        at = (column, sub.row) if port.mirrored else (sub.row, column)
        context.maps[port.key].store(sub.work, *at, slot + offset)


def _send_by_threads(sub: SubTile, port: Port, slot: Any, destinations: Any) -> None:
    """Neighbouring lanes take neighbouring elements, 16 bytes each where alignment allows."""
    form, box, tensor = sub.arguments.form, port.box, sub.arguments.tensors[port.name]
    vectors = (
        tensor.storage.aligned
        and box.order == "row"
        and box.pitch >= ALIGNMENT
        and not (form.symmetric or straddles(form, port.columns, sub.step.width))
    )
    nbytes = ALIGNMENT if vectors else box.element_bytes
    per_line, count = box.pitch // nbytes, box.nbytes // nbytes
    rounds = max(count // WARP, 1)
    for number, (offset, first) in enumerate(sub.boxes(port)):
        left = sub.columns_left(port.columns) - number % port.boxes_per_segment * box.columns
        for turn in loop(0, rounds, unroll=min(rounds, _MAX_UNROLL)):
            index = (turn * WARP + sub.lane) & (count - 1)  # in a tiny box, lanes repeat the work
            line = index >> (per_line.bit_length() - 1)
            position = (index & (per_line - 1)) * (nbytes // box.element_bytes)
            row, column = (line, position) if box.order == "row" else (position, line)
            words = ptx.load_shared(slot + offset + element_offset(box, row, column), nbytes)

            valid = (row < sub.rows_left()) & (column < left)
            at = sub.tensor_row() + row, first + column
            if form.scatter:
                at = cute.arch.shuffle_sync(destinations, row), at[1]
                valid &= (at[0] >= 0) & (at[0] < tensor.view.rows)
            if form.symmetric:
                valid &= at[1] < at[0] if port.mirrored else at[1] <= at[0]
            address = tensor.address(sub.work.batch, *(at[::-1] if port.mirrored else at))
            ptx.store_global(address, nbytes, words, valid)
