"""The meaning of a spec, in plain torch, on any device."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from qgemm.compat import check_not_freed, is_materialized
from qgemm.frontend.arguments import Domain
from qgemm.frontend.call import Call, check_call, quantized_geometry
from qgemm.frontend.epilogue import SPREAD
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.quantizer import quantize_in_torch
from qgemm.frontend.formats.scales import boundaries, first_blocks, k_last, locate, take, to_blocked
from qgemm.frontend.ir.interpret import interpret
from qgemm.frontend.ir.program import Output, Program, output_name
from qgemm.frontend.ir.reductions import REDUCTIONS, top_of
from qgemm.frontend.memory import check_outputs
from qgemm.frontend.operands import Operand, sixteen_bit_type, sums_integers
from qgemm.frontend.packed.product import with_plain_b
from qgemm.frontend.spec import Spec
from qgemm.frontend.vectors import has_vectors, through_matrices
from qgemm.lowering.arithmetic import GROUP_ALIGNMENT


def reference(spec: Spec, tensors: Mapping[str, Any]) -> Any:
    """Computes in fp32, or in float64 for float64 operands. It reads offsets on the host."""
    spec, tensors = with_plain_b(spec, tensors)
    if has_vectors(spec, tensors):
        return through_matrices(partial(reference, spec), spec, tensors)
    return run_reference(check_call(spec, tensors))


def run_reference(call: Call) -> Any:
    if call.device.type == "meta":
        given = [call.arguments.get(output_name(i)) for i in range(len(call.results))]
        pairs = zip(given, call.results, strict=True)
        return call.pack([result.allocate("meta") if out is None else out for out, result in pairs])
    call = _unspread(_readable(call))
    with torch.autocast(call.device.type, enabled=False):
        groups, owned = _ownership(call)
        leaves = _leaves(call, call.program, call.domain("out"), groups)
        values = interpret(call.program, _accumulate(call, groups, owned), leaves)
        outputs = zip(call.program.outputs, values, strict=True)
        # Copies, since an output may share memory with an argument that another one returns.
        finished = [_finish(call, output, *value, owned).clone() for output, value in outputs]
    return call.pack([_deliver(call, i, value, owned) for i, value in enumerate(finished)])


def _readable(call: Call) -> Call:
    """Copies negated views and ZeroTensors, whose bits are not their value."""
    tensors = {name: x for name, x in call.arguments.items() if isinstance(x, Tensor)}
    plain = {name: x for name, x in tensors.items() if _is_plain(x)}
    for name, tensor in plain.items():
        check_not_freed(tensor, name)
    names = map(output_name, range(len(call.results)))
    check_outputs({name: plain.pop(name) for name in names if name in plain})
    copies = {name: x.clone() for name, x in plain.items() if not is_materialized(x)}
    return replace(call, arguments=call.arguments | copies)


def _unspread(call: Call) -> Call:
    """Moves groups that lie apart along K back to their offsets."""
    if SPREAD not in call.arguments:
        return call
    bounds = boundaries(call.arguments, call.shapes.k)
    group, offset, owned = locate(bounds[:-1], bounds.diff(), call.shapes.k)
    firsts = torch.nn.functional.pad(first_blocks(bounds, GROUP_ALIGNMENT), (0, 1))
    place = firsts[group] * GROUP_ALIGNMENT + offset
    moved = {x: k_last(x, take(k_last(x, call.arguments[x]), place, owned)) for x in "ab"}
    return replace(call, arguments=call.arguments | moved)


def _is_plain(tensor: Tensor) -> bool:
    """Whether it is a real tensor, and not a wrapper from a tracer or `torch.func`."""
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    return ordinary and torch.func.debug_unwrap(tensor) is tensor


def _spans(call: Call) -> list[slice]:
    """Each group's range of the ragged axis."""
    total = call.shapes.k if call.spec.varlen == "k" else call.shapes.m
    bounds = boundaries(call.arguments, total).tolist()
    return [slice(start, max(start, end)) for start, end in pairwise(bounds)]


def _ownership(call: Call) -> tuple[Tensor, Tensor]:
    """The group of each row, and whether it has one. Both are (..., m, 1)."""
    shapes, device = call.shapes, call.device
    if call.spec.varlen == "m":
        groups = _group_of_each(call, shapes.m)[:, None]
        return groups.clamp(min=0), groups >= 0
    groups = torch.arange(math.prod(shapes.batch), device=device).reshape(*shapes.batch, 1, 1)
    rows = torch.arange(shapes.m, device=device).expand(*shapes.batch, -1)
    counts = call.arguments["counts"][:, None] if call.spec.varlen == "masked" else shapes.m
    return groups, (rows < counts)[..., None]


def gather_rows(source: Tensor, index: Tensor) -> Tensor:
    tokens = source.shape[-2]
    bordered = torch.nn.functional.pad(source, (0, 0, 0, 1))
    index = torch.where((index >= 0) & (index < tokens), index, tokens).long()[..., None]
    batch = torch.broadcast_shapes(source.shape[:-2], index.shape[:-2])
    index = index.expand(*batch, -1, source.shape[-1])
    return bordered.expand(*batch, -1, -1).gather(-2, index)


def _gathered(call: Call, a: Tensor) -> Tensor:
    if not call.spec.gather:
        return a
    index = call.arguments["a_index"]
    return gather_rows(a.mT, index).mT if call.spec.varlen == "k" else gather_rows(a, index)


def _group_of_each(call: Call, total: int) -> Tensor:
    """Along the ragged axis; -1 outside every group."""
    groups = torch.full((total,), -1, device=call.device)
    for group, span in enumerate(_spans(call)):
        groups[span] = group
    return groups


def _groups_over(call: Call, domain: Domain) -> Tensor:
    """The group of each element, ready to broadcast."""
    if domain.ragged == "rows":
        return _group_of_each(call, domain.rows).clamp(min=0)[:, None]
    if domain.ragged == "columns":
        return _group_of_each(call, domain.columns).clamp(min=0)[None]
    return torch.arange(math.prod(domain.groups), device=call.device).view(*domain.groups, 1, 1)


def _operand(call: Call, operand: Operand) -> tuple[Tensor, Tensor | None]:
    """As the tensor cores take it, and any scale of the whole that is still to apply."""
    values, whole = operand.values(call.geometry(operand), call.arguments)
    if operand.name == "a":
        values = _gathered(call, values)
    if operand.prologue is None:
        return values, whole
    program, domain = operand.prologue.program, call.domain(operand.name)
    groups, exact = _groups_over(call, domain), values.dtype == torch.float64
    if whole is not None and whole.numel() == 1:
        values = values * whole.reshape(())
    elif whole is not None and whole.numel():
        leading = values.shape[:-2] or domain.groups
        values = values * whole.reshape(leading).expand(domain.groups).flatten()[groups]
    values = values.long() if operand.holds_integers else values if exact else values.float()
    leaves = _leaves(call, program, domain, groups)
    read = [leaves[name] for name, x in program.arguments.items() if x.op != "table"]
    read += [groups for node in program.nodes if node.op == "group_index"]
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (values, *read) if torch.is_tensor(x)))
    ((result, _),) = interpret(program, values.expand(*batch, -1, -1), leaves)
    if stated := program.outputs[0].dtype:
        result = result.to(dtypes.from_name(stated))
    result = result.to(values.dtype if exact else sixteen_bit_type(call.operands).dtype)
    if operand.name == "a" and call.spec.gather:  # an index out of range still adds nothing
        index, tokens = call.arguments["a_index"][..., None], call.arguments["a"].shape[-2]
        result = torch.where((index >= 0) & (index < tokens), result, 0)
    return result, None


def _accumulate(call: Call, groups: Tensor, owned: Tensor) -> Tensor:
    (a, a_whole), (b, b_whole) = (_operand(call, operand) for operand in call.operands)
    if sums_integers(call.operands):
        return _multiply(call, a.double(), b.double(), owned, call.spec.varlen).long()
    acc = _multiply(call, a, b, owned, call.spec.varlen)
    scales = [] if a_whole is None else [a_whole.reshape(())]
    if b_whole is not None and b_whole.numel() == 1:
        scales.append(b_whole.reshape(()))
    elif b_whole is not None and b_whole.numel():
        leading = b.shape[:-2] or call.shapes.groups
        scales.append(b_whole.reshape(leading).expand(call.shapes.groups).flatten()[groups])
    for scale in scales:  # a sum of nothing is zero, even where its scale is not finite
        acc = acc * torch.where(_has_terms(call), scale, 0)
    return acc + _second_product(call, owned).to(acc.dtype) if call.second else acc


def _second_product(call: Call, owned: Tensor) -> Tensor:
    a2, b2, varlen = call.arguments["a2"], call.arguments["b2"], call.spec.varlen
    if varlen == "m":
        b2 = b2.expand(*call.shapes.groups, -1, -1)
    return _multiply(call, a2, b2, owned, None if varlen == "k" else varlen)


def _has_terms(call: Call) -> Tensor:
    if call.spec.varlen != "k":
        return torch.tensor(call.shapes.k > 0, device=call.device)
    lengths = [span.stop - span.start for span in _spans(call)]
    return torch.tensor(lengths, device=call.device)[:, None, None] > 0


def _multiply(call: Call, a: Tensor, b: Tensor, owned: Tensor, varlen: str | None) -> Tensor:
    shapes = call.shapes
    dtype = torch.float64 if torch.float64 in (a.dtype, b.dtype) else torch.float32
    a = a.to(dtype)
    if varlen == "masked":
        a = torch.where(owned, a, 0)
    if varlen in (None, "masked"):
        return a @ b.to(dtype)
    acc = a.new_zeros((*shapes.batch, shapes.m, shapes.n))
    for group, span in enumerate(_spans(call)):
        if varlen == "m":
            acc[span] = a[span] @ b[group].to(dtype)
        else:
            assert varlen == "k", varlen
            acc[group] = a[:, span] @ b[span].to(dtype)
    return acc


def _leaves(call: Call, program: Program, domain: Domain, groups: Tensor) -> dict[str, Any]:
    rows = torch.arange(domain.rows, device=call.device)[:, None]
    leaves = {"ql.row_index": rows, "ql.group_index": groups}
    for name, node in program.arguments.items():
        value = call.arguments[name]
        if node.op == "scalar" and isinstance(value, Tensor):
            value = value.reshape(())
        elif node.op in ("per_row", "per_column"):
            if domain.ragged and value.dim() == 2 and len(value) != 1:  # one line for each group
                value = torch.nn.functional.pad(value, (0, 0, 0, 1))[groups.flatten()]
            else:
                value = torch.atleast_2d(value) if domain.ragged else value[..., None, :]
            value = value.mT if node.op == "per_row" else value
        leaves[name] = value
    return leaves


def _quantize(call: Call, output: Output, value: Tensor, whole: Tensor) -> Tensor:
    """The values or the scales of `ql.quantize`; narrow ones as uint8."""
    how, geometry = output.quantized, quantized_geometry(call.spec, output, call.shapes)
    assert how is not None
    bounds = boundaries(call.arguments, call.shapes.m) if geometry.ragged else None
    global_scale = whole.float() if how.quantizer.kind.global_scale else None
    k_last, along_k = (value, None) if how.axis else (value.mT, bounds)
    values, scales = quantize_in_torch(k_last, how.quantizer, global_scale, along_k, None)
    if how.part == "scales" and how.quantizer.blocked:
        return to_blocked(scales.view(torch.uint8), how.quantizer.kind, geometry, bounds)
    part = scales if how.part == "scales" else values
    part = part.view(torch.uint8) if part.element_size() == 1 else part
    return part if how.axis else part.mT


def _finish(call: Call, output: Output, value: Tensor, whole: Any, owned: Tensor) -> Tensor:
    """Mirrors, reduces or quantises a value."""
    if call.spec.symmetric:
        lower = torch.ones(value.shape[-2:], dtype=torch.bool, device=value.device).tril()
        return torch.where(lower, value, value.mT)
    if output.quantized:
        return _quantize(call, output, torch.where(owned, value, 0), whole)
    if output.reduction is None:
        return value
    if output.k:
        return top_of(value, output.k)[output.dtype == "int64"]
    reduction = REDUCTIONS[output.reduction]
    if output.axis == 1:
        return reduction.along(value, -1)
    if call.spec.varlen == "m":
        parts = [reduction.along(value[span], 0) for span in _spans(call)]
        return torch.stack(parts) if parts else value[:0]
    return reduction.along(value, -2, owned)


def _deliver(call: Call, position: int, value: Tensor, owned: Tensor) -> Tensor:
    """Rounds a value and puts its owned rows in their places."""
    result, axis = call.results[position], call.program.outputs[position].axis
    if call.program.outputs[position].quantized:
        out = result.allocate(call.device)
        out.view(value.dtype).copy_(value)
        return out
    exact = axis is not None and not result.given and value.dtype == torch.float64
    if exact and result.dtype.is_floating_point:
        result = result._replace(dtype=torch.float64)
    value = value.to(result.dtype)
    out = call.arguments[output_name(position)] if result.given else result.allocate(call.device)
    if axis == 0:
        return out.copy_(value)
    if not result.given:
        out.zero_()
    if not call.spec.scatter:
        return out.copy_(
            torch.where(owned if value.dim() == owned.dim() else owned[..., 0], value, out.clone())
        )
    index = call.arguments["out_index"].long().expand(owned.shape[:-1])
    kept = owned[..., 0] & (index >= 0) & (index < out.shape[len(call.shapes.batch)])
    out[(*kept.nonzero(as_tuple=True)[:-1], index[kept])] = value[kept]
    return out
