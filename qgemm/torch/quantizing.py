"""`quantize` and `dequantize` under autograd and tracers, and their operators."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qgemm.frontend.formats.elements import ELEMENTS
from qgemm.frontend.formats.quantizer import Quantizer, dequantize_in_torch, moves_scales_as_bits
from qgemm.frontend.formats.scale_kinds import scale_kind
from qgemm.runtime.modes import is_traced, is_tracked
from qgemm.runtime.quantize import (
    check_dequantize,
    launch_dequantize,
    launch_quantize,
    quantized_geometry,
    run_quantize,
    with_k_last,
)
from qgemm.torch.autograd.refusal import without_gradient

_QUANTIZE_REFUSAL = (
    "qgemm.quantize has no gradient; detach its x, or train with the FP8 modules of qgemm.torch"
)
_DEQUANTIZE_REFUSAL = (
    "qgemm.dequantize has no gradient on the GPU, nor for MX, NVFP4 or ragged scales; detach its "
    "values and scales"
)


def tracked_quantize(x: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """Takes `run_quantize`'s arguments. A backward pass through the results raises."""
    if is_dynamo_compiling():
        from qgemm.torch.compiling import call_in_graph

        return call_in_graph(tracked_quantize, x, *options)
    launch: Any = _quantize_by_operator if is_traced((x, *options)) else launch_quantize
    results = run_quantize(x, *options, launch=launch)
    pairs = int(results[0].dtype == torch.float4_e2m1fn_x2)  # packed elements are never tracked
    return *results[:pairs], *_tied(results[pairs:], [x], _QUANTIZE_REFUSAL)


def quantize_for_product(
    x: Tensor, kind: str, element: str, axis: int, index: Tensor | None
) -> tuple[Tensor, ...]:
    """Without a gradient, and with a stage's scales side by side, where a kernel fetches them
    fastest."""
    launch: Any = _quantize_by_operator if is_traced((x, index)) else launch_quantize
    by_columns = partial(launch, scales_by_columns=True)
    return run_quantize(x, kind, element, axis, "ceil", None, index, launch=by_columns)


def tracked_dequantize(*arguments: Any) -> Tensor:
    """Takes `check_dequantize`'s arguments. On the CPU, autograd can follow most of it."""
    if is_dynamo_compiling():
        from qgemm.torch.compiling import call_in_graph

        return call_in_graph(tracked_dequantize, *arguments)
    values, _, quantizer, whole, cu_seqlens = checked = check_dequantize(*arguments)
    given, axis = [x for x in (*arguments[:2], whole) if x is not None], arguments[4]
    ragged = cu_seqlens is not None
    bits_lost = is_tracked(given[1]) and moves_scales_as_bits(quantizer.kind, ragged)
    if not (values.is_cuda or bits_lost) and any(map(is_tracked, given)):
        return with_k_last("values", dequantize_in_torch(*checked), axis)
    launch: Any = _dequantize_by_operator if is_traced(arguments) else launch_dequantize
    wide = launch(*(x.detach() if isinstance(x, Tensor) else x for x in checked))
    return _tied([with_k_last("values", wide, axis)], given, _DEQUANTIZE_REFUSAL)[0]


def _tied(results: Sequence[Tensor], sources: Sequence[Tensor], reason: str) -> Sequence[Tensor]:
    tracked = list(filter(is_tracked, sources))
    return without_gradient(results, tracked, reason) if tracked else results


def _quantize_by_operator(
    x: Tensor, quantizer: Quantizer, *ragged: Tensor | None, scales_by_columns: bool = False
) -> list[Tensor]:
    layout = quantizer.blocked, scales_by_columns
    return quantize_operator(x, *map(str, quantizer[:3]), *ragged, *layout)


def _dequantize_by_operator(x: Tensor, factors: Tensor, quantizer: Quantizer, *rest: Any) -> Tensor:
    return dequantize_operator(x, factors, str(quantizer.kind), str(quantizer.element), *rest)


def _quantized(
    x: Tensor,
    kind: str,
    element: str,
    rounding: str,
    cu_seqlens: Tensor | None,
    index: Tensor | None,
    blocked: bool = False,
    scales_by_columns: bool = False,
) -> list[Tensor]:
    quantizer = Quantizer(scale_kind(kind), ELEMENTS[element], rounding, blocked)
    geometry = quantized_geometry(x, cu_seqlens, index)
    results = [quantizer.empty_values(geometry, x.device)]
    if not quantizer.kind.per_tensor:
        results.append(quantizer.empty_scales(geometry, x.device, scales_by_columns))
    if quantizer.kind.per_tensor or quantizer.kind.global_scale:
        results.append(x.new_empty((), dtype=torch.float32))
    return results


@torch.library.custom_op("qgemm::quantize", mutates_args=())
def quantize_operator(
    x: Tensor,
    kind: str,
    element: str,
    rounding: str,
    cu_seqlens: Tensor | None,
    index: Tensor | None,
    blocked: bool = False,
    scales_by_columns: bool = False,
) -> list[Tensor]:
    quantizer = Quantizer(scale_kind(kind), ELEMENTS[element], rounding, blocked)
    results = launch_quantize(x, quantizer, cu_seqlens, index, scales_by_columns)
    if x.is_cuda and x.numel() and results[0].numel():
        return results
    # With the kernel's strides, which tracers expect.
    places = _quantized(x, kind, element, rounding, cu_seqlens, index, blocked, scales_by_columns)
    return [place.copy_(result) for place, result in zip(places, results, strict=True)]


quantize_operator.register_fake(_quantized)


@torch.library.custom_op("qgemm::dequantize", mutates_args=())
def dequantize_operator(
    values: Tensor,
    factors: Tensor,
    kind: str,
    element: str,
    whole: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Tensor:
    quantizer = Quantizer(scale_kind(kind), ELEMENTS[element])
    return launch_dequantize(values, factors, quantizer, whole, cu_seqlens).contiguous()


@dequantize_operator.register_fake
def _dequantized(values: Tensor, factors: Tensor, kind: str, element: str, *rest: object) -> Tensor:
    k = values.shape[-1] * 8 // ELEMENTS[element].bits
    return values.new_empty((*values.shape[:-1], k), dtype=torch.float32)
