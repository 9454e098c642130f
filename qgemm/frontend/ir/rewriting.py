"""Keeps a program's outputs pointing at their values when its nodes are rewritten."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qgemm.frontend.ir.program import Node, Output, Program


def with_nodes(program: Program, nodes: Sequence[Node], number: Mapping[int, int]) -> Program:
    """`number` gives each old node's place among the new ones."""

    def moved(output: Output) -> Output:
        how = output.quantized
        how = how and how._replace(global_scale=number[how.global_scale])
        return replace(output, node=number[output.node], quantized=how)

    return replace(program, nodes=tuple(nodes), outputs=tuple(map(moved, program.outputs)))
