"""From registers to an output buffer: rounds a sub-tile, and writes it to shared memory."""

from typing import Any

from cutlass import Int32, cute

from qgemm.backends.common.dsl import codec, ptx
from qgemm.backends.common.epilogue.evaluator import Evaluator
from qgemm.backends.common.epilogue.fragments import NATIVE_SPREAD, ROWS, held_columns, raise_spread
from qgemm.backends.common.epilogue.subtile import BufferAddresses
from qgemm.planner.config.kernel import EpiTransfer


def write_output(values: Evaluator, node: int, transfer: EpiTransfer, buffer: Any) -> None:
    native = values.spread_of(node) <= NATIVE_SPREAD or transfer.box.order == "col"
    write = _write_matrices if transfer.box.element_bytes == 2 and native else _write_runs
    write(values, node, transfer, buffer)


def _write_matrices(values: Evaluator, node: int, transfer: EpiTransfer, buffer: Any) -> None:
    """Writes 16-bit values by `stmatrix`, 16 columns at a time."""
    lane, transposed = values.sub.lane, transfer.box.order == "col"
    width = transfer.columns.per_segment(values.sub.epi_tile.width)
    further = (lane >> 4) << 3 if width > 8 else 0
    line = (lane & 8, (lane & 7) + further) if transposed else (lane & 15, further)
    addresses = BufferAddresses(transfer, buffer, *line)
    for segment in range(transfer.columns.segments):
        for first in range(0, width, 16):
            words = [
                word
                for column in range(first, min(first + 16, width), 8)
                for word in _matrix_words(values, node, transfer, segment, column)
            ]
            ptx.store_matrices(addresses.at(segment, 0, first), words, transposed)


def _matrix_words(
    values: Evaluator, node: int, transfer: EpiTransfer, segment: int, column: int
) -> list[Any]:
    """This lane's two neighbouring elements of the top 8x8 matrix, and of the bottom one."""
    dtype = values.sub.arguments.desc.storage[transfer.name].dtype
    if values.spread_of(node) >= NATIVE_SPREAD:
        left, right = (values.value(node, NATIVE_SPREAD, segment, column + i) for i in (0, 1))
        return [codec.pack(neighbours, dtype)[0] for neighbours in zip(left, right, strict=True)]
    # After `split_pairs`, rounding first lets one shuffle move both rows.
    near, far = (codec.pack(values.value(node, 0, segment, column + i), dtype)[0] for i in (0, 4))
    even, odd = raise_spread(values.sub.lane, (near, far))
    return [Int32(cute.arch.prmt(even, odd, picks)) for picks in (0x5410, 0x7632)]


def _write_runs(values: Evaluator, node: int, transfer: EpiTransfer, buffer: Any) -> None:
    """Writes other values in the runs of neighbours that a lane holds."""
    lane, spread, size = values.sub.lane, values.spread_of(node), transfer.box.element_bytes
    dtype = values.sub.arguments.desc.storage[transfer.name].dtype
    run = min(1 << spread, 16 // size) if transfer.box.order == "row" else 1
    addresses = BufferAddresses(transfer, buffer, lane >> 2, (lane & 3) << spread)
    width = transfer.columns.per_segment(values.sub.epi_tile.width)
    for segment in range(transfer.columns.segments):
        for first in held_columns(width, spread)[::run]:
            pairs = [values.value(node, spread, segment, first + i) for i in range(run)]
            for row, neighbours in zip(ROWS, zip(*pairs, strict=True), strict=True):
                address = addresses.at(segment, row, first)
                ptx.store_shared(address, run * size, codec.pack(neighbours, dtype))
