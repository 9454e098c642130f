"""From an output buffer to global memory: by TMA, or by the warp's threads where TMA cannot."""

from functools import partial
from typing import Any

from cutlass import cute

from qgemm.backends.common.context import Context
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import either, loop
from qgemm.backends.common.epilogue.subtile import SubTile, element_offset
from qgemm.frontend.storage import ALIGNMENT
from qgemm.planner.config.epi_staging import straddles
from qgemm.planner.config.kernel import STRIP_ROWS, WARP, EpiTransfer

_MAX_UNROLL = 4


def destination_rows(sub: SubTile) -> Any:
    """For scatter: lane l holds the destination of the strip's row l % 16, or -1."""
    row = sub.lane & (STRIP_ROWS - 1)
    indices = sub.arguments.tensors["out_index"]
    return indices.load_index(
        sub.work.batch, sub.tensor_row() + row, row < sub.rows_left(), 2**31 - 1
    )


def send(
    context: Context, sub: SubTile, transfer: EpiTransfer, buffer: Any, destinations: Any
) -> None:
    by_threads = partial(_send_by_threads, sub, transfer, buffer, destinations)
    by_tma = partial(_send_by_tma, context, sub, transfer, buffer, transfer.key)
    if transfer.transport == "threads":
        by_threads()
    elif transfer.transport != "tma":
        raise KeyError(transfer.transport)
    elif context.desc.symmetric:  # on the diagonal, threads pick out the lower elements
        either(sub.position + sub.epi_tile.width <= sub.row, by_tma, by_threads)
    elif context.config.has_half_strips:  # the other half may be the next tile's
        only_top = partial(_send_by_tma, context, sub, transfer, buffer, transfer.top_half.key)
        either(sub.rows_left() > STRIP_ROWS // 2, by_tma, only_top)
    else:
        by_tma()


def _send_by_tma(
    context: Context, sub: SubTile, transfer: EpiTransfer, buffer: Any, map_key: str
) -> None:
    for offset, column in sub.boxes(transfer):
        at = (column, sub.row) if transfer.mirrored else (sub.row, column)
        context.maps[map_key].store(sub.work, *at, buffer + offset)


def _send_by_threads(sub: SubTile, transfer: EpiTransfer, buffer: Any, destinations: Any) -> None:
    """Neighbouring lanes take neighbouring elements, 16 bytes each where alignment allows."""
    desc, box, tensor = sub.arguments.desc, transfer.box, sub.arguments.tensors[transfer.name]
    vectors = (
        tensor.storage.aligned
        and box.order == "row"
        and box.pitch >= ALIGNMENT
        and not (desc.symmetric or straddles(desc, transfer.columns, sub.epi_tile.width))
    )
    nbytes = ALIGNMENT if vectors else box.element_bytes
    per_line, count = box.pitch // nbytes, box.nbytes // nbytes
    rounds = max(count // WARP, 1)
    for number, (offset, first) in enumerate(sub.boxes(transfer)):
        before = number % transfer.boxes_per_segment * box.columns
        left = sub.columns_left(transfer.columns) - before
        for turn in loop(0, rounds, unroll=min(rounds, _MAX_UNROLL)):
            index = (turn * WARP + sub.lane) & (count - 1)  # in a tiny box, lanes repeat the work
            line = index >> (per_line.bit_length() - 1)
            position = (index & (per_line - 1)) * (nbytes // box.element_bytes)
            row, column = (line, position) if box.order == "row" else (position, line)
            words = ptx.load_shared(buffer + offset + element_offset(box, row, column), nbytes)

            valid = (row < sub.rows_left()) & (column < left)
            at = sub.tensor_row() + row, first + column
            if desc.scatter:
                at = cute.arch.shuffle_sync(destinations, row), at[1]
                valid &= (at[0] >= 0) & (at[0] < tensor.view.rows)
            if desc.symmetric:
                valid &= at[1] < at[0] if transfer.mirrored else at[1] <= at[0]
            address = tensor.address(sub.work.batch, *(at[::-1] if transfer.mirrored else at))
            ptx.store_global(address, nbytes, words, valid)
