"""The second kernel of `ql.topk`, in which a warp picks one row's largest elements.

Each tile has left the row's values, behind their largest and its index. The k largest elements lie
in the k tiles whose largest are best, so the warp reads no others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import Cell, loop, repeat_while, select, smaller, when
from qgemm.backends.common.epilogue.reductions import WORD_BYTES, partial_address
from qgemm.backends.common.ragged import owned_rows
from qgemm.frontend.ir.program import output_name
from qgemm.frontend.ir.reductions import NO_INDEX
from qgemm.planner.config.kernel import WARP, KernelConfig
from qgemm.planner.config.signature import TOP_HEADER_WORDS, partials_shape, row_batches
from qgemm.values import ceil_div

_ROWS = 4  # of a block
_IN_FLIGHT = 8  # loads of a lane
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # as fp32 bits
_NOTHING = -(2**63)  # below every key

Entry = tuple[Any, ...]  # a key, and what travels with it


def _flip_negatives(bits: Any) -> Any:
    """Orders floats as signed integers. It is its own inverse."""
    return bits ^ ((bits >> 31) & _MAGNITUDE)


def _key(bits: Any, index: Any, exists: Any) -> Any:
    """Larger for a better element: NaN is the best, -0 ties with 0, and the lower index wins."""
    magnitude = bits & _MAGNITUDE
    rank = select(magnitude == 0, 0, _flip_negatives(bits))
    rank = select(magnitude > _INFINITY, _MAGNITUDE, rank)
    return select(exists, (Int64(rank) << 32) | Int64(NO_INDEX - index), _NOTHING)


def _index_in(key: Any) -> Any:
    return NO_INDEX - Int32(key)


def _value_in(key: Any) -> Any:
    return _flip_negatives(Int32(key >> 32)).bitcast(Float32)


class _Ranking:
    """The best entries so far, in order: one in each lane. Only the first k are kept exact."""

    def __init__(self, k: int, held: Entry) -> None:
        self._k, self._cells = k, [Cell(word) for word in held]
        self.bar = Cell(cute.arch.shuffle_sync(held[0], k - 1))  # the key to beat

    @property
    def held(self) -> Entry:
        return tuple(cell.value for cell in self._cells)

    def offer_all(self, count: Any, load: Callable[[Any], Entry], in_flight: int) -> None:
        """`load` gives the entry at a position, with a key of `_NOTHING` from `count` on."""
        lane = cute.arch.lane_idx()
        for first in loop(0, count, WARP * in_flight):
            for entry in [load(first + i * WARP + lane) for i in range(in_flight)]:
                self._offer(entry)

    def _offer(self, entry: Entry) -> None:
        def contenders() -> Any:
            return Int32(cute.arch.vote_ballot_sync(entry[0] > self.bar.value))

        waiting = Cell(contenders())
        for _ in repeat_while(lambda: waiting.value != 0):
            lanes = waiting.value
            lowest = Int32(cute.arch.popc(lanes ^ (lanes - 1))) - 1
            self._insert(tuple(cute.arch.shuffle_sync(word, lowest) for word in entry))
            waiting.value = lanes & (lanes - 1) & contenders()

    def _insert(self, entry: Entry) -> None:
        lane, held = cute.arch.lane_idx(), self.held
        above = [cute.arch.shuffle_sync(word, (lane - 1) & (WARP - 1)) for word in held]
        beats_own, beats_above = entry[0] > held[0], (entry[0] > above[0]) & (lane > 0)
        for cell, new, own, moved in zip(self._cells, entry, held, above, strict=True):
            cell.value = select(beats_above, moved, select(beats_own, new, own))
        self.bar.value = cute.arch.shuffle_sync(self._cells[0].value, self._k - 1)


class TopFinalizer:
    threads = _ROWS * WARP

    def __init__(self, config: KernelConfig, position: int) -> None:
        self.config, self.position = config, position
        self.output = config.desc.program.outputs[position]

    def blocks(self, arguments: Arguments) -> Any:
        return ceil_div(arguments.sizes.m, _ROWS) * row_batches(arguments.desc, arguments.sizes)

    @cute.kernel(preprocess=False)
    def qgemm_finalize(self, values: Any, table: Any) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        self._run(Arguments(self.config, values, table))

    def _run(self, arguments: Arguments) -> None:
        block, blocks = Int32(cute.arch.block_idx()[0]), ceil_div(arguments.sizes.m, _ROWS)
        batch, row = block // blocks, block % blocks * _ROWS + cute.arch.warp_idx()
        first, end = owned_rows(arguments, batch)
        with when((row >= first) & (row < end)):
            self._store(arguments, batch, row, self._select(arguments, batch, row))

    def _select(self, arguments: Arguments, batch: Any, row: Any) -> Any:
        """Lane i gets the key of the row's i-th element."""
        k, columns, n = self.output.k, self.output.columns, arguments.sizes.n
        tiles = partials_shape(self.config, self.output, arguments.sizes)[0]
        width, run = (
            columns.width(self.config.epilogue_width),
            columns.per_segment(self.config.epilogue_width),
        )

        def record(tile: Any) -> Any:
            return partial_address(arguments, self.position, tile, batch, row)

        def largest_of(tile: Any) -> Entry:
            bits, index = ptx.load_global(record(tile), 2 * WORD_BYTES, tile < tiles)
            return _key(bits, index, tile < tiles), tile

        def element(tile: Any, largest: Any, place: Any) -> Entry:
            offset = tile * run + place % run
            exists = (place < width) & (offset < columns.per_segment(n))
            address = record(tile) + (TOP_HEADER_WORDS + place) * WORD_BYTES
            (bits,) = ptx.load_global(address, WORD_BYTES, exists)
            index = columns.column(place // run, offset, n)
            return (_key(bits, index, exists & (index != _index_in(largest))),)

        best_tiles = _Ranking(k, (Int64(_NOTHING), Int32(0)))
        best_tiles.offer_all(tiles, largest_of, _IN_FLIGHT)
        best = _Ranking(k, best_tiles.held[:1])
        for rank in loop(0, smaller(tiles, k)):
            largest, tile = (cute.arch.shuffle_sync(word, rank) for word in best_tiles.held)
            with when(largest > best.bar.value):
                in_flight = min(ceil_div(width, WARP), _IN_FLIGHT)
                best.offer_all(width, partial(element, tile, largest), in_flight)
        return best.held[0]

    def _store(self, arguments: Arguments, batch: Any, row: Any, key: Any) -> None:
        lane = cute.arch.lane_idx()
        for position, output in enumerate(self.config.desc.program.outputs):
            if not self.output.pairs_with(output):
                continue
            out, at, valid = arguments.tensors[output_name(position)], row, lane < output.k
            if arguments.desc.scatter:
                indices = arguments.tensors["out_index"]
                at = indices.load_index(batch, row, True, Int64(out.view.rows))
                valid &= at >= 0
            result = _index_in(key) if output.dtype == "int64" else _value_in(key)
            out.store(out.address(batch, at, lane), result, valid)
