"""Where a product goes when torch has a part in it, and `chain`, which fuses two for training."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qgemm.compat import any_autocast
from qgemm.errors import SpecError
from qgemm.frontend.call import SCALE_KEYS
from qgemm.frontend.formats.quantizer import moves_scales_as_bits
from qgemm.frontend.formats.scale_kinds import scale_kind
from qgemm.frontend.packed.product import permutes_a, unpacked
from qgemm.frontend.packed.weight import PackedWeight
from qgemm.frontend.routing import Routing, check_combine, require_routing
from qgemm.frontend.second_product import second_keys
from qgemm.frontend.sizes import same_shape
from qgemm.frontend.spec import Spec, waiting_for_b
from qgemm.frontend.vectors import has_vectors, through_matrices
from qgemm.planner.plan import Plan
from qgemm.runtime.ahead import compile_ahead
from qgemm.runtime.dispatch import check, execute
from qgemm.runtime.modes import MAPPINGS, involves_torch, is_traced, is_transformed
from qgemm.runtime.rehearsal import Rehearsal, stand_ins
from qgemm.torch.autograd.backward_plan import (
    POSITIONS,
    chain_backward_plan,
    product_backward_plan,
    requiring_gradients,
)
from qgemm.torch.autograd.function import differentiate_operator, record, rehearse
from qgemm.torch.autograd.operand_gradients import GROUP_KEYS
from qgemm.torch.autograd.refusal import has_gradient, without_gradient
from qgemm.torch.autograd.saved_product import quantized_results_refusal
from qgemm.torch.fp8 import with_fp8_operands
from qgemm.torch.operators import as_tuple, run_as_operator, sum_rows
from qgemm.torch.sharding import is_sharded, sharded_product

_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)


def autocast(tensor: Any) -> Any:
    """A tensor as autocast would hand it to `torch.matmul`."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in _AUTOCAST or tensor.is_meta:
        return tensor
    device = tensor.device.type
    enabled = torch.is_autocast_enabled(device)
    return tensor.to(torch.get_autocast_dtype(device)) if enabled else tensor


def with_autocast(spec: Spec, tensors: Mapping[str, Any]) -> tuple[Spec, dict[str, Any]]:
    if not any_autocast():
        return spec, dict(tensors)
    operands = ("a", "b", *(second_keys(spec, tensors) if isinstance(spec, Spec) else ()))
    cast = {name: autocast(x) if name in operands else x for name, x in tensors.items()}
    return spec if cast.get("b") is tensors.get("b") else waiting_for_b(spec), cast


def with_plain_b(spec: Spec, tensors: Mapping[str, Any], fp8: bool) -> tuple[Spec, Any]:
    if fp8 and (spec.a_prologue or spec.b_prologue):
        raise SpecError("fp8=True cannot be combined with a prologue, whose values are 16-bit")
    if type(tensors.get("b")) is not PackedWeight:
        return spec, tensors
    if fp8:
        raise SpecError(
            "fp8=True cannot be combined with a PackedWeight, which is quantised already"
        )
    return unpacked(spec, tensors)


def tracked_names(arguments: Mapping[str, Any]) -> list[str]:
    return requiring_gradients(arguments) if torch.is_grad_enabled() else []


def product(
    spec: Spec, tensors: Mapping[str, Any], plan: Plan | None = None, fp8: bool = False
) -> Any:
    """`qgemm.matmul`. With `fp8`, operands are quantised and gradients pass straight through."""
    if is_dynamo_compiling():
        from qgemm.torch.compiling import product_in_graph

        return product_in_graph(product, spec, tensors, plan, fp8)
    if not isinstance(tensors, MAPPINGS):
        return execute(spec, tensors, plan)
    spec, tensors = with_plain_b(spec, tensors, fp8)
    if not (fp8 or involves_torch(tensors.values())):
        return execute(spec, tensors, plan)
    if has_vectors(spec, tensors):
        return through_matrices(partial(product, spec, plan=plan, fp8=fp8), spec, tensors)
    writes = tensors.get("out") is not None
    if plan is None and not writes:  # both fix the dtypes
        spec, tensors = with_autocast(spec, tensors)
    if is_sharded(tensors):
        return sharded_product(spec, tensors, partial(product, plan=plan, fp8=fp8))
    if writes and tracked_names(arguments := check(spec, tensors, plan).arguments):
        _refuse_gradient_with_out(arguments)
        with torch.no_grad():
            return product(spec, tensors, plan, fp8)
    if is_transformed(tensors.values()) and not fp8:
        return execute(spec, tensors, plan)
    if tracked := tracked_names(tensors):
        if not fp8 and _needs_the_reference(spec, tensors, tracked):
            return _through_reference(spec, tensors, plan, tracked)
        bwd = product_backward_plan(spec, tensors, plan, product, fp8)
        outputs = record(bwd, tensors)
        return outputs if bwd.products[0].returns_tuple else outputs[0]
    if fp8:
        outputs = as_tuple(product(*with_fp8_operands(spec, dict(tensors))))
        return outputs if len(outputs) > 1 else outputs[0]
    if is_traced(tensors.values()):
        return run_as_operator(check(spec, tensors, plan), plan)
    return execute(spec, tensors, plan)


differentiate_operator(product)


def _refuse_gradient_with_out(arguments: Mapping[str, Any]) -> None:
    """What `qgemm.quantize` made of a parameter is tracked, but has no gradient to lose."""
    for name in tracked_names(arguments):
        if has_gradient(arguments[name]):
            raise SpecError(
                f"{name} requires a gradient, but a product with out has none; drop out, or call "
                "it under torch.no_grad()"
            )


def _needs_the_reference(spec: Spec, tensors: Mapping[str, Any], tracked: list[str]) -> bool:
    """On the CPU, autograd follows the reference to FP8 elements and to most fp32 scales."""
    if not tensors[tracked[0]].is_cpu or not isinstance(spec, Spec):
        return False
    scales = {"a": spec.a_scale, "b": spec.b_scale}
    operands = [n for n in scales if n in tracked and (scales[n] or tensors[n].itemsize == 1)]
    if not operands and not any(name in SCALE_KEYS for name in tracked):
        return False
    if spec.varlen and is_traced(tensors.values()):  # the reference reads the offsets
        return False
    kinds = [scale_kind(kind) for name, kind in scales.items() if f"{name}_scale" in tracked]
    return not any(moves_scales_as_bits(kind, spec.varlen == "k") for kind in kinds)


def _through_reference(
    spec: Spec, tensors: Mapping[str, Any], plan: Plan | None, tracked: list[str]
) -> Any:
    call, results = check(spec, tensors, plan), list(as_tuple(execute(spec, tensors, plan)))
    sources, reason = [tensors[n] for n in tracked], quantized_results_refusal(call.epilogue.name)
    for position, output in enumerate(call.program.outputs):
        if output.quantized:
            (results[position],) = without_gradient([results[position]], sources, reason)
    return call.pack(results)


def chain(
    first: Spec,
    first_tensors: Mapping[str, Any],
    second: Spec,
    second_tensors: Mapping[str, Any],
    *,
    routing: Routing | None = None,
    fp8: bool = False,
) -> Any:
    """Two products, where the last value that the first returns is the second's `a`.

    It returns the first's other values and then the second's. Backwards, the first epilogue's
    gradient runs in the kernel of the second product's input gradient.

    The second product shares the first's offsets or counts. With `routing`, the first gathers
    its rows by expert, and the second's are summed back to tokens.
    """
    if is_dynamo_compiling():
        from qgemm.torch.compiling import chain_in_graph

        return chain_in_graph(chain, first, first_tensors, second, second_tensors, routing, fp8)
    _check_chain(first, first_tensors, second, second_tensors, routing)
    apart = permutes_a(first_tensors) or permutes_a(second_tensors)  # `product` does that
    if not apart:
        first, first_tensors = with_plain_b(first, first_tensors, fp8)
        second, second_tensors = with_plain_b(second, second_tensors, fp8)
    first, early = with_autocast(first, first_tensors)
    second, late = with_autocast(second, second_tensors)
    if routing is not None:
        early |= {"cu_seqlens": routing.cu_seqlens, "a_index": routing.a_index}
    if second.varlen:
        late |= {name: early[name] for name in GROUP_KEYS if early.get(name) is not None}

    bwd, apart = None, apart or is_sharded(early) or is_sharded(late)
    if tracked_names(early) and not (apart or is_transformed([*early.values(), *late.values()])):
        bwd = chain_backward_plan(first, early, second, late, routing is not None, product, fp8)
    if bwd is not None:
        outputs = record(bwd, early | {POSITIONS: routing and routing.positions}, late)
    else:
        _compile_both(first, early, second, late, fp8)
        outputs = _in_turn(first, early, second, late, fp8)
    if routing is not None and not (bwd and bwd.combines):
        check_combine(outputs[-1], routing, None)
        outputs = (*outputs[:-1], sum_rows(outputs[-1], routing.positions))
    return outputs if len(outputs) > 1 else outputs[0]


def _in_turn(
    first: Spec, early: dict[str, Any], second: Spec, late: dict[str, Any], fp8: bool
) -> tuple[Tensor, ...]:
    *others, hidden = as_tuple(product(first, early, fp8=fp8))
    return *others, *as_tuple(product(second, late | {"a": hidden}, fp8=fp8))


def _compile_both(
    first: Spec, early: dict[str, Any], second: Spec, late: dict[str, Any], fp8: bool
) -> None:
    up, down = early.get("b"), late.get("b")
    if isinstance(up, Tensor) and isinstance(down, Tensor) and not is_traced((up, down)):
        compile_ahead(
            (up.shape, down.shape, up.dtype, fp8),
            up,
            lambda: _in_turn(first, stand_ins(early), second, stand_ins(late), fp8),
        )


def rehearse_product(spec: Spec, tensors: Mapping[str, Any], rehearsal: Rehearsal) -> None:
    """A call as it would go under the present autocast, and its backward pass if it has one."""
    writes = tensors.get("out") is not None
    if not writes:
        spec, tensors = with_autocast(spec, tensors)
    tracked, tensors = tracked_names(tensors), stand_ins(tensors)
    with rehearsal.running():
        execute(spec, tensors, None)
        if tracked and not writes:
            rehearse(product_backward_plan(spec, tensors, None, product, False), tensors)


def _check_chain(first: Any, early: Any, second: Any, late: Any, routing: Any) -> None:
    for name, spec, tensors in (("first", first, early), ("second", second, late)):
        if not isinstance(spec, Spec):
            raise SpecError(f"{name} is a {type(spec).__name__}; it needs to be a qgemm.Spec")
        if not isinstance(tensors, Mapping):
            raise SpecError(f"{name}_tensors is a {type(tensors).__name__}; it needs to be a dict")
        if tensors.get("out") is not None:
            raise SpecError(f"{name}_tensors has out, which a chain does not take")
    rows = None if first.varlen == "k" else first.varlen
    if second.varlen != rows or second.gather:
        raise SpecError(
            f"second has varlen={second.varlen!r} and gather={second.gather}; to take the first "
            f"product's rows it needs varlen={rows!r} and gather=False"
        )
    for name in ("a", *GROUP_KEYS):
        if late.get(name) is not None:
            raise SpecError(f"second_tensors has {name}, which comes from the first product")
    if routing is None:
        return
    require_routing(routing)
    if first.varlen != "m" or not first.gather:
        raise SpecError("with routing, first needs varlen='m' and gather=True")
    for name in ("a_index", *GROUP_KEYS):
        if early.get(name) is not None:
            raise SpecError(f"first_tensors has {name}, which comes from routing")
    a, tokens = early.get("a"), routing.positions.shape[0]
    if isinstance(a, Tensor) and not same_shape(a.shape[:1], (tokens,)):
        raise SpecError(f"a has shape {tuple(a.shape)}; it needs routing's {tokens} tokens first")
