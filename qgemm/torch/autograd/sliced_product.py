"""The backward pass of a product that returns only reductions, a slice of the matrix at a time.

Its forward pass never stores the matrix, so the backward pass must not hold the matrix's gradient.
Each slice fills its own part of the gradients that run along the sliced axis, and the others are
summed in fp32.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import qgemm.language as ql
from qgemm.frontend.call import Call, check_call
from qgemm.frontend.epilogue import epilogue
from qgemm.frontend.ir.program import Output
from qgemm.frontend.ir.reductions import REDUCTIONS, backward_reads
from qgemm.frontend.shapes import Shapes
from qgemm.frontend.slicing import COLUMNS, ROWS, Along, Slicing, slices, slicing_of
from qgemm.runtime.modes import is_traced
from qgemm.torch.autograd.operand_gradients import Like, Matmul, cast, empty_product
from qgemm.torch.autograd.saved_product import Gradients, SavedProduct

# From a product, what it saved and its outputs' gradients, to its arguments' gradients.
Differentiate = Callable[[SavedProduct, dict[str, Any], Gradients], dict[str, Tensor]]

_UNKNOWN_SIZE = 16384  # stands for a size that a compiler keeps symbolic, which is never sliced
_CHOSEN_BYTES = 5  # of an element's exact value and its mask, which a maximum's gradient takes
_DIVISIBLE = ("sum", "mean", "logsumexp")  # an element's gradient needs no other element


@epilogue
def _added(acc: ql.Value, total: ql.Tile, term: ql.Tile) -> ql.Value:
    return (total + term).to(torch.float32)


def saved_product(
    call: Call, wanted: Collection[str], matmul: Matmul, **options: Any
) -> SavedProduct:
    """A sliced one, if the call suits that."""
    if cut := find_slices(call):
        return SlicedProduct(*cut, call, wanted, matmul, **options)
    return SavedProduct(call, wanted, matmul, **options)


def find_slices(call: Call) -> tuple[Slicing, list[slice]] | None:
    """Along the axis that leaves the smaller operand's gradient to be summed, if it can be cut."""
    shapes, outputs = call.shapes, call.program.outputs
    if not all(output.reduction for output in outputs):
        return None
    pairs = zip(outputs, call.results, strict=True)
    seeded = [output for output, result in pairs if result.dtype.is_floating_point]
    chooses = any(x.k or backward_reads(x.reduction) == "chosen" for x in seeded)
    element_bytes = max(call.arguments["a"].itemsize, 2) + _CHOSEN_BYTES * chooses
    m, n, batches = (
        size if type(size) is int else _UNKNOWN_SIZE
        for size in (shapes.m, shapes.n, math.prod(shapes.batch))
    )
    for axis in (ROWS, COLUMNS) if m > n else (COLUMNS, ROWS):
        lines, line_bytes = (shapes.m, shapes.n)[axis], (n, m)[axis] * batches * element_bytes
        if type(lines) is not int or len(slices(lines, line_bytes)) < 2:
            continue
        apart = all(output.axis != axis or output.reduction in _DIVISIBLE for output in seeded)
        if apart and (slicing := slicing_of(call, axis)):
            return slicing, slices(lines, line_bytes, slicing.step)
    return None


class SlicedProduct(SavedProduct):
    def __init__(
        self, slicing: Slicing, ranges: list[slice], *arguments: Any, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._slicing, self._ranges = slicing, ranges
        self._parts: dict[int, SavedProduct] = {}  # by their length
        self._reads.update(self.names)

    def by_slices(
        self, saved: dict[str, Any], gradients: Gradients, differentiate: Differentiate
    ) -> dict[str, Tensor]:
        outputs = self.program.outputs
        gradients = [
            g / self._elements_reduced(output, saved) if g is not None and _averages(output) else g
            for g, output in zip(gradients, outputs, strict=True)
        ]
        values = {key: i for i, key in enumerate(self._value_keys) if key in saved}
        arguments = {name: x for name, x in saved.items() if name not in values}
        found: dict[str, Tensor] = {}
        for lines in self._ranges:
            own = self._slicing.arguments(arguments, lines)
            part = self._part(own, lines)
            own |= {key: self._cut(saved[key], outputs[i], lines) for key, i in values.items()}
            arriving = [self._cut(g, x, lines) for g, x in zip(gradients, outputs, strict=True)]
            self._collect(found, differentiate(part, own, arriving), lines)
        return {name: cast(x, self.wanted[name].dtype) for name, x in found.items()}

    def _part(self, arguments: dict[str, Any], lines: slice) -> SavedProduct:
        length, spec = lines.stop - lines.start, self._slicing.spec
        if length not in self._parts:
            traced: Any = spec.epilogue
            sums = [
                replace(x, reduction="sum") if _averages(x) else x for x in traced.program.outputs
            ]
            traced = replace(traced, program=replace(traced.program, outputs=tuple(sums)))
            call = check_call(replace(spec, epilogue=traced), arguments)
            part = SavedProduct(call, self.wanted, self.matmul, fp8=self._fp8, extends=False)
            for name in part.wanted.keys() - self._slicing.along.keys():
                part.wanted[name] = part.wanted[name]._replace(dtype=part.wanted[name].sum_dtype)
            self._parts[length] = part
        return self._parts[length]

    def _cut(self, result: Any, output: Output, lines: slice) -> Any:
        """A slice's share of an output, or of its gradient."""
        if result is None or output.axis == self._slicing.axis:
            return result
        if self._slicing.axis == ROWS:
            return Along(len(self._shapes.batch)).of(result, lines)
        return result[..., output.columns.width(lines.start) : output.columns.width(lines.stop)]

    def _collect(self, found: dict[str, Tensor], terms: dict[str, Tensor], lines: slice) -> None:
        for name, term in terms.items():
            like = self.wanted[name]
            if along := self._slicing.along.get(name):
                if name not in found:
                    found[name] = _empty(like, term)
                along.of(found[name], lines).copy_(term)
            elif name not in found:
                found[name] = cast(term, like.sum_dtype)
            elif name in ("a", "b") and like.sum_dtype == torch.float32 and is_traced([term]):
                found[name] = self._add_in_a_kernel(found[name], term)
            elif torch.is_grad_enabled():
                found[name] = found[name] + term
            else:
                found[name] += term

    def _add_in_a_kernel(self, total: Tensor, term: Tensor) -> Tensor:
        """A compiler would fuse torch's additions into one, and hold every slice's term for it."""
        if total.stride(-2) == 1 and total.stride(-1) != 1:
            return self._add_in_a_kernel(total.mT, term.mT).mT
        *batch, m, n = total.shape
        shapes = Shapes(m, n, 0, tuple(batch), tuple(batch))
        spec, empty = empty_product(_added, None, shapes, total.new_empty(0, dtype=torch.bfloat16))
        return self.matmul(spec, empty | {"total": total, "term": term})


def _averages(output: Output) -> bool:
    return REDUCTIONS[str(output.reduction)].averages


def _empty(like: Like, beside: Tensor) -> Tensor:
    if like.layout == "col":
        return _empty(like.transposed, beside).mT
    return beside.new_empty(like.shape, dtype=like.dtype)
