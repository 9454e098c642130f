"""The meaning of an epilogue program, in plain torch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qgemm.frontend.formats import dtypes
from qgemm.frontend.ir.ops import OPS
from qgemm.frontend.ir.program import ARGUMENTS, KEPT, WHOLE, Node, Program
from qgemm.frontend.ir.reductions import REDUCTIONS


def interpret(program: Program, acc: Tensor, leaves: Mapping[str, Any]) -> list[tuple[Tensor, Any]]:
    """The value behind each output, before any reduction or rounding, and its global scale.

    `leaves` holds each argument, and `row_index` and `group_index`, ready to broadcast against
    `acc`. Floats are computed in the accumulator's dtype, or else fp32.
    """
    working = {
        "float": acc.dtype if acc.is_floating_point() else torch.float32,
        "int": torch.int64,
        "bool": torch.bool,
    }
    values: list[Tensor] = []

    def spread(value: Tensor, width: int) -> Tensor:
        return value.expand(*acc.shape[:-1], width)

    def evaluate(node: Node) -> Tensor:
        inputs, dtype = [values[i] for i in node.inputs], working[node.kind]
        width = node.columns.width(acc.shape[-1]) if node.columns else 1
        match node.op:
            case "accumulator":
                return acc
            case "constant":
                exact = torch.float64 if node.kind == "float" else dtype
                return torch.tensor(node.constant, dtype=exact).to(acc.device, dtype)
            case "table":
                return _look_up(leaves[node.detail].to(dtype), inputs)
            case "blocks":
                return leaves[node.detail].to(dtype)[..., inputs[0], inputs[1]]
            case op if op in ARGUMENTS:
                return torch.as_tensor(leaves[node.detail], dtype=dtype, device=acc.device)
            case "row_index" | "group_index":
                return leaves[f"ql.{node.op}"]
            case "column_index":
                return torch.arange(width, device=acc.device)
            case "print":
                print(f"{node.detail}:", inputs[0].detach())
            case "cast":
                rounded = dtype if node.detail == "float32" else dtypes.from_name(node.detail)
                return inputs[0].to(rounded).to(dtype)
            case op if op in KEPT:
                source = program.nodes[node.inputs[0]].columns
                assert source is not None
                return _keep(node, spread(inputs[0], source.width(acc.shape[-1])))
            case "split_pairs":
                return spread(inputs[0], 2 * width)[..., int(node.detail) :: 2]
            case "join_pairs":
                return torch.stack([spread(x, width // 2) for x in inputs], -1).flatten(-2)
            case "split_halves":
                blocks, half = _blocks(program.nodes[node.inputs[0]], 2 * width)
                halves = spread(inputs[0], 2 * width).unflatten(-1, (blocks, 2, half))
                return halves[..., int(node.detail), :].flatten(-2)
            case "join_halves":
                shape = _blocks(node, width)
                parts = [spread(x, width // 2).unflatten(-1, shape) for x in inputs]
                return torch.stack(parts, -2).flatten(-3)
        return OPS[node.op].meaning(*inputs)

    for node in program.nodes:
        values.append(evaluate(node))
    results = [spread(values[o.node], o.columns.width(acc.shape[-1])) for o in program.outputs]
    global_scales = [o.quantized and values[o.quantized.global_scale] for o in program.outputs]
    return list(zip(results, global_scales, strict=True))


def _keep(node: Node, value: Tensor) -> Tensor:
    reduction, block = REDUCTIONS[node.reduction], node.reduced_block
    if not block:
        return reduction.along(value, -1)[..., None]
    blocks = value.unflatten(-1, (value.shape[-1] // block, block))
    return reduction.along(blocks, -1)[..., None].expand(blocks.shape).flatten(-2)


def _blocks(folded: Node, width: int) -> tuple[int, int]:
    """The number of blocks that a folded value has, and half the width of one."""
    return (1, width // 2) if folded.block == WHOLE else (width // folded.block, folded.block // 2)


def _look_up(table: Tensor, indices: list[Tensor]) -> Tensor:
    """Indices out of range land on a border of zeros."""
    bordered = torch.nn.functional.pad(table, (0, 1) * table.dim())
    pairs = zip(indices, table.shape, strict=True)
    return bordered[tuple(torch.where((i >= 0) & (i < size), i, size) for i, size in pairs)]
