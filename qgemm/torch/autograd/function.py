"""Runs a `BackwardPlan` forwards and backwards."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from qgemm import compat
from qgemm.frontend.call import check_call
from qgemm.frontend.ir.gradient import ACCUMULATOR, REBUILT
from qgemm.frontend.spec import Spec
from qgemm.runtime.ahead import backward_pass, compile_ahead
from qgemm.runtime.modes import is_traced
from qgemm.runtime.rehearsal import stand_in
from qgemm.torch.autograd.backward_plan import POSITIONS, BackwardPlan, Key, requiring_gradients
from qgemm.torch.autograd.operand_gradients import (
    Matmul,
    backward_rows,
    gradient_of_b,
    groups_of,
)
from qgemm.torch.autograd.refusal import refuse_gradient
from qgemm.torch.autograd.saved_product import Gradients, SavedProduct
from qgemm.torch.autograd.sliced_product import SlicedProduct, saved_product
from qgemm.torch.autograd.through_operands import through_operands
from qgemm.torch.operators import decode, matmul_operator, sum_rows
from qgemm.torch.siblings import compile_siblings

Numbers = list[dict[str, Any]]  # each product's arguments that are not tensors

_GATHERED_ROWS = Spec(varlen="m", gather=True)
_OPERANDS = ((0, "a"), (0, "b"), (1, "b"))


def record(bwd: BackwardPlan, *given: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """The results that the user asked for, from each product's arguments."""
    numbers, tensors = _inputs(bwd, given)
    if bwd.products[0].is_new:
        bwd.products[0].is_new = False
        _compile_both_passes(bwd, numbers, tensors)
    outputs, first = _Products.apply(bwd, numbers, *tensors), bwd.products[0]
    if len(bwd.products) == 1:
        return outputs[: first.returned]
    start = len(first.program.outputs)
    return *outputs[: first.returned - 1], *outputs[start : start + bwd.products[1].returned]


def rehearse(bwd: BackwardPlan, *given: Mapping[str, Any]) -> None:
    """Both passes on meta tensors, with a compact gradient for each result."""
    _rehearse(bwd, *_inputs(bwd, given))


def _inputs(bwd: BackwardPlan, given: Sequence[Mapping[str, Any]]) -> tuple[Numbers, list[Tensor]]:
    numbers = [product.numbers_in(own) for product, own in zip(bwd.products, given, strict=True)]
    return numbers, [given[position][name] for position, name in bwd.inputs]


def _compile_both_passes(bwd: BackwardPlan, numbers: Numbers, tensors: list[Tensor]) -> None:
    if not is_traced(tensors):
        shapes = (x.shape for x, key in zip(tensors, bwd.inputs, strict=True) if key[1] == "b")
        layer = *shapes, *((x.program, x.spec.varlen, *x.wanted) for x in bwd.products)
        compile_ahead(layer, tensors[0], lambda: _rehearse(bwd, numbers, tensors))
        if bwd.products[0].spec.varlen is None:
            compile_siblings(tensors[bwd.inputs.index((0, "a"))])


def _rehearse(bwd: BackwardPlan, numbers: Numbers, tensors: Sequence[Tensor]) -> None:
    outputs, saved = _forward(bwd, numbers, [stand_in(x) for x in tensors])
    arriving: list[Gradients] = []
    for product, results in zip(bwd.products, outputs, strict=True):
        returned = product.returned - (product is not bwd.products[-1])
        arriving.append([
            x.new_empty(x.shape) if i < returned and x.is_floating_point() and not output.quantized
            else None
            for i, (x, output) in enumerate(zip(results, product.program.outputs, strict=True))
        ])  # fmt: skip
    asked = {(i, name) for i, product in enumerate(bwd.products) for name in product.wanted}
    with backward_pass():
        _gradients(bwd, _by_product(numbers, tuple(saved), saved.values()), arriving, asked)


def _by_product(numbers: Numbers, keys: Sequence[Key], tensors: Any) -> list[dict[str, Any]]:
    arguments = [dict(own) for own in numbers]
    for (position, name), tensor in zip(keys, tensors, strict=True):
        arguments[position][name] = tensor
    return arguments


def _save(ctx: Any, bwd: BackwardPlan, numbers: Numbers, saved: dict[Key, Tensor]) -> None:
    ctx.bwd, ctx.numbers, ctx.keys = bwd, numbers, tuple(saved)
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)


def _forward(
    bwd: BackwardPlan, numbers: Numbers, tensors: Sequence[Tensor]
) -> tuple[list[tuple[Tensor, ...]], dict[Key, Tensor]]:
    """Each product's outputs, and what to save."""
    products, arguments = bwd.products, _by_product(numbers, bwd.inputs, tensors)
    positions = arguments[0].pop(POSITIONS, None)
    saved = {} if positions is None else {(0, POSITIONS): positions}
    outputs: list[tuple[Tensor, ...]] = []
    fed: dict[str, Tensor] = {}
    for position, (product, given) in enumerate(zip(products, arguments, strict=True)):
        results, fed, made = product.run(given | fed, bwd.plan)
        outputs.append(results)
        own = {name: x for name, x in given.items() if isinstance(x, Tensor)} | made
        if position and not bwd.rebuilds:
            own["a"] = outputs[0][products[0].returned - 1]
        kept = product.to_save(own, results)
        saved |= {(position, name): tensor for name, tensor in kept.items()}
    if bwd.combines:
        outputs[1] = (sum_rows(outputs[1][0], positions),)
    return outputs, saved


class _Products(torch.autograd.Function):
    """It returns every output of each product, so that a second derivative can reach saved ones."""

    @staticmethod
    def forward(
        ctx: Any, bwd: BackwardPlan, numbers: Numbers, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, saved = _forward(bwd, numbers, tensors)
        _save(ctx, bwd, numbers, saved)
        return tuple(tensor for results in outputs for tensor in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, None, *_backward(ctx, gradients)


def _is_asked_for(node: Any) -> bool:
    """`torch.autograd.grad` and `backward(inputs=...)` may want only some of the gradients."""
    try:
        return node is not None and compat.will_execute_node(node)
    except RuntimeError:  # as it does for a leaf that `torch.autograd.grad` will return
        return True


def _backward(ctx: Any, gradients: Gradients) -> list[Tensor | None]:
    bwd, remaining = ctx.bwd, iter(gradients)
    saved = _by_product(ctx.numbers, ctx.keys, ctx.saved_tensors)
    arriving = [
        product.unmirror(list(islice(remaining, len(product.program.outputs))))
        for product in bwd.products
    ]
    edges = dict(zip(bwd.inputs, ctx.next_functions, strict=True))
    for position, product in enumerate(bwd.products):
        given = [name for name in product.quantized_wanted if (position, name) in edges]
        unasked = [name for name in given if not _is_asked_for(edges[position, name][0])]
        if reason := product.refusal(arriving[position], unasked):
            return _refuse(bwd, gradients, reason)
    asked = {key for key in _OPERANDS if key in edges and _is_asked_for(edges[key][0])}
    return _gradients(bwd, saved, arriving, asked)


def _gradients(
    bwd: BackwardPlan, saved: list[dict[str, Any]], arriving: list[Gradients], asked: set[Key]
) -> list[Tensor | None]:
    operands = [name for name in "ab" if (0, name) in asked]

    def through(product: SavedProduct, own: dict[str, Any], seeds: Gradients) -> dict[str, Tensor]:
        own = product.restored(own)
        found = product.through_epilogue(own, seeds)
        through_operands(product, own, found, operands)
        return found

    first = bwd.products[0]
    with compat.autocast_disabled():
        if isinstance(first, SlicedProduct):
            found = [first.by_slices(saved[0], arriving[0], through)]
        elif len(bwd.products) == 1:
            found = [through(first, saved[0], arriving[0])]
        else:
            found = _through_second(bwd, saved, arriving, asked)
            through_operands(first, saved[0], found[0], operands)
    return [found[position].get(name) for position, name in bwd.inputs]


def _refuse(bwd: BackwardPlan, gradients: Gradients, reason: str) -> list[Tensor | None]:
    arriving = next((gradient for gradient in gradients if gradient is not None), None)
    likes = [bwd.products[position].wanted.get(name) for position, name in bwd.inputs]
    return [
        None if like is None or arriving is None else refuse_gradient(reason, arriving, *like[:2])
        for like in likes
    ]


def _through_second(
    bwd: BackwardPlan, saved: list[dict[str, Any]], arriving: list[Gradients], asked: set[Key]
) -> list[dict[str, Tensor]]:
    """Runs the first product's backward epilogue in the second's input-gradient product."""
    first, second = bwd.products
    late = second.through_epilogue(saved[1], arriving[1])
    if ACCUMULATOR not in late:
        return [first.through_epilogue(saved[0], arriving[0]), late]
    given, d_acc = saved[1], late.pop(ACCUMULATOR)
    late |= second.through_second_product(given, d_acc)[0]
    # The gradient of `combine` is a gather, which both backward products do as they load.
    gathered = {"a_index": saved[0]["a_index"]} if bwd.combines else {}
    spec, tensors = backward_rows(second.spec, given, d_acc)
    fused = (_GATHERED_ROWS, tensors | gathered) if bwd.combines else (spec, tensors)
    early = first.through_epilogue(saved[0], arriving[0], fused)
    if (1, "b") in asked:
        like, multiply = second.wanted["b"], second.multiply_for_b
        hidden = early.pop(REBUILT) if bwd.rebuilds else given["a"]
        if bwd.combines:
            swapped = groups_of(given) | gathered | {"a": d_acc}
            late["b"] = gradient_of_b(fused[0], swapped, hidden, like.transposed, multiply).mT
        else:
            given = given | {"a": hidden}
            late["b"] = gradient_of_b(second.spec, given, d_acc, like, multiply)
    return [early, late]


def differentiate_operator(matmul: Matmul) -> None:
    """Gives `qgemm::matmul` its gradient, for exported programs that are trained."""

    def setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        spec, arguments, _ = decode(*inputs)
        call, wanted = check_call(spec, arguments), requiring_gradients(arguments)
        product = saved_product(call, wanted, matmul, extends=False)
        kept = product.to_save({name: arguments[name] for name in product.names}, output)
        saved = {(0, name): tensor for name, tensor in kept.items()}
        _save(ctx, BackwardPlan.of(product), [product.numbers_in(arguments)], saved)

    matmul_operator.register_autograd(
        lambda ctx, gradients: (None, None, _backward(ctx, gradients)), setup_context=setup
    )
