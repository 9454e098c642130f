"""Turns a batch against one shared `b` into a single tall product, where nothing can tell.

Decoding (batch, 1, k) against a weight would otherwise spend a whole tile on each row.
"""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from qgemm.frontend.call import Call, Result
from qgemm.frontend.ir.program import output_name
from qgemm.frontend.shapes import Shapes

_BY_ROW = ("tile", "per_row")


def flatten_batches(call: Call) -> Call:
    """The same call on views of the same memory; `call` itself if there are no such views."""
    shapes, batches = call.shapes, math.prod(call.shapes.batch)
    if batches <= 1 or not shapes.m or _tells_batches_apart(call):
        return call
    rank, arguments = len(shapes.batch) + 1, dict(call.arguments)
    roles = {name: node.op for name, node in call.program.arguments.items()}
    by_row = {"a": 1} | {name: int(op == "tile") for name, op in roles.items() if op in _BY_ROW}
    by_row |= dict.fromkeys(call.second[:1], 1)
    shared = dict.fromkeys(("b", *call.second[1:]), 2)
    shared |= {name: 1 for name, op in roles.items() if op == "per_column"}
    for name, trailing in by_row.items():
        leading = arguments[name].shape[: arguments[name].dim() - trailing]
        whole = leading == (*shapes.batch, shapes.m)
        arguments[name] = _merged(arguments[name], rank) if whole else None
        if arguments[name] is None:
            return call
    for name, trailing in shared.items():
        leading = arguments[name].shape[:-trailing]
        if math.prod(leading) != 1:
            return call
        arguments[name] = arguments[name][(0,) * len(leading)]

    results = []
    for position, result in enumerate(call.results):
        name = output_name(position)
        rows = _merged(arguments[name] if result.given else result.allocate("meta"), rank)
        if rows is None:
            return call
        if result.given:
            arguments[name] = rows
        results.append(Result(tuple(rows.shape), rows.stride(), result.dtype, result.given))
    flat = Shapes(batches * shapes.m, shapes.n, shapes.k, (), ())
    return replace(call, arguments=arguments, shapes=flat, results=tuple(results))


def _tells_batches_apart(call: Call) -> bool:
    spec, program = call.spec, call.program
    return bool(
        spec.varlen
        or spec.gather
        or spec.scatter
        or spec.symmetric
        or spec.a_scale
        or spec.b_scale
        or spec.a_prologue
        or _prologue_has_batches(call)
        or "batch_order" in call.arguments
        or any(node.op in ("row_index", "group_index") for node in program.nodes)
        or any(output.axis == 0 or output.quantized for output in program.outputs)
    )


def _prologue_has_batches(call: Call) -> bool:
    """Whether b's prologue may give each batch another matrix."""
    prologue = call.operands[1].prologue
    if prologue is None:
        return False
    ranks = {"per_row": 1, "per_column": 1, "tile": 2, "blocks": 2}
    return any(
        node.op == "group_index"
        or (node.op in ranks and call.arguments[node.detail].dim() > ranks[node.op])
        for node in prologue.program.nodes
    )


def _merged(tensor: Tensor, rank: int) -> Any:
    """A view with the first `rank` dimensions as one, or None."""
    try:
        return tensor.detach().view(math.prod(tensor.shape[:rank]), *tensor.shape[rank:])
    except (RuntimeError, ValueError):  # the latter on meta tensors, inside torch.compile
        return None
