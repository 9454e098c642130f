"""`qgemm.quantize` and `qgemm.dequantize` as operators, on checked tensors with K last."""

import torch
from torch import Tensor

from qgemm.frontend.formats.elements import ELEMENTS
from qgemm.frontend.formats.quantizer import Quantizer
from qgemm.frontend.formats.scale_kinds import scale_kind
from qgemm.quantization import launch_dequantize, launch_quantize, quantized_geometry


def _quantized(
    x: Tensor,
    kind: str,
    element: str,
    rounding: str,
    cu_seqlens: Tensor | None,
    index: Tensor | None,
) -> list[Tensor]:
    quantizer = Quantizer(scale_kind(kind), ELEMENTS[element])
    geometry = quantized_geometry(x, cu_seqlens, index)
    results = [quantizer.empty_values(geometry, x.device)]
    if not quantizer.kind.per_tensor:
        results.append(quantizer.empty_scales(geometry, x.device))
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
) -> list[Tensor]:
    quantizer = Quantizer(scale_kind(kind), ELEMENTS[element], rounding)
    results = launch_quantize(x, quantizer, cu_seqlens, index)
    if x.is_cuda and x.numel() and results[0].numel():
        return results
    # With the kernel's strides, which tracers expect.
    places = _quantized(x, kind, element, rounding, cu_seqlens, index)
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
    return launch_dequantize(values, factors, kind, element, whole, cu_seqlens).contiguous()


@dequantize_operator.register_fake
def _dequantized(values: Tensor, factors: Tensor, kind: str, element: str, *rest: object) -> Tensor:
    k = values.shape[-1] * 8 // ELEMENTS[element].bits
    return values.new_empty((*values.shape[:-1], k), dtype=torch.float32)
