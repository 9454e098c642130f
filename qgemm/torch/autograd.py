"""Runs a tape forwards and backwards."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from qgemm import compat
from qgemm.frontend.call import check_call
from qgemm.frontend.gradient import ACCUMULATOR, REBUILT
from qgemm.frontend.spec import Spec
from qgemm.routing import sum_rows
from qgemm.torch.fp8 import multiply
from qgemm.torch.operand_gradients import backward_rows, gradient_of_a, gradient_of_b, groups_of
from qgemm.torch.operators import decode, matmul_operator
from qgemm.torch.refusal import refuse_gradient
from qgemm.torch.step import Gradients, Step
from qgemm.torch.tape import POSITIONS, Key, Tape, requiring_gradients

Numbers = list[dict[str, Any]]  # each step's arguments that are not tensors

_GATHERED_ROWS = Spec(varlen="m", gather=True)
_OPERANDS = ((0, "a"), (0, "b"), (1, "b"))


def record(tape: Tape, *given: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """The results that the user asked for, from each step's arguments."""
    numbers = [step.numbers_in(own) for step, own in zip(tape.steps, given, strict=True)]
    tensors = (given[position][name] for position, name in tape.inputs)
    outputs, first = _Products.apply(tape, numbers, *tensors), tape.steps[0]
    if len(tape.steps) == 1:
        return outputs[: first.returned]
    start = len(first.program.outputs)
    return *outputs[: first.returned - 1], *outputs[start : start + tape.steps[1].returned]


def _by_step(numbers: Numbers, keys: Sequence[Key], tensors: Any) -> list[dict[str, Any]]:
    arguments = [dict(own) for own in numbers]
    for (position, name), tensor in zip(keys, tensors, strict=True):
        arguments[position][name] = tensor
    return arguments


def _save(ctx: Any, tape: Tape, numbers: Numbers, saved: dict[Key, Tensor]) -> None:
    ctx.tape, ctx.numbers, ctx.keys = tape, numbers, tuple(saved)
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)


class _Products(torch.autograd.Function):
    """It returns every output of every step, so that a second derivative can reach saved ones."""

    @staticmethod
    def forward(ctx: Any, tape: Tape, numbers: Numbers, *tensors: Tensor) -> tuple[Tensor, ...]:
        steps, arguments = tape.steps, _by_step(numbers, tape.inputs, tensors)
        positions = arguments[0].pop(POSITIONS, None)
        saved = {} if positions is None else {(0, POSITIONS): positions}
        outputs: list[tuple[Tensor, ...]] = []
        for position, (step, given) in enumerate(zip(steps, arguments, strict=True)):
            fed = {"a": outputs[0][steps[0].returned - 1]} if position else {}
            outputs.append(multiply(step.spec, given | fed, step.fp8, tape.plan))
            own = {name: x for name, x in given.items() if isinstance(x, Tensor)}
            kept = step.to_save(own if tape.rebuilds else own | fed, outputs[-1])
            saved |= {(position, name): tensor for name, tensor in kept.items()}
        if tape.combines:
            outputs[1] = (sum_rows(outputs[1][0], positions),)
        _save(ctx, tape, numbers, saved)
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
    tape, remaining = ctx.tape, iter(gradients)
    saved = _by_step(ctx.numbers, ctx.keys, ctx.saved_tensors)
    arriving = [
        step.unmirror(list(islice(remaining, len(step.program.outputs)))) for step in tape.steps
    ]
    edges = dict(zip(tape.inputs, ctx.next_functions, strict=True))
    for position, step in enumerate(tape.steps):
        given = [name for name in step.quantized_wanted if (position, name) in edges]
        unasked = [name for name in given if not _is_asked_for(edges[position, name][0])]
        if reason := step.refusal(arriving[position], unasked):
            return _refuse(tape, gradients, reason)
    asked = {key for key in _OPERANDS if key in edges and _is_asked_for(edges[key][0])}
    with compat.autocast_disabled():
        if len(tape.steps) == 1:
            found = [tape.steps[0].through_epilogue(saved[0], arriving[0])]
        else:
            found = _through_second(tape, saved, arriving, asked)
        _through_operands(tape.steps[0], saved[0], found[0], asked)
    return [found[position].get(name) for position, name in tape.inputs]


def _refuse(tape: Tape, gradients: Gradients, reason: str) -> list[Tensor | None]:
    arriving = next((gradient for gradient in gradients if gradient is not None), None)
    likes = [tape.steps[position].wanted.get(name) for position, name in tape.inputs]
    return [
        None if like is None or arriving is None else refuse_gradient(reason, arriving, *like[:2])
        for like in likes
    ]


def _through_operands(
    step: Step, saved: dict[str, Any], found: dict[str, Tensor], asked: set[Key]
) -> None:
    if ACCUMULATOR not in found:
        return
    saved, d_acc = step.widened(saved, found.pop(ACCUMULATOR))
    if (0, "a") in asked and POSITIONS in saved:  # a routing knows each token's rows
        (rows,) = multiply(*backward_rows(step.spec, saved, d_acc), step.fp8)
        found["a"] = sum_rows(rows, saved[POSITIONS])
        del rows
    elif (0, "a") in asked:
        found["a"] = gradient_of_a(step.spec, saved, d_acc, step.wanted["a"], step.fp8)
    if (0, "b") in asked:
        found["b"] = gradient_of_b(step.spec, saved, d_acc, step.wanted["b"])


def _through_second(
    tape: Tape, saved: list[dict[str, Any]], arriving: list[Gradients], asked: set[Key]
) -> list[dict[str, Tensor]]:
    """Runs the first step's backward epilogue in the second's input-gradient product."""
    first, second = tape.steps
    late = second.through_epilogue(saved[1], arriving[1])
    if ACCUMULATOR not in late:
        return [first.through_epilogue(saved[0], arriving[0]), late]
    given, d_acc = second.widened(saved[1], late.pop(ACCUMULATOR))
    # A sum's gradient is a gather, which both products of the second step do as they load.
    gathered = {"a_index": saved[0]["a_index"]} if tape.combines else {}
    spec, tensors = backward_rows(second.spec, given, d_acc)
    fused = (_GATHERED_ROWS, tensors | gathered) if tape.combines else (spec, tensors)
    early = first.through_epilogue(saved[0], arriving[0], fused)
    if (1, "b") in asked:
        like = second.wanted["b"]
        hidden = early.pop(REBUILT) if tape.rebuilds else given["a"]
        if tape.combines:
            swapped = groups_of(given) | gathered | {"a": d_acc}
            late["b"] = gradient_of_b(fused[0], swapped, hidden, like.transposed).mT
        else:
            late["b"] = gradient_of_b(second.spec, given | {"a": hidden}, d_acc, like)
    return [early, late]


def _record_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    spec, arguments, _ = decode(*inputs)
    step = Step(check_call(spec, arguments), requiring_gradients(arguments), extends=False)
    kept = step.to_save({name: arguments[name] for name in step.names}, output)
    saved = {(0, name): tensor for name, tensor in kept.items()}
    _save(ctx, Tape.of(step), [step.numbers_in(arguments)], saved)


matmul_operator.register_autograd(
    lambda ctx, gradients: (None, None, _backward(ctx, gradients)), setup_context=_record_operator
)
