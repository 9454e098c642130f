"""Dense products of DTensors. Each dimension of the mesh splits one axis of the product."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.call import Call, check_call
from qgemm.frontend.ir.program import Program
from qgemm.frontend.ir.reductions import REDUCTIONS
from qgemm.frontend.spec import Spec, waiting_for_b
from qgemm.torch.operators import arguments_read, as_tuple, with_program

# Axes count from the result's end, so batches are -3 and below.
_ROWS, _COLUMNS, _K, _RANK, _TOP = -2, -1, 0, 1, 2
_TAILS = {
    "a": (_ROWS, _K),
    "b": (_K, _COLUMNS),
    "a2": (_ROWS, _RANK),
    "b2": (_RANK, _COLUMNS),
    "tile": (_ROWS, _COLUMNS),
    "per_row": (_ROWS,),
    "top": (_ROWS, _TOP),
    "per_column": (_COLUMNS,),
    "scalar": (),
    "table": (),
}
_SUMMED = "ql.summed"


def is_sharded(tensors: Mapping[str, Any]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # without it, there are no DTensors
    return module is not None and any(isinstance(x, module.DTensor) for x in tensors.values())


def _axes(role: str, rank: int) -> tuple[int, ...]:
    """The product's axis that each dimension of a tensor runs along."""
    tail = _TAILS[role]
    return (*range(len(tail) - rank - 2, _ROWS), *tail) if tail else ()


def sharded_product(
    spec: Spec, tensors: Mapping[str, Any], local_product: Callable[[Spec, dict[str, Any]], Any]
) -> Any:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    call = _check(spec, tensors)
    arguments, program, mesh = arguments_read(call), call.program, call.arguments["a"].device_mesh
    split = [_axis_to_split(call, dimension) for dimension in range(mesh.ndim)]
    batch = dict(zip(_axes("tile", len(call.shapes.batch) + 2), call.shapes.batch, strict=False))

    def placements(role: str, shape: Any, axes: list[Any], otherwise: Any) -> list[Any]:
        """`otherwise` is for a split axis which the tensor lacks, or broadcasts along."""
        own = _axes(role, len(shape))
        dimensions = {x: i for i, x in enumerate(own) if shape[i] == batch.get(x, shape[i])}
        return [
            Replicate() if x is None else Shard(dimensions[x]) if x in dimensions else otherwise
            for x in axes
        ]

    def to_local(value: Any, role: str, axes: list[Any]) -> Any:
        if not isinstance(value, DTensor):
            return value
        moved = value.redistribute(mesh, placements(role, value.shape, axes, Replicate()))
        return moved.to_local(grad_placements=placements(role, value.shape, axes, Partial()))

    def from_local(value: Tensor, role: str, like: Any) -> Any:
        where = placements(role, like.shape, axes, Partial())
        return DTensor.from_local(value, mesh, where, shape=like.shape, stride=like.strides)

    axes, name = split, call.epilogue.name
    local = {x: to_local(arguments[x], x, split) for x in ("a", "b", *call.second)}
    if list(arguments["b"].placements) != placements("b", arguments["b"].shape, split, Replicate()):
        spec = waiting_for_b(spec)
    if _K in split and len(program.nodes) + len(program.outputs) > 2:
        # The epilogue must see the whole sum, so it runs afterwards, on an empty K.
        exact = torch.promote_types(local["a"].dtype, torch.float32)
        plain = check_call(
            Spec(out_dtype=exact, constant_b=spec.constant_b), {x: arguments[x] for x in "ab"}
        )
        summed = from_local(local_product(plain.spec, local), "tile", plain.results[0])
        axes = [None if axis == _K else axis for axis in split]
        arguments[_SUMMED], program = summed, _reading_a_tile(program)
        local = {"a": local["a"].detach()[..., :0], "b": local["b"].detach()[..., :0, :]}
    local |= {x: to_local(arguments[x], node.op, axes) for x, node in program.arguments.items()}
    results = as_tuple(local_product(with_program(spec, name, program), local))
    triples = zip(results, program.outputs, call.results, strict=True)
    return call.pack([from_local(x, o.role, like) for x, o, like in triples])


def _check(spec: Spec, tensors: Mapping[str, Any]) -> Call:
    from torch.distributed.tensor import DTensor

    call = check_call(spec, tensors)
    dense = not (spec.varlen or spec.gather or spec.a_scale or spec.b_scale or spec.b_dtype)
    if len(call.functions) > 1 or any(node.op == "blocks" for node in call.program.nodes):
        raise SpecError(
            "DTensors cannot be combined with a prologue or ql.Blocks; pass their to_local() parts"
        )
    allocated = not any(result.given for result in call.results)
    if not (dense and allocated) or any(output.quantized for output in call.program.outputs):
        raise SpecError(
            "DTensors need a dense product without gather, scales, out or ql.quantize; pass "
            "their to_local() parts instead"
        )
    for name, value in arguments_read(call).items():
        if isinstance(value, Tensor) and not isinstance(value, DTensor):
            raise SpecError(f"{name} is a plain tensor; beside a DTensor it needs to be one too")
        if isinstance(value, DTensor) and value.device_mesh != call.arguments["a"].device_mesh:
            raise SpecError(f"{name} is on {value.device_mesh}; it needs to be on a's mesh")
    return call


def _axis_to_split(call: Call, dimension: int) -> int | None:
    """The first sharded axis that the epilogue allows. Other shards are all-gathered."""
    for name in "ab":
        operand = call.arguments[name]
        placement = operand.placements[dimension]
        if placement.is_shard():
            axis = _axes(name, operand.dim())[placement.dim]
            if _can_split(call, axis, math.prod(operand.device_mesh.shape)):
                return axis
    return None


def _can_split(call: Call, axis: int, ranks: int) -> bool:
    program = call.program
    if call.spec.symmetric:
        return False
    if axis == _K:
        return not call.second  # which every rank would add
    if axis == _COLUMNS and program.kept:
        return False
    position = {_ROWS: "row_index", _COLUMNS: "column_index"}.get(axis, "group_index")
    across = {_ROWS: 0, _COLUMNS: 1}.get(axis)
    split = [REDUCTIONS[o.reduction] for o in program.outputs if o.reduction and o.axis == across]
    reads_position = any(node.op == position for node in program.nodes)
    if reads_position or not all(reduction.adds_across_ranks for reduction in split):
        return False
    if axis != _COLUMNS or all(columns.exponent == 0 for columns in program.widths):
        return True
    # Partners must stay on one rank: pairs do where the shards are equal, and halves never.
    narrowest = min(columns.exponent for columns in program.widths)
    whole_pairs = call.shapes.n % (ranks << max(-narrowest, 0)) == 0
    return whole_pairs and not any(columns.folds for columns in program.widths)


def _reading_a_tile(program: Program) -> Program:
    """The same program, with its accumulator's value coming as an argument."""
    accumulator, *rest = program.nodes
    tile = replace(accumulator, op="tile", detail=_SUMMED)
    moved = [replace(node, inputs=tuple(i + 1 for i in node.inputs)) for node in rest]
    outputs = tuple(replace(output, node=output.node + 1) for output in program.outputs)
    return Program((accumulator, tile, *moved), outputs, program.returns_tuple)
