"""The scales that do not vary along K, and so multiply the accumulator as the epilogue reads it."""

import operator
from functools import reduce
from typing import Any

from qgemm.backends.common.epilogue.fragments import ROWS, Pair
from qgemm.backends.common.epilogue.subtile import SubTile
from qgemm.frontend.ir.program import Node
from qgemm.lowering.arithmetic import LoweredOperand
from qgemm.lowering.problem import GemmDesc


def _by_channel(operand: LoweredOperand) -> bool:
    return operand.scale.per_channel and operand.scale_at == "epilogue"


def row_scales(sub: SubTile) -> Pair | None:
    """The product of those that are the same all along a row; None if there are none."""
    arguments, work = sub.arguments, sub.work
    factors: list[Any] = []
    has_k = work.depth(arguments) > 0  # an empty sum is zero, even under an infinite scale
    for operand in arguments.desc.arithmetic.operands:
        key = operand.scale_key if operand.scale.per_tensor else operand.global_key
        if (tensor := arguments.tensors.get(key)) and not operand.prologue:
            factors.append(tensor.load(tensor.address(work.batch, 0), has_k))
    if not _by_channel(arguments.desc.arithmetic.a):
        return (product := reduce(operator.mul, factors), product) if factors else None
    tensor, within_tile = arguments.tensors["a_scale"], sub.row - work.row + (sub.lane >> 2)
    sources = (work.source_line(arguments, "a", within_tile + row) for row in ROWS)
    channels = (tensor.load(tensor.address(work.batch, row), has_k & (row >= 0)) for row in sources)
    top, bottom = (reduce(operator.mul, factors, channel) for channel in channels)
    return top, bottom


def column_scale(desc: GemmDesc) -> Node | None:
    """b's channel scales, which read like a `PerColumn` argument."""
    if not _by_channel(desc.arithmetic.b):
        return None
    return Node("per_column", (), "float", "b_scale", desc.program.accumulator)
