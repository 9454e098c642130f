"""The small second kernel that combines a reduction's partial results, in a fixed order."""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.dsl import ptx
from qgemm.backends.common.dsl.flow import loop, select, when
from qgemm.backends.common.dsl.naming import name_kernel
from qgemm.backends.common.dsl.pdl import wait_after
from qgemm.backends.common.epilogue.maths import OPERATIONS
from qgemm.backends.common.epilogue.reducers import REDUCERS, State
from qgemm.backends.common.epilogue.reductions import (
    WORD_BYTES,
    StateCell,
    column_partials_of,
    empty_state,
    partial_address,
)
from qgemm.backends.common.epilogue.topk import TopFinalizer
from qgemm.backends.common.ragged import group_span, owned_rows
from qgemm.frontend.ir.program import output_name
from qgemm.frontend.ir.reductions import REDUCTIONS
from qgemm.planner.config.kernel import STRIP_ROWS, WARP, KernelConfig
from qgemm.planner.config.signature import partials_shape, row_batches
from qgemm.values import ceil_div

_LANES = 4  # that share one result; the other eight of a warp cover a 32-byte sector
_RESULTS = WARP // _LANES  # of a warp
_WARPS = 8
_MERGED = 8  # terms of a lane at a time; with `_LANES`, this fixes the order of summation
_IN_FLIGHT = 32  # words that a lane loads before it merges any


def launch_finalizers(config: KernelConfig, values: Any, table: Any, stream: Any) -> None:
    arguments = Arguments(config, values, table)
    for position in config.desc.program.reduced:
        output = config.desc.program.outputs[position]
        kernel = TopFinalizer(config, position) if output.k else _Finalizer(config, position)
        name_kernel(type(kernel).qgemm_finalize, f"finalize {output.reduction}")
        kernel.qgemm_finalize(values, table).launch(
            grid=(kernel.blocks(arguments), 1, 1),
            block=(kernel.threads, 1, 1),
            use_pdl=True,
            stream=stream,
        )


def _load_state(name: str, address: Any, exists: Any) -> State:
    state = []
    for i, empty in enumerate(empty_state(name)):
        (word,) = ptx.load_global(address + i * WORD_BYTES, WORD_BYTES, exists)
        state.append(select(exists, word.bitcast(type(empty)), empty))
    return tuple(state)


def _of_every_warp(state: State) -> list[State]:
    """The states of this lane in each of the block's warps."""
    shape = WARP, _WARPS
    shared = [cute.make_tensor(cute.arch.alloc_smem(type(x), WARP * _WARPS), shape) for x in state]
    lane = cute.arch.lane_idx()
    for words, word in zip(shared, state, strict=True):
        words[lane, cute.arch.warp_idx()] = word
    cute.arch.sync_threads()
    return [tuple(words[lane, warp] for words in shared) for warp in range(_WARPS)]


class _Finalizer:
    threads = _WARPS * WARP

    def __init__(self, config: KernelConfig, position: int) -> None:
        self.config, self.position = config, position
        self.output = config.desc.program.outputs[position]
        words = len(REDUCTIONS[str(self.output.reduction)].state)
        self._terms = max(_IN_FLIGHT // words // _MERGED, 1) * _MERGED  # of a lane, in one round

    def extent(self, arguments: Arguments) -> tuple[Any, Any]:
        """The number of vectors of results, and their length."""
        sizes = arguments.sizes
        if self.output.axis == 1:
            return row_batches(arguments.desc, sizes), sizes.m
        return sizes.batches, self.output.columns.width(sizes.n)

    def _teams(self, arguments: Arguments) -> Any:
        """A block's sets of warps that share results: one, if a warp would take several rounds."""
        tiles = partials_shape(self.config, self.output, arguments.sizes)[0]
        most = tiles if self.output.axis == 1 else ceil_div(arguments.sizes.m, STRIP_ROWS)
        return select(most > 2 * _LANES * self._terms, 1, _WARPS)

    def blocks(self, arguments: Arguments) -> Any:
        batches, length = self.extent(arguments)
        return ceil_div(length, _RESULTS * self._teams(arguments)) * batches

    @cute.kernel(preprocess=False)
    def qgemm_finalize(self, values: Any, table: Any) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        if self.config.desc.ragged_rows:  # where its terms lie depends on offsets in memory
            cute.arch.griddepcontrol_wait()
        self._run(Arguments(self.config, values, table))

    def _run(self, arguments: Arguments) -> None:
        length, block = self.extent(arguments)[1], Int32(cute.arch.block_idx()[0])
        teams, warp = self._teams(arguments), Int32(cute.arch.warp_idx())
        self._is_shared, blocks = teams == 1, ceil_div(length, _RESULTS * teams)
        self._member = select(self._is_shared, warp, 0)
        team = block % blocks * teams + warp - self._member
        batch, index = block // blocks, team * _RESULTS + cute.arch.lane_idx() % _RESULTS
        (self._row if self.output.axis == 1 else self._column)(
            arguments, batch, index, index < length
        )

    def _combine(self, count: Any, address: Callable[[Any], Any], valid: Any) -> Any:
        name, terms = str(self.output.reduction), self._terms
        reducer, total = REDUCERS[name], StateCell(empty_state(name))
        start, stride = address(0), address(1) - address(0)
        count, each = select(valid, Int32(count), 0), _LANES * terms
        own = self._member * each + cute.arch.lane_idx() // _RESULTS
        wait_after(start, stride, count)
        for first in loop(own, count, select(self._is_shared, _WARPS * each, each)):
            at = start + Int64(first) * stride
            states = [
                _load_state(name, at + i * _LANES * stride, count - first > i * _LANES)
                for i in range(terms)
            ]
            for i in range(0, terms, _MERGED):
                with when(count - first > i * _LANES):
                    total.set(reducer.merge([total.get(), *states[i : i + _MERGED]]))
        with when(self._is_shared):
            total.set(reducer.merge(_of_every_warp(total.get())))
        return reducer.finish(reducer.merge_lanes(total.get(), (_RESULTS, 2 * _RESULTS)))

    def _averaged(self, total: Any, elements: Any) -> Any:
        averages = REDUCTIONS[str(self.output.reduction)].averages
        return OPERATIONS["div"](total, Float32(elements)) if averages else total

    def _store(self, arguments: Arguments, at: tuple[Any, ...], value: Any, valid: Any) -> None:
        out = arguments.tensors[output_name(self.position)]
        out.store(
            out.address(*at), value, valid & (cute.arch.lane_idx() < _RESULTS) & (self._member == 0)
        )

    def _row(self, arguments: Arguments, batch: Any, row: Any, valid: Any) -> None:
        first, end = owned_rows(arguments, batch)
        valid &= (row >= first) & (row < end)
        tiles = partials_shape(self.config, self.output, arguments.sizes)[0]
        total = self._combine(
            tiles, lambda tile: partial_address(arguments, self.position, tile, batch, row), valid
        )
        total = self._averaged(total, self.output.columns.width(arguments.sizes.n))
        if arguments.desc.scatter:
            rows = Int64(arguments.tensors[output_name(self.position)].view.rows)
            row = arguments.tensors["out_index"].load_index(batch, row, valid, rows)
            valid = row >= 0
        self._store(arguments, (batch, row), total, valid)

    def _column(self, arguments: Arguments, group: Any, column: Any, valid: Any) -> None:
        start, rows = (
            group_span(arguments, group) if arguments.desc.ragged_rows else (0, arguments.sizes.m)
        )
        matrix, first = column_partials_of(arguments, group, start)
        total = self._combine(
            ceil_div(rows, STRIP_ROWS),
            lambda strip: partial_address(arguments, self.position, matrix, first + strip, column),
            valid,
        )
        self._store(arguments, (group, 0, column), self._averaged(total, rows), valid)
