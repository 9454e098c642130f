"""A spec with its tensors, checked once: what the reference and the kernels both start from."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.arguments import Domain, as_seed, check_arguments, domain_of, seeds_of
from qgemm.frontend.epilogue import PRODUCT_KEYS, SPREAD, TracedEpilogue
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.scale_kinds import scale_kind
from qgemm.frontend.formats.scales import Geometry
from qgemm.frontend.ir.program import Columns, Output, Program, output_name
from qgemm.frontend.ir.widths import check_divisibility
from qgemm.frontend.operands import Operand, default_out_dtype, read_operands, sums_integers
from qgemm.frontend.second_product import SECOND_KEYS, check_second_product, second_keys
from qgemm.frontend.shapes import Shapes, measure
from qgemm.frontend.sizes import at_least, holds, same_shape
from qgemm.frontend.spec import Spec, functions_of
from qgemm.values import python_number, suggestion

INDEX_KEYS = ("batch_order", "cu_seqlens", "offs", "counts", "a_index", "out_index")
SCALE_KEYS = ("a_scale", "b_scale", "a_global_scale", "b_global_scale")


class Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    given: bool

    def allocate(self, device: torch.device | str) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def allocate_padded(self, device: torch.device | str, zeroed: bool) -> Tensor:
        """Also allocates the padding after the last line, which kernels may touch."""
        elements = max(size * stride for size, stride in zip(self.shape, self.strides, strict=True))
        make = torch.zeros if zeroed else torch.empty
        memory = make(elements * self.dtype.itemsize, dtype=torch.uint8, device=device)
        return memory.view(self.dtype).as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class Call:
    spec: Spec
    epilogue: TracedEpilogue
    arguments: dict[str, Any]  # without Nones, with defaults, and with a key for each of `out`
    operands: tuple[Operand, Operand]
    shapes: Shapes
    results: tuple[Result, ...]
    second: tuple[str, ...] = ()  # a2 and b2, if it has a second product

    @property
    def program(self) -> Program:
        return self.epilogue.program

    @property
    def device(self) -> torch.device:
        return self.arguments["a"].device

    @property
    def functions(self) -> dict[str, TracedEpilogue]:
        """By what each is a function of: "out" for the epilogue, "a" or "b" for a prologue."""
        return {"out": self.epilogue} | {x.name: x.prologue for x in self.operands if x.prologue}

    @property
    def read(self) -> list[str]:
        """The arguments that those functions read, and the operands of a second product."""
        names = (name for x in self.functions.values() for name in x.program.arguments)
        return [*dict.fromkeys(names), *self.second]

    @property
    def traced_spec(self) -> Spec:
        a, b = (operand.prologue for operand in self.operands)
        return replace(self.spec, epilogue=self.epilogue, a_prologue=a, b_prologue=b)

    @property
    def bare_spec(self) -> Spec:
        """With programs alone, which take exactly the arguments that they read."""
        a, b = (x.prologue and x.prologue.bare() for x in self.operands)
        return replace(self.spec, epilogue=self.epilogue.bare(), a_prologue=a, b_prologue=b)

    def domain(self, name: str) -> Domain:
        return domain_of(name, self.spec.varlen, self.shapes)

    def geometry(self, operand: Operand) -> Geometry:
        return operand.geometry(self.spec, self.arguments[operand.name], self.shapes.groups)

    def pack(self, outputs: list[Tensor]) -> Any:
        return tuple(outputs) if self.program.returns_tuple else outputs[0]


def check_call(spec: Spec, tensors: Mapping[str, Any], keep: frozenset[str] = frozenset()) -> Call:
    if not isinstance(spec, Spec):
        raise SpecError(f"spec is a {type(spec).__name__}; it needs to be a qgemm.Spec")
    if not isinstance(tensors, Mapping):
        raise SpecError(
            f"tensors is a {type(tensors).__name__}; it needs to be a dict such as "
            "{'a': a, 'b': b}"
        )
    second = second_keys(spec, tensors)
    _check_keys(spec, tensors)
    given = {name: value for name, value in tensors.items() if value is not None}
    out = given.pop("out", None)
    for name in ("a", "b", *INDEX_KEYS, *SCALE_KEYS):
        if name in given and not isinstance(given[name], Tensor):
            raise SpecError(f"{name} is a {type(given[name]).__name__}; it needs to be a tensor")
    _check_placement(given, given["a"].device)
    operands = read_operands(spec, given)
    _check_indices(given)
    shapes = measure(spec, given, operands)
    for operand in operands:
        operand.check_scales(operand.geometry(spec, given[operand.name], shapes.groups), given)
    if second:
        check_second_product(given, operands, shapes)

    traced = spec.epilogue.trace(given, keep, "int" if sums_integers(operands) else "float")
    program = traced.program
    outputs = _split_out(out, len(program.outputs))
    _check_placement(outputs, given["a"].device)
    functions = {"out": traced} | {x.name: x.prologue for x in operands if x.prologue}
    arguments = {**_defaults(functions.values(), given), **given, **outputs}
    check_divisibility(program, shapes.n)
    if spec.symmetric:
        _check_symmetric(program, shapes)
    for of, function in functions.items():
        arguments |= {name: python_number(arguments[name]) for name in function.program.arguments}
        arguments |= {name: as_seed(name, arguments[name]) for name in seeds_of(function.program)}
        check_arguments(function.program, arguments, domain_of(of, spec.varlen, shapes))
    for require in spec.epilogue.requirements(traced, given):
        require(arguments, 0 if spec.varlen in ("m", "masked") else shapes.m, shapes.n)
    results = tuple(
        _result(spec, output, output_name(i), arguments, shapes, default_out_dtype(operands))
        for i, output in enumerate(program.outputs)
    )
    return Call(spec, traced, arguments, operands, shapes, results, second)


def _defaults(functions: Iterable[TracedEpilogue], given: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, default in (item for function in functions for item in function.defaults):
        other = found.setdefault(name, default)
        if name not in given and repr(other) != repr(default):
            raise SpecError(
                f"{name} is missing: two functions share it, with defaults of {other} and {default}"
            )
    return found


def _split_out(out: Any, count: int) -> dict[str, Tensor]:
    if out is None:
        return {}
    parts = out if isinstance(out, tuple | list) else (out,)
    if len(parts) != count:
        raise SpecError(f"out holds {len(parts)} tensor(s), but the epilogue returns {count}")
    for part in parts:
        if not isinstance(part, Tensor | None):
            raise SpecError(f"out holds a {type(part).__name__}; it needs tensors")
    return {output_name(i): part for i, part in enumerate(parts) if part is not None}


def _check_keys(spec: Spec, tensors: Mapping[str, Any]) -> None:
    needed = {"a": "every product", "b": "every product"}
    allowed = ["out", "batch_order", *(key for x in functions_of(spec) for key in x.keys)]
    allowed += [*SECOND_KEYS, *tensors.keys() & {SPREAD}]
    if spec.varlen == "masked":
        needed["counts"] = "varlen='masked'"
        allowed.append("expected_rows")
    elif spec.varlen:
        offsets = "offs" if tensors.get("offs") is not None else "cu_seqlens"
        if offsets == "offs" and tensors.get("cu_seqlens") is not None:
            raise SpecError("both cu_seqlens and offs were given; pass one of them")
        needed[offsets] = f"varlen={spec.varlen!r}"
    for name, kind in (("a", scale_kind(spec.a_scale)), ("b", scale_kind(spec.b_scale))):
        allowed += [f"{name}_scale"] * bool(kind) + [f"{name}_global_scale"] * kind.global_scale
    if spec.gather:
        needed["a_index"] = "gather=True"
    if spec.scatter:
        needed["out_index"] = needed["out"] = "scatter=True"

    taken = dict.fromkeys([*needed, *allowed])
    for name, value in tensors.items():
        if name in taken or (value is None and name in PRODUCT_KEYS):
            continue
        problem = "is not used by this spec" if name in PRODUCT_KEYS else "is an unknown key"
        raise SpecError(
            f"{name!r} {problem} (it takes {', '.join(taken)}){suggestion(name, taken)}"
        )
    for name, reason in needed.items():
        if tensors.get(name) is None:
            alternative = " (or offs)" if name == "cu_seqlens" else ""
            raise SpecError(f"{name}{alternative} is missing: {reason} needs it")


def _check_placement(arguments: Mapping[str, Any], device: torch.device) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
            raise SpecError(f"{name} is sparse or nested; it needs to be a dense, strided tensor")
    check_devices(arguments, device, "a")


def check_devices(arguments: Mapping[str, Any], device: torch.device, owner: str) -> None:
    for name, x in arguments.items():
        if isinstance(x, Tensor) and x.device != device:
            raise SpecError(f"{name} is on {x.device}; it needs to be on {device}, with {owner}")


def _check_indices(given: Mapping[str, Any]) -> None:
    for name in INDEX_KEYS:
        if name in given and dtypes.name_of(given[name].dtype) not in dtypes.INDICES:
            raise SpecError(f"{name} has dtype {given[name].dtype}; it needs int32 or int64")
    expected = given.get("expected_rows", 0)
    if not isinstance(expected, numbers.Real) or not 0 <= float(expected) < float("inf"):
        raise SpecError(f"expected_rows is {expected!r}; it needs a Python number, 0 or more")


def _check_symmetric(program: Program, shapes: Shapes) -> None:
    if not holds(shapes.m == shapes.n):
        raise SpecError(
            f"symmetric=True needs a square result, but a and b give {shapes.m} x {shapes.n}"
        )
    reduces = program.kept or not all(output.is_matrix for output in program.outputs)
    if program.widths != {Columns()} or reduces:
        raise SpecError(
            "symmetric=True computes only the lower triangle, so it needs an element-wise "
            "epilogue; this one splits, joins, reduces or quantises"
        )


def _result(
    spec: Spec,
    output: Output,
    name: str,
    arguments: Mapping[str, Any],
    shapes: Shapes,
    default: torch.dtype,
) -> Result:
    out = arguments.get(name)
    width = output.columns.width(shapes.n)
    if output.quantized:
        if out is not None or spec.scatter:
            raise SpecError(
                f"{name} is quantised, so qgemm allocates it: it takes neither out nor scatter"
            )
        return _quantized_result(spec, output, name, shapes)
    moves = spec.scatter and output.axis != 0
    tail = {None: (shapes.m, width), 1: (shapes.m,), 0: (width,)}[output.axis]
    if output.k:
        if not holds(width >= output.k):
            raise SpecError(f"ql.topk has k = {output.k}, but its value has {width} columns")
        tail = shapes.m, output.k
    shape = (*(shapes.groups if output.axis == 0 else shapes.batch), *tail)
    stated = dtypes.from_name(output.dtype) if output.dtype else spec.out_dtype
    if out is None:
        if moves:
            raise SpecError(f"{name} is missing: scatter=True needs it")
        transposed = spec.out_layout == "col" and output.axis is None
        return Result(shape, _strides(shape, transposed), stated or default, False)

    if moves and out.dim() == len(shape):  # scatter's destination has any number of rows
        shape = (*shapes.batch, out.shape[len(shapes.batch)], *tail[1:])
    if not same_shape(out.shape, shape):
        raise SpecError(f"{name} has shape {tuple(out.shape)}; it needs {shape}")
    if out.dtype != (stated or out.dtype) or dtypes.name_of(out.dtype) not in dtypes.BYTES:
        needed = stated or f"one of {', '.join(dtypes.BYTES)}"
        raise SpecError(f"{name} has dtype {out.dtype}; it needs {needed}")
    if _overlaps_itself(out):
        raise SpecError(
            f"{name} has shape {shape} and strides {out.stride()}, so its elements share memory; "
            "it needs a place for each"
        )
    return Result(shape, out.stride(), out.dtype, True)


def quantized_geometry(spec: Spec, output: Output, shapes: Shapes) -> Geometry:
    """A result of `ql.quantize`, as the next product's operand."""
    assert output.quantized is not None
    m, width, axis = shapes.m, output.columns.width(shapes.n), output.quantized.axis
    groups = ("rows" if axis else "k", shapes.groups[0]) if spec.varlen == "m" else ()
    return Geometry(shapes.batch, *((m, width) if axis else (width, m)), *groups)


def _quantized_result(spec: Spec, output: Output, name: str, shapes: Shapes) -> Result:
    """The values or scales of `ql.quantize`, contiguous along the next product's K."""
    assert output.quantized is not None
    quantizer, axis, _, part = output.quantized
    geometry = quantized_geometry(spec, output, shapes)
    if not holds(geometry.k * quantizer.element.bits % 8 == 0):
        raise SpecError(
            f"{name} has {geometry.k} elements along axis {axis}; "
            f"{quantizer.element} needs them to fill bytes"
        )
    empty = quantizer.empty_values if part == "values" else quantizer.empty_scales
    like = empty(geometry, "meta")
    like = like if axis or (part == "scales" and quantizer.blocked) else like.mT
    dtype = dtypes.from_name(output.dtype) if output.dtype and part == "values" else like.dtype
    return Result(tuple(like.shape), like.stride(), dtype, False)


def _strides(shape: tuple[int, ...], transposed: bool) -> tuple[int, ...]:
    order = list(reversed(range(len(shape))))
    if transposed:
        order[:2] = order[1], order[0]
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis], step = step, step * at_least(shape[axis], 1)
    return tuple(strides)


def _overlaps_itself(tensor: Tensor) -> bool:
    if not all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride())):
        return False  # symbols have no order; the operator checks again as it runs
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False
