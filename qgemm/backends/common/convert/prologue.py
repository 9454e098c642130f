"""Turns a prologue's IR into device code. Each value is computed only as often as it changes."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, Uint32, cute

from qgemm.backends.common.arguments import Arguments
from qgemm.backends.common.dsl import codec, ptx
from qgemm.backends.common.epilogue.leaves import scalar_leaf, table_entry
from qgemm.backends.common.epilogue.maths import OPERATIONS
from qgemm.backends.common.work import WorkTile
from qgemm.lowering.arithmetic import LoweredOperand
from qgemm.lowering.prologue import NEVER, divisor, functions_of_the_code, variations

Key = tuple[int, int, int]  # a node, one of the thread's lines, and an offset along K


class Prologue:
    """Of one thread and one tile. `lines` are its rows of A or columns of B; -1 reads zeros."""

    def __init__(
        self, arguments: Arguments, work: WorkTile, operand: LoweredOperand, lines: Sequence[Any]
    ) -> None:
        assert operand.program is not None
        self.arguments, self.work, self.operand, self.lines = arguments, work, operand, lines
        self.program, self.varies = operand.program, variations(operand.program, operand.name)
        self.invariants: dict[Key, Any] = {}
        self.tables: dict[int, Any] = {}

    def hoisted(self) -> "Prologue":
        """Computes, and loads, what is the same all along K."""
        whole, operand = Stretch(self, Int32(0), NEVER), self.operand
        for index, varies in enumerate(self.varies):
            if not varies.by_element and varies.step == NEVER:
                for line in range(len(self.lines)):
                    whole.value(index, line, 0)
        self.invariants = whole.known
        if operand.takes_codes:  # lane i holds the value of code i, and a shuffle looks it up
            tabulated = functions_of_the_code(self.program, operand.name)
            self.tables = {i: whole.value(i, 0, 0, cute.arch.lane_idx()) for i in tabulated}
        return self


class Stretch:
    """The prologue from `k` on. Over offsets in one aligned run of up to `alignment` elements, `k`
    plus the offset must stay in one such run too."""

    def __init__(self, prologue: Prologue, k: Any, alignment: int) -> None:
        self.prologue, self._k, self._alignment = prologue, k, alignment
        self._nodes, self._arguments = prologue.program.nodes, prologue.arguments
        self.known = dict(prologue.invariants)
        self.fetched: dict[Key, ptx.Words] = {}  # the words of arguments that were loaded early

    def key(self, index: int, line: int, offset: int) -> Key:
        varies = self.prologue.varies[index]
        first = 0 if varies.step == NEVER else offset & -min(varies.step, self._alignment)
        return index, line * varies.by_line, first

    def pair(self, line: int, offset: int, elements: Sequence[Any]) -> Any:
        """The results for two neighbours along K, rounded and packed in a word."""
        (output,) = self.prologue.program.outputs
        values = [self.value(output.node, line, offset + i, x) for i, x in enumerate(elements)]
        if output.dtype:
            values = [codec.round_to(value, output.dtype) for value in values]
        return codec.pack(values, self.prologue.operand.staged.name)[0]

    def value(self, index: int, line: int, offset: int, element: Any = None) -> Any:
        """`element` is the operand's value. An unsigned code may have other bits above it."""
        own: dict[Key, Any] = {}

        def home(i: int) -> tuple[dict[Key, Any], Key]:
            cache = own if self.prologue.varies[i].by_element else self.known
            return cache, self.key(i, line, offset)

        def inputs_of(i: int) -> tuple[int, ...]:
            given = i in self.prologue.tables or home(i)[1] in self.fetched
            return () if given else self._nodes[i].inputs

        def found(i: int) -> Any:
            cache, key = home(i)
            return cache.get(key)

        needed = {index}
        for i in reversed(range(index + 1)):
            if i in needed and found(i) is None:
                needed.update(inputs_of(i))
        for i in sorted(needed):
            if found(i) is None:
                cache, key = home(i)
                cache[key] = self._compute(key, element, [found(j) for j in inputs_of(i)])
        return found(index)

    def entry(self, index: int, line: int, offset: int) -> tuple[Any, Any]:
        """The address of an entry of `Blocks`, and whether there is one."""
        node = self._nodes[index]
        indices = [self.value(i, line, offset) for i in node.inputs]
        return table_entry(node, self._arguments, self.prologue.work.batch, indices)

    def _compute(self, key: Key, element: Any, inputs: Sequence[Any]) -> Any:
        (index, line, offset), prologue = key, self.prologue
        node = self._nodes[index]
        if index in prologue.tables:
            return _shuffled(prologue.tables[index], element)
        if key in self.fetched:
            return codec.unpack(self.fetched[key], self._arguments.desc.storage[node.detail].dtype)[
                0
            ]
        if size := divisor(prologue.program, node):
            return Int32(Uint32(inputs[0]) // size)
        place = prologue.lines[line], self._k + offset
        row, column = place if prologue.operand.name == "a" else place[::-1]
        match node.op:
            case "accumulator":
                mask = (1 << prologue.operand.bits) - 1
                return element & mask if prologue.operand.takes_codes else element
            case "row_index":
                return row
            case "column_index":
                return column
            case "group_index":
                return prologue.work.batch
            case "constant" | "scalar":
                return scalar_leaf(node, self._arguments)
            case "per_row" | "per_column" | "tile":
                return self._load(index, line, offset)
            case "table" | "blocks":
                entry = table_entry(node, self._arguments, prologue.work.batch, inputs)
                return self._arguments.tensors[node.detail].load(*entry)
            case "cast":
                return codec.round_to(inputs[0], node.detail)
        return OPERATIONS[node.op](*inputs)

    def _load(self, index: int, line: int, offset: int) -> Any:
        """The offset is added last, so that neighbours along K share their address."""
        prologue, tensor = self.prologue, self._arguments.tensors[self._nodes[index].detail]
        varies, order = prologue.varies[index], 1 if prologue.operand.name == "a" else -1
        lines, depth = (tensor.view.rows, tensor.view.columns)[::order]
        across, along, valid = 0, 0, True
        if varies.by_line:
            across = prologue.lines[line]
            valid = (across >= 0) & (across < Int32(lines))
        if varies.step < NEVER:
            along, valid = self._k, (Int32(depth) - self._k > offset) & valid
        first = tensor.address(prologue.work.batch, *(across, along)[::order])
        return tensor.load(first + tensor.offset(*(0, offset)[::order]), valid)


def _shuffled(table: Any, lane: Any) -> Any:
    """The instruction reads only five bits of `lane`, and the table repeats over them."""
    text = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return ptx.assemble(text, [Float32], Float32(table), Int32(lane))[0]
