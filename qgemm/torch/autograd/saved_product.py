"""One product on autograd's graph: what it saves, and its backward pass through the epilogue."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm.errors import PlanError, SpecError
from qgemm.frontend.call import SCALE_KEYS, Call
from qgemm.frontend.epilogue import PRODUCT_KEYS, Epilogue, TracedEpilogue, epilogue
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.scales import boundaries
from qgemm.frontend.ir.blocks import Blocks, blocks_of
from qgemm.frontend.ir.gradient import (
    ACCUMULATOR,
    REBUILT,
    Backward,
    Part,
    VjpRequest,
    derive,
    key_for,
    value_to_keep,
)
from qgemm.frontend.ir.program import Columns, Output, Program
from qgemm.frontend.ir.reductions import REDUCTIONS, backward_reads
from qgemm.frontend.operands import sixteen_bit_type
from qgemm.frontend.shapes import Shapes
from qgemm.frontend.sizes import known, known_shape
from qgemm.frontend.spec import Spec, variant
from qgemm.planner.plan import Plan
from qgemm.torch.autograd.fp8_outputs import can_quantize, quantizing, without
from qgemm.torch.autograd.operand_gradients import (
    GROUP_KEYS,
    Like,
    Matmul,
    Product,
    cast,
    empty_product,
    gradient_of_second,
    groups_of,
)
from qgemm.torch.autograd.operand_values import OperandValues, is_quantized
from qgemm.torch.fp8 import ACTIVATIONS, WEIGHTS, with_fp8_operands
from qgemm.torch.operators import arguments_read, as_tuple, with_program
from qgemm.values import ceil_div

Gradients = Sequence[Tensor | None]

_STRAIGHT_THROUGH = "the FP8 modules of qgemm.torch train through quantising"


@epilogue
def _maxima(
    acc: ql.Value, value: ql.Tile, row: ql.PerRow | None = None, column: ql.PerColumn | None = None
) -> Any:
    chosen: Any = value == (column if row is None else row)
    return chosen.to(torch.bool), ql.sum(chosen, axis=0 if row is None else 1)


class Forward(NamedTuple):
    outputs: tuple[Tensor, ...]
    fed: dict[str, Tensor]  # the last returned value, as the next product takes it
    made: dict[str, Tensor]  # operands that were made on the way, and may need saving


class SavedProduct:
    """A product's backward pass. It holds no tensor, so saved-tensor hooks see all that is saved.

    `wanted` names the tensors that need gradients, and `matmul` runs the products of both passes.
    With `feeds`, the last output is the next product's `a`, and with `rebuilds` the backward pass
    recomputes it. `extends` allows one more output, for the backward pass to read; without it,
    that pass may repeat the product.
    """

    def __init__(
        self,
        call: Call,
        wanted: Collection[str],
        matmul: Matmul,
        *,
        fp8: bool = False,
        extends: bool = True,
        feeds: bool = False,
        rebuilds: bool = False,
    ) -> None:
        arguments, program = arguments_read(call), call.program
        self.names = [name for name, value in arguments.items() if isinstance(value, Tensor)]
        self._defaults = {name: x for name, x in arguments.items() if not isinstance(x, Tensor)}
        self.wanted = {name: Like.of(arguments[name]) for name in self.names if name in wanted}
        self.matmul, self._fp8, self.returned = matmul, fp8, len(program.outputs)
        self.returns_tuple = program.returns_tuple
        self.is_new = True  # until its first call
        self._feeding: Spec | None = None  # `spec`, if it also quantises the next product's a
        self._derived: dict[Any, Backward] = {}
        self._name, self._shapes = call.epilogue.name, call.shapes
        quantized = [operand.name for operand in call.operands if is_quantized(operand)]
        self.quantized_wanted = [n for n in self.wanted if n in SCALE_KEYS or n in quantized]
        self.values = a, b = tuple(OperandValues(call, x, matmul) for x in call.operands)
        self.decoded = bool(quantized) or a.has_prologue or b.has_prologue
        self.sources = {  # the wanted tensors that each operand's values follow from
            name: [n for n in (name, *x.arguments) if n in self.wanted and n not in quantized]
            for name, x in zip("ab", self.values, strict=True)
        }
        self._second = call.second
        self._product_keys = (*PRODUCT_KEYS, *call.second, *a.arguments, *b.arguments)
        self._dtype = _gradient_dtype(call)
        self._exact = dtypes.name_of(torch.promote_types(self._dtype, torch.float32))
        self._request = self._make_request(call, feeds, rebuilds)
        if extends:
            self._keep_a_value(call)
        self.spec = with_program(call.bare_spec, self._name, self.program)
        self._reads = self._names_read()
        self._value_keys, self._gradient_keys = (
            [key_for(self.program, kind, i) for i in range(len(self.program.outputs))]
            for kind in ("value", "gradient")
        )
        self._dtypes = {name: dtypes.from_name(dtype) for name, dtype in self._request.wanted}

    @property
    def program(self) -> Program:
        return self._request.program

    def multiply(self, spec: Spec, tensors: dict[str, Any], plan: Plan | None = None) -> Any:
        """`matmul`, in FP8 if the forward product is."""
        if self._fp8 and not torch.is_grad_enabled():
            return self._in_fp8(spec, tensors, WEIGHTS)
        return self.matmul(spec, tensors, plan, self._fp8)  # which a second derivative can follow

    def multiply_for_b(self, spec: Spec, tensors: dict[str, Any]) -> Any:
        """The same for b's gradient, the product of the input and the accumulator's gradient."""
        if not self._fp8 or torch.is_grad_enabled():
            return self.matmul(spec, tensors)
        if spec.varlen:
            return self._in_fp8(spec, tensors, ACTIVATIONS)
        # Transposed, it has the input as its b, in square blocks, which promote fastest.
        transposed = variant(spec, out_layout="row" if spec.out_layout == "col" else "col")
        return self._in_fp8(transposed, {"a": tensors["b"].mT, "b": tensors["a"].mT}, WEIGHTS).mT

    def _in_fp8(self, spec: Spec, tensors: dict[str, Any], b_scale: str) -> Any:
        if "a_scale" in tensors:  # and so a no longer shows the product's dtype
            spec = variant(spec, out_dtype=spec.out_dtype or self._dtype)
        return self.matmul(*with_fp8_operands(spec, tensors, b_scale))

    def quantize_fed(self, call: Call, stored: bool) -> None:
        """Has the epilogue quantise the next product's `a`, and store it only if it is read."""
        last, dtype = self.returned - 1, call.results[self.returned - 1].dtype
        output = self.program.outputs[last]
        plain = not (call.shapes.batch or self.spec.batch_invariant or self.spec.varlen == "k")
        if self._fp8 and plain and can_quantize(self.program, output, call.shapes.n):
            rounded = dtypes.name_of(dtype) if dtype.itemsize == 2 else None
            program = quantizing(self.program, output, rounded)
            stored |= self._value_keys[last] in self._reads
            program = program if stored else without(program, last)
            self._feeding = with_program(self.spec, self._name, program)

    def run(self, given: dict[str, Any], plan: Plan | None) -> Forward:
        last = self.returned - 1
        if self._feeding is None:
            outputs = as_tuple(self.multiply(self.spec, given, plan))
            return Forward(outputs, {"a": outputs[last]}, {})
        *results, values, scales = self.multiply(self._feeding, given)
        if len(results) < len(self.program.outputs):
            results.insert(last, values)
        return Forward(tuple(results), {"a": values, "a_scale": scales}, {})

    def restored(self, saved: dict[str, Any]) -> dict[str, Any]:
        """What was saved, as the backward pass takes it."""
        return saved

    def _make_request(self, call: Call, feeds: bool, rebuilds: bool) -> VjpRequest:
        program, last = call.program, self.returned - 1
        operands = any(self.sources.values()) or self.wanted.keys() & call.second
        wanted = {ACCUMULATOR: dtypes.name_of(self._dtype)} if operands else {}
        for name, node in program.arguments.items():
            if like := self.wanted.get(name):
                whole = node.op == "tile" and known_shape(like.shape[:-2], call.shapes.batch)
                wanted[name] = dtypes.name_of(like.dtype) if whole else self._exact
        if rebuilds:
            wanted[REBUILT] = dtypes.name_of(call.results[last].dtype)
        seeded = [
            position
            for position, output in enumerate(program.outputs)
            if call.results[position].dtype.is_floating_point and not output.quantized
        ]
        # A gradient that compares elements with their reduction cannot take them rounded: a
        # softmax from rounded logits would not sum to one.
        least = dtypes.from_name(self._exact) if _compares(program) else self._dtype
        known = [
            position
            for position in seeded
            if program.outputs[position].is_matrix
            and program.nodes[program.outputs[position].node].kind == "float"
            and not (program.kept and program.nodes[program.outputs[position].node].columns is None)
            and call.results[position].dtype.itemsize >= least.itemsize
            and not (rebuilds and position == last)
        ]
        ragged, fed = call.spec.varlen in ("m", "masked"), last if feeds else None
        return VjpRequest(program, tuple(wanted.items()), tuple(seeded), tuple(known), ragged, fed)

    def _keep_a_value(self, call: Call) -> None:
        request, program = self._request, call.program
        exact = _compares(program)
        stored = [
            r.dtype for r, o in zip(call.results, program.outputs, strict=True) if o.is_matrix
        ]
        if request.feeds is None and (exact or not stored):
            return  # the user chose not to store a matrix, so the backward pass recomputes it
        wide = exact or any(dtype.itemsize > self._dtype.itemsize for dtype in stored)
        dtype = self._exact if wide else dtypes.name_of(self._dtype)
        index = value_to_keep(request, dtype)
        if index is None:
            return
        node, position = program.nodes[index], self.returned - 1
        dtype = {"float": dtype, "int": "int64", "bool": "bool"}[node.kind]
        last = program.outputs[position]
        held = last.is_matrix and dtypes.name_of(call.results[position].dtype) == dtype
        if last.node != index or not held:
            kept = Output(index, node.columns or Columns(), dtype)
            program = replace(program, outputs=(*program.outputs, kept), returns_tuple=True)
            position += 1
        self._request = request._replace(program=program, known=(*request.known, position))

    def _names_read(self) -> set[str]:
        backward = derive(self._request, self._name)
        reads = {*backward.reads, *GROUP_KEYS, "a_index"}
        if self._chooses_again:
            reads.update(self.names)
        for position, output in enumerate(self.program.outputs):
            if output.k and output.dtype == "int64":
                reads.add(key_for(self.program, "value", position))
        if backward.recomputes:
            reads.update(self._product_keys)
        pairs = zip(self._second, reversed(self._second), strict=True)
        reads.update(other for name, other in pairs if name in self.wanted)
        for name, own, other in zip("ab", self.values, reversed(self.values), strict=True):
            if self.sources[name]:
                reads.update(other.keys, own.keys if own.has_prologue else ())
        return reads

    @property
    def repeats_product(self) -> bool:
        """Whether the backward pass through the epilogue runs the forward product again."""
        return self._chooses_again or derive(self._request, self._name).recomputes

    @property
    def _chooses_again(self) -> bool:
        """Whether it must find which elements a maximum took, or a `topk` without its indices."""
        outputs = self.program.outputs
        lacks_indices = any(x.k and replace(x, dtype="int64") not in outputs for x in outputs)
        return lacks_indices or _backward_reads(self.program, "chosen")

    def numbers_in(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {n: x if given.get(n) is None else given[n] for n, x in self._defaults.items()}

    def to_save(
        self, tensors: Mapping[str, Tensor], outputs: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        values = zip(self._value_keys, outputs, strict=True)
        return {name: x for name, x in (*tensors.items(), *values) if name in self._reads}

    def through_epilogue(
        self, saved: dict[str, Any], gradients: Gradients, fused: Product | None = None
    ) -> dict[str, Tensor]:
        """The gradients of the accumulator and the epilogue's arguments.

        `fused` is the product that gives the last output's gradient. The backward epilogue then
        runs in its kernel, and that gradient is never stored.
        """
        program = self.program
        seeded = tuple(i for i, gradient in enumerate(gradients) if gradient is not None)
        backward = self._derive(seeded, fused is not None)
        arguments = saved | {self._gradient_keys[i]: gradients[i] for i in seeded}
        for position in seeded:
            output = program.outputs[position]
            if backward_reads(output.reduction) == "chosen":
                self._share_among_maxima(position, arguments)
            elif output.k:
                self._spread_over_top(position, arguments)
            elif output.reduction and REDUCTIONS[output.reduction].averages:
                key = self._gradient_keys[position]
                arguments[key] = arguments[key] / self._elements_reduced(output, arguments)
        try:
            results = self._run(backward, arguments, fused)
        except (PlanError, SpecError):
            if fused is None:
                raise
            # Beside a much narrower accumulator, an epilogue's tiles may fit no kernel.
            gradient, last = self.multiply(*fused), self.returned - 1
            earlier = gradients[last]
            gradient = gradient if earlier is None else gradient + earlier
            gradients = [*gradients[:last], gradient, *gradients[last + 1 :]]
            return self.through_epilogue(saved, gradients)
        found: dict[str, Tensor] = {}
        for part in backward.parts:
            term = self._term(part, results, arguments)
            found[part.name] = found[part.name] + term if part.name in found else term
        return found

    def through_second_product(
        self, saved: dict[str, Any], d_acc: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Its operands' gradients, and those of any second product that a's gradient takes."""
        found = {
            name: gradient_of_second(name, self.spec, saved, d_acc, self.wanted[name], self.matmul)
            for name in self._second
            if name in self.wanted
        }
        return found, {}

    def _derive(self, seeded: tuple[int, ...], fused: bool) -> Backward:
        if (seeded, fused) not in self._derived:
            request = self._request._replace(seeded=seeded, fused=fused)
            self._derived[seeded, fused] = derive(request, self._name)
        return self._derived[seeded, fused]

    def refusal(self, gradients: Gradients, unasked: Collection[str]) -> str | None:
        """Why this backward pass cannot be done, if it cannot."""
        for name in self.quantized_wanted:
            if name not in unasked:
                return (
                    f"{name} requires a gradient, but quantised operands and their scales have "
                    f"none; detach it, or note that {_STRAIGHT_THROUGH}"
                )
        for output, gradient in zip(self.program.outputs, gradients, strict=True):
            if output.quantized and gradient is not None:
                return quantized_results_refusal(self._name)
        return None

    def _run(
        self, backward: Backward, arguments: dict[str, Any], fused: Product | None
    ) -> tuple[Tensor, ...]:
        if backward.epilogue is None:
            return ()
        if fused is None and not backward.recomputes:
            return self._pass(backward.epilogue, self._shapes, arguments)
        spec, tensors = fused or self._forward_product(arguments)
        tensors = tensors | {name: arguments[name] for name in backward.epilogue.keys}
        return as_tuple(self.multiply(variant(spec, epilogue=backward.epilogue), tensors))

    def _forward_product(self, arguments: Mapping[str, Any]) -> Product:
        """Its `b` may only just have been made again, by a checkpoint or a saved-tensor hook."""
        tensors = {name: value for name, value in arguments.items() if name in self._product_keys}
        return variant(self.spec, symmetric=False, out_layout="row", constant_b=False), tensors

    def _pass(
        self, epilogue: Epilogue | TracedEpilogue, shapes: Shapes, arguments: Mapping[str, Any]
    ) -> tuple[Tensor, ...]:
        read = {name: arguments[name] for name in epilogue.keys if name in arguments}
        like = next(value for value in read.values() if isinstance(value, Tensor))
        integers = isinstance(epilogue, TracedEpilogue) and epilogue.program.nodes[0].kind == "int"
        # A 16-bit product takes every layout without a copy.
        floats = torch.float64 if self._dtype == torch.float64 else torch.bfloat16
        like = like.new_empty(0, dtype=torch.int8 if integers else floats)
        spec, tensors = empty_product(epilogue, self.spec.varlen, shapes, like.detach())
        return self.matmul(spec, tensors | read | (groups_of(arguments) if spec.varlen else {}))

    @torch.no_grad()
    def _run_forward(self, outputs: tuple[Output, ...], arguments: Mapping[str, Any]) -> Any:
        """The forward product again, for other outputs."""
        program = replace(self.program, outputs=outputs, returns_tuple=True)
        spec, tensors = self._forward_product(arguments)
        tensors |= {name: arguments[name] for name in program.arguments}
        return self.multiply(with_program(spec, self._name, program), tensors)

    @torch.no_grad()
    def _find_maxima(self, output: Output, arguments: Mapping[str, Any]) -> tuple[Tensor, ...]:
        """Values and their maxima come from one launch, since two may round differently."""
        both = (Output(output.node, output.columns, self._exact), output)
        value, largest = self._run_forward(both, arguments)
        given = groups_of(arguments) | {"value": value, "row" if output.axis else "column": largest}
        return self._pass(_maxima, self._shapes._replace(n=value.shape[-1]), given)

    def _spread_over_top(self, position: int, arguments: dict[str, Any]) -> None:
        program, key = self.program, self._gradient_keys[position]
        wanted = replace(program.outputs[position], dtype="int64")
        if wanted in program.outputs:
            indices = arguments[self._value_keys[program.outputs.index(wanted)]]
        else:
            (indices,) = self._run_forward((wanted,), arguments)
        gradient = arguments[key]
        zeros = gradient.new_zeros((*gradient.shape[:-1], wanted.columns.width(self._shapes.n)))
        arguments[key] = zeros.scatter(-1, indices, gradient)

    def _elements_reduced(self, output: Output, arguments: Mapping[str, Any]) -> Any:
        """For each result of a reduction; one where there are none."""
        m = self._shapes.m
        if output.axis == 1:
            return torch.sym_max(output.columns.width(self._shapes.n), 1)
        if self.spec.varlen == "m":
            return boundaries(arguments, m).diff().clamp(min=1)[:, None]
        if self.spec.varlen == "masked":
            return arguments["counts"].clamp(max=m).clamp(min=1)[:, None]
        return torch.sym_max(m, 1)

    def _share_among_maxima(self, position: int, arguments: dict[str, Any]) -> None:
        program = self.program
        chosen, ties = self._find_maxima(program.outputs[position], arguments)
        gradient = self._gradient_keys[position]
        arguments[gradient] = arguments[gradient] / ties.clamp(min=1)
        arguments[key_for(program, "chosen", position)] = chosen

    def _term(self, part: Part, results: Sequence[Tensor], arguments: Mapping[str, Any]) -> Tensor:
        term = arguments[part.source] if isinstance(part.source, str) else results[part.source]
        if part.name in (ACCUMULATOR, REBUILT):
            return cast(term, self._dtypes[part.name])
        like = self.wanted[part.name]
        if indices := [results[i] for i in part.indices]:
            return like.fit(_sum_into_table(term, indices, like.shape))
        if (node := self.program.arguments[part.name]).op == "blocks":
            return like.fit(_sum_blocks(term, blocks_of(self.program, node), like.sum_dtype))
        if part.axis is not None:
            term = term.sum(part.axis - 2, dtype=like.sum_dtype)
        return like.fit(term.sum() if node.op == "scalar" else term)

    def unmirror(self, gradients: Gradients) -> Gradients:
        """A symmetric product's upper triangle is a copy, whose gradient the lower one takes."""
        if not self.spec.symmetric:
            return gradients
        return [None if g is None else g.tril() + g.mT.tril(-1) for g in gradients]


def quantized_results_refusal(epilogue: str) -> str:
    return (
        f"the results of ql.quantize in {epilogue} have no gradient; detach them, or note that "
        f"{_STRAIGHT_THROUGH}"
    )


def _gradient_dtype(call: Call) -> torch.dtype:
    """The accumulator's gradient is rounded to the type that the forward pass multiplied in."""
    wide = [x for x in call.operands if x.bits == 64 or (x.bits == 32 and not x.prologue)]
    element = max(wide, key=lambda x: x.bits).element if wide else sixteen_bit_type(call.operands)
    return element.dtype


def _backward_reads(program: Program, what: str) -> bool:
    return any(backward_reads(output.reduction) == what for output in program.outputs)


def _compares(program: Program) -> bool:
    """Whether its gradient sets elements against their reduction, with no product in between."""
    kept = (program.nodes[index].reduction for index in program.kept)
    return _backward_reads(program, "value") or any(map(backward_reads, kept))


def _sum_blocks(terms: Tensor, blocks: Blocks, dtype: torch.dtype) -> Tensor:
    for axis, size in ((-2, blocks.rows), (-1, blocks.columns)):
        if known(terms.shape[axis] <= size) and known(terms.shape[axis] > 0):
            terms = terms.sum(axis, keepdim=True, dtype=dtype)
        elif size > 1:
            count = ceil_div(terms.shape[axis], size)
            if not known((spare := count * size - terms.shape[axis]) == 0):
                terms = torch.nn.functional.pad(terms, (0, 0, 0, spare)[2 * (axis + 2) :])
            terms = terms.unflatten(axis, (count, size)).sum(axis, dtype=dtype)
    return terms


def _sum_into_table(terms: Tensor, indices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    place, inside = torch.zeros_like(indices[0]), torch.ones_like(indices[0], dtype=torch.bool)
    for index, size in zip(indices, shape, strict=True):
        place, inside = place * size + index, inside & (index >= 0) & (index < size)
    entries = math.prod(shape)
    total = terms.new_zeros(entries + 1)
    total.index_add_(0, torch.where(inside, place, entries).flatten(), terms.flatten())
    return total[:entries].view(*shape)
