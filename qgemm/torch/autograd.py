"""Puts a product, or two in a row, on autograd's tape."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.frontend.call import Call, check_call
from qgemm.frontend.gradient import ACCUMULATOR, REBUILT
from qgemm.planner.plan import Plan
from qgemm.routing import sum_rows
from qgemm.torch.fp8 import multiply
from qgemm.torch.operand_gradients import backward_rows, gradient_of_a, gradient_of_b, groups_of
from qgemm.torch.operators import arguments_read, decode, matmul_operator
from qgemm.torch.step import Gradients, Step

Key = tuple[int, str]  # a step's position, and a tensor's name in it
_POSITIONS = "routing.positions"


def tracked_names(arguments: Mapping[str, Any]) -> list[str]:
    if not torch.is_grad_enabled():
        return []
    return [name for name, x in arguments.items() if isinstance(x, Tensor) and x.requires_grad]


class _Tape(NamedTuple):
    steps: tuple[Step, ...]
    inputs: tuple[Key, ...]
    plan: Plan | None = None
    rebuilds: bool = False  # whether the second step's `a` is made again instead of saved
    combines: bool = False  # whether the second step's rows are summed back to tokens

    def by_step(self, keys: Sequence[Key], tensors: Sequence[Tensor]) -> list[dict[str, Any]]:
        arguments = [dict(step.numbers) for step in self.steps]
        for (position, name), tensor in zip(keys, tensors, strict=True):
            arguments[position][name] = tensor
        return arguments


def _save(ctx: Any, tape: _Tape, saved: dict[Key, Tensor], counts: list[int]) -> None:
    ctx.tape, ctx.keys, ctx.counts = tape, tuple(saved), counts
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)


class _Products(torch.autograd.Function):
    """It returns every output of every step, so that a second derivative can reach saved ones."""

    @staticmethod
    def forward(ctx: Any, tape: _Tape, *tensors: Tensor) -> tuple[Tensor, ...]:
        steps, arguments = tape.steps, tape.by_step(tape.inputs, tensors)
        positions = arguments[0].pop(_POSITIONS, None)
        saved = {} if positions is None else {(0, _POSITIONS): positions}
        outputs: list[tuple[Tensor, ...]] = []
        for position, (step, given) in enumerate(zip(steps, arguments, strict=True)):
            fed = {"a": outputs[0][steps[0].returned - 1]} if position else {}
            outputs.append(multiply(step.spec, given | fed, step.fp8, tape.plan))
            own = {name: x for name, x in given.items() if isinstance(x, Tensor)}
            kept = step.to_save(own if tape.rebuilds else own | fed, outputs[-1])
            saved |= {(position, name): tensor for name, tensor in kept.items()}
        if tape.combines:
            outputs[1] = (sum_rows(outputs[1][0], positions),)
        _save(ctx, tape, saved, [len(results) for results in outputs])
        return tuple(tensor for results in outputs for tensor in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, *_backward(ctx, gradients)


def _backward(ctx: Any, gradients: Gradients) -> list[Tensor | None]:
    tape, remaining = ctx.tape, iter(gradients)
    saved = tape.by_step(ctx.keys, ctx.saved_tensors)
    arriving = [
        step.unmirror(list(islice(remaining, count)))
        for step, count in zip(tape.steps, ctx.counts, strict=True)
    ]
    with torch._C._DisableAutocast():
        if len(tape.steps) == 1:
            found = [tape.steps[0].through_epilogue(saved[0], arriving[0])]
        else:
            found = _through_second(tape, saved, arriving)
        _through_operands(tape.steps[0], saved[0], found[0])
    return [found[position].get(name) for position, name in tape.inputs]


def _through_operands(step: Step, saved: dict[str, Any], found: dict[str, Tensor]) -> None:
    if ACCUMULATOR not in found:
        return
    saved, d_acc = step.widened(saved, found.pop(ACCUMULATOR))
    if "a" in step.wanted and _POSITIONS in saved:  # a routing knows each token's rows
        (rows,) = multiply(*backward_rows(step.spec, saved, d_acc), step.fp8)
        found["a"] = sum_rows(rows, saved[_POSITIONS])
        del rows
    elif "a" in step.wanted:
        found["a"] = gradient_of_a(step.spec, saved, d_acc, step.wanted["a"], step.fp8)
    if "b" in step.wanted:
        found["b"] = gradient_of_b(step.spec, saved, d_acc, step.wanted["b"])


def _through_second(
    tape: _Tape, saved: list[dict[str, Any]], arriving: list[Gradients]
) -> list[dict[str, Tensor]]:
    """Runs the first step's backward epilogue in the second's input-gradient product."""
    first, second = tape.steps
    late = second.through_epilogue(saved[1], arriving[1])
    if ACCUMULATOR not in late:
        return [first.through_epilogue(saved[0], arriving[0]), late]
    given, d_acc = second.widened(saved[1], late.pop(ACCUMULATOR))
    spec, tensors = backward_rows(second.spec, given, d_acc)
    # A sum's gradient is a gather, which both products of the second step do as they load.
    gathered = {"a_index": saved[0]["a_index"]} if tape.combines else {}
    fused = replace(spec, gather=tape.combines), tensors | gathered
    early = first.through_epilogue(saved[0], arriving[0], fused)
    if like := second.wanted.get("b"):
        hidden = early.pop(REBUILT) if tape.rebuilds else given["a"]
        if tape.combines:
            swapped = groups_of(given) | gathered | {"a": d_acc}
            late["b"] = gradient_of_b(fused[0], swapped, hidden, like.transposed).mT
        else:
            late["b"] = gradient_of_b(second.spec, given | {"a": hidden}, d_acc, like)
    return [early, late]


def record(call: Call, plan: Plan | None, fp8: bool) -> Any:
    arguments = arguments_read(call)
    # A plan is made for one program, which therefore cannot gain an output.
    step = Step(call, tracked_names(arguments), fp8=fp8, extends=plan is None)
    tape = _Tape((step,), tuple((0, name) for name in step.names), plan)
    outputs = _Products.apply(tape, *(arguments[name] for name in step.names))
    return call.pack(list(outputs[: step.returned]))


def record_chain(
    calls: tuple[Call, Call], positions: Tensor | None, combines: bool, fp8: bool
) -> tuple[Tensor, ...]:
    """The second call's `a` only stands in for the first's last output."""
    arguments = [arguments_read(call) for call in calls]
    second = Step(calls[1], {"a", *tracked_names(arguments[1])}, fp8=fp8)
    rebuilds = "b" in second.wanted and not second.repeats_product
    first = Step(calls[0], tracked_names(arguments[0]), fp8=fp8, feeds=True, rebuilds=rebuilds)
    inputs = {(0, name): arguments[0][name] for name in first.names}
    inputs |= {(1, name): arguments[1][name] for name in second.names if name != "a"}
    if positions is not None:
        inputs[0, _POSITIONS] = positions
    tape = _Tape((first, second), tuple(inputs), None, rebuilds, combines)
    outputs = _Products.apply(tape, *inputs.values())
    start = len(first.program.outputs)
    return (*outputs[: first.returned - 1], *outputs[start : start + second.returned])


def _record_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    call = check_call(*decode(*inputs)[:2])
    arguments = arguments_read(call)
    wanted = [name for name, x in arguments.items() if isinstance(x, Tensor) and x.requires_grad]
    step = Step(call, wanted, extends=False)
    kept = step.to_save({name: arguments[name] for name in step.names}, output)
    tape = _Tape((step,), tuple((0, name) for name in step.names))
    _save(ctx, tape, {(0, name): tensor for name, tensor in kept.items()}, [len(output)])


matmul_operator.register_autograd(
    lambda ctx, gradients: (None, None, _backward(ctx, gradients)), setup_context=_record_operator
)
