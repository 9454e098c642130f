"""`ql.quantize`: a separate pass over the accumulator, in sub-tiles that hold whole blocks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cutlass import Float32, Int32, Int64

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.context import Context, MmaGroup
from qgemm.backends.common.convert.quantize import (
    Divisor,
    Scale,
    encode,
    encode_pair,
    largest_magnitude,
    merge_bits,
    scale_for,
)
from qgemm.backends.common.dsl import codec, ptx
from qgemm.backends.common.dsl.flow import select, when
from qgemm.backends.common.epilogue.evaluator import Evaluator, uniform_values
from qgemm.backends.common.epilogue.fragments import NATIVE_SPREAD, ROWS, held_columns
from qgemm.backends.common.epilogue.reducers import max_of, warp_max
from qgemm.backends.common.epilogue.subtile import SubTile
from qgemm.backends.common.ragged import blocks_before
from qgemm.backends.common.work import WorkTile
from qgemm.frontend.formats.scales import TILE_COLUMNS, TILE_ROWS, blocked_offset
from qgemm.frontend.ir.program import Output, output_name
from qgemm.frontend.storage import View
from qgemm.planner.config.epi_staging import quantizing_step
from qgemm.planner.config.kernel import SCALE_BYTES, STRIP_ROWS, EpiTile
from qgemm.values import ceil_div, round_up


class QuantizedPair:
    """The values and the scales of one `ql.quantize`, either of which may be left unreturned."""

    def __init__(self, context: Context, output: Output) -> None:
        assert output.quantized is not None
        self._context, self._output, self._how = context, output, output.quantized
        self._quantizer = output.quantized.quantizer
        self._block, self._bits = self._quantizer.kind.block, self._quantizer.element.bits
        self._targets = {
            part: [
                context.arguments.tensors[output_name(i)]
                for i, other in enumerate(context.desc.program.outputs)
                if other == replace(output, quantized=self._how._replace(part=part))
            ]
            for part in ("values", "scales")
        }

    def run(self, strips: Sequence[SubTile], accumulator: Accumulator) -> None:
        """`strips` holds a sub-tile of each of the warp's strips."""
        width, columns = quantizing_step(self._context.desc, self._output), self._output.columns
        uniforms = [uniform_values(strip) for strip in strips]
        self._whole = uniforms[0][self._how.global_scale][0]
        self._work, self._tiles_before = strips[0].work, self._count_tiles_before(strips[0].work)
        quantize = self._along_rows if self._how.axis == 0 else self._along_columns
        for offset in range(0, self._context.config.epilogue_width, width):
            subs = [replace(strip, epi_tile=EpiTile(offset, width, (), ())) for strip in strips]
            for segment in range(columns.segments):
                pairs = zip(subs, uniforms, strict=True)
                quantize([Evaluator(sub, accumulator, None, x) for sub, x in pairs], segment)

    def _count_tiles_before(self, work: WorkTile) -> Any:
        """Of blocked scales, along the result's ragged rows, that earlier groups fill."""
        if not (self._quantizer.blocked and self._context.desc.varlen == "m"):
            return None
        rows = TILE_ROWS if self._how.axis else TILE_COLUMNS * self._block
        return blocks_before(self._context.arguments, work.batch, rows)

    def _values(self, evaluator: Evaluator, segment: int) -> dict[int, list[Any]]:
        """This lane's top and bottom values by column, with zeros for padding."""
        sub, columns, values = evaluator.sub, self._output.columns, {}
        left = sub.columns_left(columns) - 2 * (sub.lane & 3)
        rows = sub.rows_left() - (sub.lane >> 2)
        for column in held_columns(columns.per_segment(sub.epi_tile.width), NATIVE_SPREAD):
            pair = evaluator.value(self._output.node, NATIVE_SPREAD, segment, column)
            values[column] = [
                select((left > column) & (rows > row), codec.convert(value, "float"), 0.0)
                for row, value in zip(ROWS, pair, strict=True)
            ]
        return values

    def _store_scale(self, batch: Any, row: Any, column: Any, scale: Scale, valid: Any) -> None:
        for tensor in self._targets["scales"]:
            if self._quantizer.blocked:
                offset = self._blocked_offset(tensor.view, row, column)
                # Offsets that go backwards would make the groups outgrow the tensor.
                valid &= (offset >= 0) & (offset < tensor.view.rows * tensor.view.columns)
                address = tensor.address(batch, 0) + offset
            else:
                address = tensor.address(batch, row, column)
            ptx.store_global(address, tensor.storage.element_bytes, [scale.stored], valid)

    def _blocked_offset(self, view: View, row: Any, column: Any) -> Any:
        """Of the scale that the plain layout has at this row and column."""
        work, before = self._work, self._tiles_before
        line, block = (row, column) if self._how.axis else (column, row)
        if before is None:
            return blocked_offset(Int64(line), block, view.columns)
        if self._how.axis:
            padded_line = Int64(before) * TILE_ROWS + line - work.start
            return blocked_offset(padded_line, block, view.columns)
        block -= work.start // self._block + work.batch
        width = round_up(ceil_div(work.length, self._block), TILE_COLUMNS)
        return Int64(before) * TILE_COLUMNS * view.rows + blocked_offset(Int64(line), block, width)

    def _store_codes(self, batch: Any, line: Any, k: Any, run: list[Any], valid: Any) -> None:
        """One or two quotients along K. Lines are padded, so a pair may end past the last."""
        element = self._quantizer.element
        word = encode_pair(run[0], run[1], element) if run[1:] else encode(run[0], element)
        nbytes, spare_bits = divmod(len(run) * self._bits, 8)
        for tensor in self._targets["values"]:
            start = tensor.address(batch, *((0, line) if self._how.axis == 0 else (line, 0)))
            if spare_bits:
                merge_bits(start, Int64(k) * self._bits, select(valid, word, 0))
            else:
                ptx.store_global(start + (Int64(k) * self._bits >> 3), nbytes, [word], valid)

    def _along_columns(self, evaluators: Sequence[Evaluator], segment: int) -> None:
        """A block lies within the four lanes of a row."""
        for evaluator in evaluators:
            sub = evaluator.sub
            with when(sub.is_needed()):
                values = self._values(evaluator, segment)
                batch, lane_column = sub.work.batch, 2 * (sub.lane & 3)
                first = sub.first_column(self._output.columns, segment)
                left = sub.columns_left(self._output.columns)
                for side, ahead in enumerate(ROWS):
                    row = sub.tensor_row() + (sub.lane >> 2) + ahead
                    exists = sub.rows_left() > (sub.lane >> 2) + ahead
                    for start in range(0, max(values) + 1, self._block):
                        held = [c for c in values if start <= c < start + self._block]
                        largest = largest_magnitude([values[column][side] for column in held])
                        scale = scale_for(warp_max(largest, (1, 2)), self._quantizer, self._whole)
                        valid = exists & (lane_column == 0) & (left > start)
                        self._store_scale(batch, row, (first + start) // self._block, scale, valid)
                        divisor = Divisor(scale.divisor, exact=False)
                        for column in held[::2]:
                            run = [divisor.quotient(values[column + i][side]) for i in (0, 1)]
                            valid = exists & (left > column + lane_column)
                            k = first + column + lane_column
                            self._store_codes(batch, row, k, run, valid)

    def _along_rows(self, evaluators: Sequence[Evaluator], segment: int) -> None:
        """A block spans an MMA group's warps, so even those with no rows come to its barriers."""
        subs = [evaluator.sub for evaluator in evaluators]
        work, lane, columns = subs[0].work, subs[0].lane, self._output.columns
        with when(subs[0].columns_left(columns) > 0):
            values = [self._values(evaluator, segment) for evaluator in evaluators]
            own = [
                {c: warp_max(largest_magnitude(x), (4, 8, 16)) for c, x in strip.items()}
                for strip in values
            ]
            largest = self._across_strips(subs, own)
            first = subs[0].first_column(columns, segment) + 2 * (lane & 3)
            left = subs[0].columns_left(columns) - 2 * (lane & 3)
            ragged = self._context.desc.varlen == "m"  # blocks then restart at each group
            restart = work.start // self._block + work.batch if ragged else 0
            for sub, strip, maxima in zip(subs, values, largest, strict=True):
                opens_block = (sub.row % self._block == 0) & (sub.rows_left() > 0) & (lane < 4)
                for column, pair in strip.items():
                    scale = scale_for(maxima[column], self._quantizer, self._whole)
                    block = restart + sub.row // self._block
                    line, stores = first + column, opens_block & (left > column)
                    self._store_scale(work.batch, block, line, scale, stores)
                    divisor = Divisor(scale.divisor, exact=False)
                    for ahead, value in zip(ROWS, pair, strict=True):
                        row = (lane >> 2) + ahead
                        valid = (left > column) & (sub.rows_left() > row)
                        k = sub.tensor_row() + row
                        self._store_codes(work.batch, line, k, [divisor.quotient(value)], valid)

    def _across_strips(
        self, subs: Sequence[SubTile], maxima: list[dict[int, Any]]
    ) -> list[dict[int, Any]]:
        """From each strip's column maxima to its block's, through shared memory."""
        together = self._block // STRIP_ROWS
        if together == 1:
            return maxima
        context, lane, mma_group = self._context, subs[0].lane, MmaGroup(self._context)
        region, strips = context.config.region["block maxima"], mma_group.warps * len(subs)
        per_strip = region.nbytes // context.config.role["consumer"].warps // len(subs)
        base = context.memory.address(region.name) + mma_group.number * strips * per_strip
        base += 2 * (lane & 3) * SCALE_BYTES
        numbers = [(sub.row - sub.work.row - mma_group.first_row) // STRIP_ROWS for sub in subs]

        def address(number: Any, column: int) -> Any:
            return base + number * per_strip + column * SCALE_BYTES

        mma_group.sync()  # the last sub-tile's reads are done
        with when(lane < 4):
            for number, strip in zip(numbers, maxima, strict=True):
                for column, value in strip.items():
                    ptx.store_shared(address(number, column), SCALE_BYTES, [value.bitcast(Int32)])
        mma_group.sync()

        def maximum(number: Any, column: int) -> Any:
            places = (address((number & -together) + i, column) for i in range(together))
            words = (ptx.load_shared(place, SCALE_BYTES)[0] for place in places)
            return max_of([word.bitcast(Float32) for word in words])

        pairs = zip(numbers, maxima, strict=True)
        return [{column: maximum(number, column) for column in strip} for number, strip in pairs]


def quantized_pairs(context: Context) -> list[QuantizedPair]:
    distinct = dict.fromkeys(
        replace(output, quantized=output.quantized._replace(part="values"))
        for output in context.desc.program.outputs
        if output.quantized
    )
    return [QuantizedPair(context, output) for output in distinct]
