"""Turns the epilogue IR into device code, on demand: ask for a value at a column and a spread."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from qgemm.backends.common.accumulator import Accumulator
from qgemm.backends.common.dsl import codec
from qgemm.backends.common.dsl.ptx import assemble
from qgemm.backends.common.epilogue import maths
from qgemm.backends.common.epilogue.fragments import (
    MAX_SPREAD,
    NATIVE_SPREAD,
    Pair,
    lower_spread,
    raise_spread,
)
from qgemm.backends.common.epilogue.leaves import (
    ColumnLeaf,
    loads_pairs,
    look_up,
    look_up_pairs,
    uniform_leaf,
)
from qgemm.backends.common.epilogue.maths import OPERATIONS
from qgemm.backends.common.epilogue.outer_scales import column_scale, row_scales
from qgemm.backends.common.epilogue.subtile import SubTile, Uniform
from qgemm.frontend.ir.program import BLOCK_REDUCTION, KEPT, RESHAPES, ROW_REDUCTION, Node, Program

_SPREAD_CHANGE = {"split_pairs": -1, "join_pairs": 1, "split_halves": 0, "join_halves": 0}
_CHAIN = 128  # operations of a long epilogue that the compiler sees at a time
_ROW_SCALES = -1  # their place among a strip's uniform values

Key = tuple[int, int, int, int]  # a node, a spread, a segment and a column


def _spread_change(op: str) -> int:
    return _SPREAD_CHANGE[op] if op in RESHAPES else 0


def _possible(op: str, spread: int) -> int:
    """The nearest spread at which `op` can take its inputs as they are."""
    change = _spread_change(op)
    return min(max(spread, change, 0), MAX_SPREAD + change, MAX_SPREAD)


@lru_cache(maxsize=16)
def natural_spreads(program: Program) -> list[int | None]:
    """The spread that each value inherits from the accumulator; None if any will do."""
    spreads: list[int | None] = [NATIVE_SPREAD]
    for node in program.nodes[1:]:
        inherited = next((s for i in node.inputs if (s := spreads[i]) is not None), None)
        if node.op in KEPT:  # a row's four lanes agree, unless they would reach into two blocks
            run = node.columns.block_run(node.reduced_block) if node.columns else 0
            inherited = NATIVE_SPREAD if run % (4 << MAX_SPREAD) else None
        elif inherited is not None:
            inherited = _possible(node.op, inherited + _spread_change(node.op))
        spreads.append(inherited)
    return spreads


def _apply(node: Node, sub: SubTile, inputs: Sequence[Pair]) -> Pair:
    def scalar(operands: Sequence[Any]) -> Any:
        if node.op in ("table", "blocks"):
            return look_up(node, sub.arguments, sub.work.batch, operands)
        if node.op == "cast":
            return codec.round_to(operands[0], node.detail)
        return operands[0] if node.op in RESHAPES else OPERATIONS[node.op](*operands)

    tops, bottoms = zip(*inputs, strict=True)
    top = scalar(tops)
    return top, top if all(x is y for x, y in inputs) else scalar(bottoms)


def _opaque(pair: Pair) -> Pair:
    """Hides where values came from. LLVM's time grows with the square of a chain's length."""
    top, bottom = assemble("", [type(value) for value in pair], updating=pair)
    return top, bottom


def block_key(node: Node, sub: SubTile, segment: int, column: int) -> Hashable:
    """Where a strip's `Uniform` has this reduction's result for the block of a column."""
    assert node.columns is not None
    offset = node.columns.per_segment(sub.epi_tile.offset) + column
    return node, node.columns.block_of(node.reduced_block, segment, offset)


def uniform_values(sub: SubTile) -> Uniform:
    """The values that are the same all along a strip, but for those that wait for a reduction."""
    values = dict(sub.known)
    if _ROW_SCALES not in values and (scales := row_scales(sub)):
        values[_ROW_SCALES] = scales
    for index, node in enumerate(sub.arguments.desc.program.nodes):
        is_ready = node.op != ROW_REDUCTION and all(i in values for i in node.inputs)
        if node.columns is None and is_ready and index not in values:
            inputs = [values[i] for i in node.inputs]
            values[index] = _apply(node, sub, inputs) if inputs else uniform_leaf(node, sub)
    return values


class Evaluator:
    """The values of one sub-tile."""

    def __init__(
        self, sub: SubTile, accumulator: Accumulator, buffer: Any, uniform: Uniform
    ) -> None:
        self.sub, self._accumulator, self._buffer, self._uniform = sub, accumulator, buffer, uniform
        self._nodes = sub.arguments.desc.program.nodes
        self._spreads = natural_spreads(sub.arguments.desc.program)
        self._values: dict[Key, Pair] = {}
        self._leaves: dict[tuple[Node, int, int], ColumnLeaf] = {}

    def spread_of(self, index: int) -> int:
        """The spread at which a value costs no shuffles."""
        spread = self._spreads[index]
        return NATIVE_SPREAD if spread is None else spread

    def value(self, index: int, spread: int, segment: int, column: int) -> Pair:
        """It keeps its own stack, since recursion would overflow on a long epilogue."""
        wanted = (index, spread, segment, column)
        pending = [wanted]
        while (result := self._known(wanted)) is None:
            key = pending.pop()
            if self._known(key) is None:
                needs = self._needs(*key)
                if missing := [need for need in needs if self._known(need) is None]:
                    pending += [key, *reversed(missing)]
                else:
                    self._compute(key, [pair for pair in map(self._known, needs) if pair])
        return result

    def _known(self, key: Key) -> Pair | None:
        return self._values.get(key) if self._nodes[key[0]].columns else self._uniform.get(key[0])

    def _home(self, index: int, spread: int) -> int:
        natural = self._spreads[index]
        return _possible(self._nodes[index].op, spread) if natural is None else natural

    def _needs(self, index: int, spread: int, segment: int, column: int) -> list[Key]:
        node, home = self._nodes[index], self._home(index, spread)
        if home < spread:
            first = column & ~(1 << (spread - 1))
            return [(index, spread - 1, segment, first | run << (spread + 1)) for run in (0, 1)]
        if home > spread:
            first = column & ~(4 << spread)
            return [(index, spread + 1, segment, first | run << spread) for run in (0, 1)]
        if node.op == BLOCK_REDUCTION:
            return []
        match node.op:
            case "split_pairs":
                return [(node.inputs[0], spread + 1, segment, 2 * column + int(node.detail))]
            case "join_pairs":
                return [(node.inputs[column & 1], spread - 1, segment, column >> 1)]
            case "split_halves":
                return [(node.inputs[0], spread, 2 * segment + int(node.detail), column)]
            case "join_halves":
                return [(node.inputs[segment & 1], spread, segment >> 1, column)]
        if node.inputs and loads_pairs(node, self.sub.arguments, spread):
            column &= ~1
        columns = (column & ~1, column | 1) if self._is_packed(node, spread) else (column,)
        return [(source, spread, segment, at) for at in columns for source in node.inputs]

    def _is_packed(self, node: Node, spread: int) -> bool:
        """Whether one instruction computes two neighbouring columns."""
        has_pairs = self.sub.arguments.config.arch == "sm100" and spread > 0
        return has_pairs and node.kind == "float" and node.op in maths.PACKED

    def _compute(self, key: Key, inputs: Sequence[Pair]) -> None:
        index, spread, segment, column = key
        node, home = self._nodes[index], self._home(index, spread)
        if home != spread:  # one exchange gives two columns
            move, bit = (raise_spread, spread - 1) if home < spread else (lower_spread, spread + 2)
            tops, bottoms = (move(self.sub.lane, row) for row in zip(*inputs, strict=True))
            for run in (0, 1):
                at = column & ~(1 << bit) | run << bit
                self._values[index, spread, segment, at] = tops[run], bottoms[run]
        elif self._is_packed(node, spread):
            rows = (maths.packed(node.op, row[::2], row[1::2]) for row in zip(*inputs, strict=True))
            for at, pair in enumerate(zip(*rows, strict=True), column & ~1):
                self._values[index, spread, segment, at] = pair[0], pair[1]
        elif inputs and loads_pairs(node, self.sub.arguments, spread):
            for at, pair in enumerate(look_up_pairs(node, self.sub, inputs), column & ~1):
                self._values[index, spread, segment, at] = pair
        elif inputs:
            pair = _apply(node, self.sub, inputs)
            self._values[key] = pair if index % _CHAIN else _opaque(pair)
        else:
            self._values[key] = self._leaf(node, spread, segment, column)

    def _leaf(self, node: Node, spread: int, segment: int, column: int) -> Pair:
        assert node.columns is not None
        if node.op == BLOCK_REDUCTION:
            return self._uniform[block_key(node, self.sub, segment, column)]
        if node.op != "accumulator":
            return self._read(node, spread, segment, column)
        sub, by_column = self.sub, column_scale(self.sub.arguments.desc)
        width = self._accumulator.columns
        offset = segment * width + (sub.epi_tile.offset if sub.epi_tile.width < width else 0)
        sums = self._accumulator.read(sub.strip, node.columns.per_segment(offset) + column)
        top, bottom = (codec.convert(x, node.kind) for x in sums)
        if self._accumulator.scaled:
            return top, bottom
        column_scales = by_column and self._read(by_column, spread, segment, column)
        for factors in (self._uniform.get(_ROW_SCALES), column_scales):
            if factors:
                top, bottom = top * factors[0], bottom * factors[1]
        return top, bottom

    def _read(self, node: Node, spread: int, segment: int, column: int) -> Pair:
        if (node, spread, segment) not in self._leaves:
            leaf = ColumnLeaf(node, self.sub, self._buffer, spread, segment)
            self._leaves[node, spread, segment] = leaf
        return self._leaves[node, spread, segment].read(column)
