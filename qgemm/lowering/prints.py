"""Removes `ql.print`, and the work that only it needs, so that a kernel is the same without it."""

from dataclasses import replace

from qgemm.frontend.call import Call
from qgemm.frontend.epilogue import TracedEpilogue
from qgemm.frontend.ir.rewriting import with_nodes
from qgemm.frontend.ir.trace import live_nodes


def without_prints(call: Call) -> Call:
    if not any(map(_prints, call.functions.values())):
        return call
    a, b = (replace(x, prologue=x.prologue and _silent(x.prologue)) for x in call.operands)
    return replace(call, epilogue=_silent(call.epilogue), operands=(a, b))


def _prints(function: TracedEpilogue) -> bool:
    return any(node.op == "print" for node in function.program.nodes)


def _silent(function: TracedEpilogue) -> TracedEpilogue:
    program = function.program
    roots = [output.node for output in program.outputs]
    roots += [output.quantized.global_scale for output in program.outputs if output.quantized]
    number = {old: new for new, old in enumerate(live_nodes(program.nodes, roots))}
    kept = (program.nodes[old] for old in number)
    nodes = tuple(replace(node, inputs=tuple(number[i] for i in node.inputs)) for node in kept)
    silent = with_nodes(program, nodes, number)
    only_printed = [name for name in program.arguments if name not in silent.arguments]
    return replace(function, program=silent, unread=(*function.unread, *only_printed))
