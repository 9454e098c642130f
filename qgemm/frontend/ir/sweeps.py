"""Divides a program that goes on using reductions into sweeps over its rows.

Where a kernel cannot hold whole rows or blocks, each sweep is a program of its own, and the first
is the product's epilogue. Each returns the row reductions that it can. Later ones read those as
`PerRow` arguments, and one stored value in place of the accumulator. A value whose blocks are to be
reduced is stored, and swept with each block as a row; later sweeps read the result as `Blocks`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from qgemm.frontend.formats import dtypes
from qgemm.frontend.ir.program import ROW_REDUCTION, Columns, Node, Output, Program
from qgemm.frontend.ir.rewriting import with_nodes

_WIDEST = {"float": "float32", "int": "int64", "bool": "bool"}
_UNREAD_ACCUMULATOR = Node("accumulator", (), "float", columns=Columns())


class Sweep(NamedTuple):
    program: Program
    returned: tuple[tuple[int, int], ...]  # each of its outputs that is one of the whole program's
    handed_on: tuple[tuple[int, str], ...]  # each that later sweeps read, and as which argument
    block: int = 0  # the columns that it takes as a row, if they are not the product's


def sweeps_within_tile(program: Program) -> list[tuple[list[int], list[int]]]:
    """For each sweep before the last, the reductions that it makes and the nodes that it reads."""
    nodes, lengths = program.nodes, _chain_lengths(program.nodes, program.kept)
    sweeps = []
    for length in range(1, max(lengths) + 1):
        made = [index for index in program.kept if lengths[index] == length]
        sweeps.append((made, nodes_read(nodes, [nodes[i].inputs[0] for i in made], program.kept)))
    return sweeps


def divide(program: Program, blocks: Collection[int], defers: bool) -> list[Sweep]:
    """At each reduction of rows, and at those of `blocks`.

    With `defers`, the last sweep gives all of the program's outputs, and nothing else.
    """
    nodes = _shorten_chains(program.nodes)
    live = nodes_read(nodes, _roots(program.outputs), ())
    rows = [index for index in live if nodes[index].op == ROW_REDUCTION]
    reductions = [*rows, *blocks]
    lengths = _chain_lengths(nodes, reductions)
    last = max(lengths[index] for index in live)
    due = [last if defers else lengths[output.node] for output in program.outputs]
    stand_ins = {i: Node("per_row", (), nodes[i].kind, f"%{i}") for i in rows}
    stand_ins |= {i: replace(nodes[i], op="blocks", inputs=(), detail=f"%{i}") for i in blocks}
    # By the name of an argument, the sweep that makes it and the output that holds it.
    made = {f"%{i}": (lengths[i] - 1, _as_returned(nodes, nodes[i])) for i in rows}
    made |= {f"%{i} input": (lengths[i] - 1, _as_stored(nodes, *nodes[i].inputs)) for i in blocks}

    late = _roots([x for x, number in zip(program.outputs, due, strict=True) if number])
    late += [output.node for number, output in made.values() if number]
    early = [x for x, number in zip(program.outputs, due, strict=True) if not number]
    carried = _value_to_carry(nodes, lengths, late, reductions, early)
    if carried is not None:
        node = nodes[carried]
        stand_ins[carried] = Node("tile", (), node.kind, f"%{carried}", node.columns)
        made[f"%{carried}"] = 0, _as_stored(nodes, carried)

    sweeps = []
    for number in range(last + 1):
        positions = [position for position, at in enumerate(due) if at == number]
        outputs, handed_on = [program.outputs[position] for position in positions], []
        for name, (at, output) in made.items():
            if at == number:
                outputs += [output] * (output not in outputs)
                handed_on.append((outputs.index(output), name))
        own = _extract(nodes, stand_ins if number else {}, outputs)
        sweeps.append(Sweep(own, tuple(enumerate(positions)), tuple(handed_on)))
        sweeps += [_over_blocks(nodes[i], f"%{i}") for i in blocks if lengths[i] == number + 1]
    return sweeps


def _over_blocks(reduction: Node, name: str) -> Sweep:
    nodes = _UNREAD_ACCUMULATOR, Node("tile", (), reduction.kind, f"{name} input", Columns())
    output = _as_returned(nodes, replace(reduction, inputs=(1,)))
    program = Program(nodes, (output,), returns_tuple=True)
    return Sweep(program, (), ((0, name),), reduction.reduced_block)


def _chain_lengths(nodes: Sequence[Node], links: Collection[int]) -> list[int]:
    """For each node, how many of `links` must be computed one after another to give it."""
    lengths: list[int] = []
    for index, node in enumerate(nodes):
        lengths.append(max((lengths[i] for i in node.inputs), default=0) + (index in links))
    return lengths


def _shorten_chains(nodes: Sequence[Node]) -> list[Node]:
    """A variance need not wait for its mean, nor a softmax's total for its maximum."""

    def shifted_by(index: int, reduction: str) -> int | None:
        """x, if that node is x minus this reduction of x."""
        if nodes[index].op != "sub":
            return None
        x, shift = nodes[index].inputs
        shift = nodes[shift].inputs[0] if nodes[shift].op == "detach" else shift
        return x if nodes[shift] == Node(ROW_REDUCTION, (x,), "float", reduction) else None

    def at_once(node: Node) -> Node:
        if node.op != ROW_REDUCTION:
            return node
        term, name, x = nodes[node.inputs[0]], "", None
        if node.reduction == "mean" and term.op == "mul" and len(set(term.inputs)) == 1:
            name, x = "variance", shifted_by(term.inputs[0], "mean")
        elif node.reduction == "sum" and term.op == "exp":
            name, x = "softmax_total", shifted_by(term.inputs[0], "max")
        return node if x is None else replace(node, inputs=(x,), detail=name)

    return list(map(at_once, nodes))


def _roots(outputs: Sequence[Output]) -> list[int]:
    return [x.node for x in outputs] + [x.quantized.global_scale for x in outputs if x.quantized]


def _as_returned(nodes: Sequence[Node], reduction: Node) -> Output:
    (source,) = reduction.inputs
    columns = nodes[source].columns or Columns()
    return Output(source, columns, _WIDEST[reduction.kind], reduction.reduction, 1)


def _as_stored(nodes: Sequence[Node], index: int) -> Output:
    """In the narrowest type that loses nothing."""
    node = nodes[index]
    assert node.columns is not None
    if node.op == "cast" and nodes[node.inputs[0]].columns:
        return Output(node.inputs[0], node.columns, node.detail)
    is_integer_sum = index == 0 and node.kind == "int"
    return Output(index, node.columns, "int32" if is_integer_sum else _WIDEST[node.kind])


def nodes_read(nodes: Sequence[Node], roots: Sequence[int], known: Collection[int]) -> list[int]:
    """Those that the roots need, where the `known` ones need nothing."""
    read = set(roots)
    for index in reversed(range(len(nodes))):
        if index in read and index not in known:
            read.update(nodes[index].inputs)
    return sorted(read)


def _value_to_carry(
    nodes: Sequence[Node],
    lengths: Sequence[int],
    roots: Sequence[int],
    reductions: Sequence[int],
    stored: Sequence[Output],
) -> int | None:
    """Of the values that hide the accumulator from `roots`, the one that moves the fewest bytes.

    A tie goes to the latest, which leaves the least to compute again.
    """
    read = nodes_read(nodes, roots, set(reductions))
    if 0 not in read:
        return None

    def traffic(index: int) -> int:
        output = _as_stored(nodes, index)
        trips = 1 if output in stored else 2
        return output.columns.width(trips * dtypes.BYTES[str(output.dtype)] << 32)

    early = (index for index in read if nodes[index].columns and not lengths[index])
    enough = [i for i in early if i == 0 or 0 not in nodes_read(nodes, roots, {*reductions, i})]
    return min(enough, key=lambda index: (traffic(index), -index))


def _extract(
    nodes: Sequence[Node], stand_ins: Mapping[int, Node], outputs: Sequence[Output]
) -> Program:
    """The program of these outputs. With stand-ins, it does not read its accumulator."""
    kept, numbers = [_UNREAD_ACCUMULATOR if stand_ins else nodes[0]], {0: 0}

    def add(node: Node) -> int:
        kept.append(node)
        return len(kept) - 1

    def place_among_blocks(reduction: Node) -> tuple[int, int]:
        column = add(Node("column_index", (), "int", columns=reduction.columns))
        size = add(Node("constant", (), "int", str(reduction.reduced_block)))
        block = add(Node("floordiv", (column, size), "int", columns=reduction.columns))
        return add(Node("row_index", (), "int")), block

    for index in nodes_read(nodes, _roots(outputs), stand_ins):
        if index or stand_ins:
            node = stand_ins.get(index, nodes[index])
            inputs = tuple(numbers[i] for i in node.inputs)
            if index in stand_ins and node.op == "blocks":
                inputs = place_among_blocks(nodes[index])
            numbers[index] = add(replace(node, inputs=inputs))
    return with_nodes(Program((), tuple(outputs), returns_tuple=True), kept, numbers)
