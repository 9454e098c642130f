"""The checks and launches of `quantize` and `dequantize`, without autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.formats import dtypes, scales
from qgemm.frontend.formats.quantizer import (
    Quantizer,
    check_quantizer,
    dequantize_in_torch,
    global_scale_of,
    largest_overall,
    quantize_in_torch,
)
from qgemm.frontend.formats.scale_kinds import PER_TENSOR
from qgemm.frontend.formats.scales import Geometry
from qgemm.frontend.sizes import holds
from qgemm.frontend.storage import Order
from qgemm.runtime.passes import in_memory, run_pass
from qgemm.runtime.rehearsal import takes_kernels


def run_quantize(
    x: Tensor,
    scale: str,
    dtype: torch.dtype | str,
    axis: int,
    rounding: str,
    cu_seqlens: Tensor | None,
    index: Tensor | None,
    scale_layout: str = "plain",
    cu_rows: Tensor | None = None,
    *,
    launch: Callable[..., list[Tensor]],
) -> tuple[Tensor, ...]:
    """Checks a call, launches it with K last, and returns the results in `x`'s orientation."""
    quantizer = check_quantizer(scale, dtype, rounding, SpecError, scale_layout)
    k_last = with_k_last("x", x, axis)
    if dtypes.name_of(x.dtype) not in dtypes.FLOATS:
        raise SpecError(f"x has dtype {x.dtype}; it needs one of {', '.join(dtypes.FLOATS)}")
    _check_ragged(x, cu_seqlens=cu_seqlens, index=index)
    k = k_last.shape[-1] if index is None else index.shape[0]
    if not holds(k * quantizer.element.bits % 8 == 0):
        raise SpecError(f"x has {k} elements along K; {quantizer.element} needs them to fill bytes")

    k_last, cu_seqlens = k_last.detach(), cu_seqlens if quantizer.kind.block else None
    geometry = quantized_geometry(k_last, cu_seqlens, index)
    geometry, bounds = _tiled_groups(k_last, quantizer, geometry, cu_seqlens, cu_rows)
    if bounds is None:
        values, factors, *whole = launch(k_last, quantizer, cu_seqlens, index)
    else:
        plain = quantizer._replace(blocked=False)
        values, factors, *whole = launch(k_last, plain, cu_seqlens, index)
        factors = scales.to_blocked(factors, quantizer.kind, geometry, bounds)
    if not (quantizer.kind.per_tensor or quantizer.blocked):
        factors = with_k_last("x", factors, axis)
    values = with_k_last("x", values, axis)
    if dtypes.name_of(dtype) == quantizer.element.packed_dtype:
        values = values.view(dtypes.from_name(quantizer.element.packed_dtype))
    return values, factors, *whole


def check_dequantize(
    values: Tensor,
    scales: Tensor,
    scale: str,
    dtype: torch.dtype | str | None,
    axis: int,
    global_scale: Tensor | None,
    cu_seqlens: Tensor | None,
    scale_layout: str = "plain",
    cu_rows: Tensor | None = None,
) -> tuple[Tensor, Tensor, Quantizer, Tensor | None, Tensor | None]:
    """The arguments of `launch_dequantize`."""
    k_last = with_k_last("values", values, axis)
    quantizer = check_quantizer(scale, dtype or values.dtype, "ceil", SpecError, scale_layout)
    element = quantizer.element
    stored, bits = element.stored_as, element.bits
    if dtypes.name_of(values.dtype) not in stored or not holds(k_last.shape[-1] * 8 % bits == 0):
        raise SpecError(
            f"values has shape {tuple(values.shape)} and dtype {values.dtype}; {element} needs "
            f"whole elements in {' or '.join(stored)}"
        )
    _check_ragged(values, cu_seqlens=cu_seqlens)
    geometry = quantized_geometry(k_last, cu_seqlens, None)._replace(k=k_last.shape[-1] * 8 // bits)
    geometry, bounds = _tiled_groups(k_last, quantizer, geometry, cu_seqlens, cu_rows)
    factors = _checked_scales(values, scales, global_scale, quantizer, axis, geometry, bounds)
    return k_last, factors, quantizer._replace(blocked=False), global_scale, cu_seqlens


def launch_quantize(
    x: Tensor,
    quantizer: Quantizer,
    cu_seqlens: Tensor | None,
    index: Tensor | None,
    scales_by_columns: bool = False,
) -> list[Tensor]:
    """`quantize`, on checked tensors with K last. Blocked scales are not ragged."""
    x, cu_seqlens, index = in_memory(x=x, cu_seqlens=cu_seqlens, index=index)
    whole = global_scale_of(x, quantizer) if quantizer.kind.global_scale else None
    fused = takes_kernels(x) and x.numel() > 0 and (index is None or len(index) > 0)
    if quantizer.kind.per_tensor and index is not None:  # the scale is the gathered elements'
        x, index = scales.take(x, index.long(), index >= 0), None
    global_scale = [] if whole is None else [whole]
    geometry, per_tensor = quantized_geometry(x, cu_seqlens, index), quantizer.kind.per_tensor
    if not fused:
        values, factors = quantize_in_torch(x, quantizer, whole, cu_seqlens, index)
        if quantizer.blocked:
            factors = scales.to_blocked(factors, quantizer.kind, geometry, None)
        factors = factors.mT.contiguous().mT if scales_by_columns else factors
        return [values, factors, *global_scale]
    values = quantizer.empty_values(geometry, x.device)
    if per_tensor:
        factors = whole = quantizer.kind.for_maximum(largest_overall(x), quantizer.element)
    else:
        factors = quantizer.empty_scales(geometry, x.device, scales_by_columns)
    if cu_seqlens is not None:
        values.view(torch.uint8).zero_()
    tensors = {"x": x, "values": values, "scales": None if per_tensor else factors, "whole": whole}
    tensors |= {"cu_seqlens": cu_seqlens, "index": index}
    vectors: tuple[Order, ...] = ("row",) if cu_seqlens is None and index is None else ()
    vectors += () if quantizer.kind.per_channel else ("col",)
    run_pass("quantize", quantizer, tensors, vectors)
    return [values, factors, *global_scale]


def launch_dequantize(
    values: Tensor,
    factors: Tensor,
    quantizer: Quantizer,
    whole: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Tensor:
    """`dequantize`, on checked tensors with K last."""
    values, factors, whole, cu_seqlens = in_memory(
        values=values, scales=factors, global_scale=whole, cu_seqlens=cu_seqlens
    )
    if not (takes_kernels(values) and values.numel()):
        return dequantize_in_torch(values, factors, quantizer, whole, cu_seqlens)
    k = values.shape[-1] * 8 // quantizer.element.bits
    out = torch.empty((*values.shape[:-1], k), dtype=torch.float32, device=values.device)
    tensors = {"values": values, "scales": factors, "out": out, "whole": whole}
    tensors["cu_seqlens"] = cu_seqlens
    run_pass("dequantize", quantizer, tensors)
    return out


def quantized_geometry(x: Tensor, cu_seqlens: Tensor | None, index: Tensor | None) -> Geometry:
    k = x.shape[-1] if index is None else index.shape[0]
    groups = () if cu_seqlens is None else ("k", cu_seqlens.shape[0] - 1)
    return Geometry(tuple(x.shape[:-2]), x.shape[-2], k, *groups)


def _tiled_groups(
    x: Tensor,
    quantizer: Quantizer,
    geometry: Geometry,
    cu_seqlens: Tensor | None,
    cu_rows: Tensor | None,
) -> tuple[Geometry, Tensor | None]:
    """The blocked layout pads each ragged group apart. With any, also their boundaries."""
    _check_ragged(x, cu_rows=cu_rows)
    if cu_rows is not None:
        if not quantizer.blocked or cu_seqlens is not None:
            raise SpecError("cu_rows needs scale_layout='blocked', and no cu_seqlens")
        geometry = geometry._replace(ragged="rows", groups=cu_rows.shape[0] - 1)
    if not (quantizer.blocked and geometry.ragged):
        return geometry, None
    if geometry.leading:
        raise SpecError("blocked scales in ragged groups need a tensor of two dimensions")
    offsets, total = (cu_seqlens, geometry.k) if cu_rows is None else (cu_rows, geometry.rows)
    return geometry, scales.boundaries({"cu_seqlens": offsets}, total)


def with_k_last(name: str, tensor: Any, axis: int) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dim() < 2:
        found = f"shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor)
        raise SpecError(f"{name} has {found}; it needs to be a tensor of at least two dimensions")
    if axis not in (-1, -2, tensor.dim() - 1, tensor.dim() - 2):
        raise SpecError(f"axis is {axis!r}; K needs to be one of the last two dimensions")
    return tensor if axis in (-1, tensor.dim() - 1) else tensor.mT


def _check_ragged(x: Tensor, **lists: Any) -> None:
    for name, value in lists.items():
        if value is None:
            continue
        indices = isinstance(value, Tensor) and dtypes.name_of(value.dtype) in dtypes.INDICES
        vector = indices and value.dim() == 1
        if not vector or (name != "index" and not holds(value.shape[0] > 0)):
            raise SpecError(f"{name} needs to be an int32 or int64 tensor of one dimension")
        if value.device != x.device:
            raise SpecError(f"{name} is on {value.device}; it needs to be on {x.device}")


def _checked_scales(
    values: Tensor,
    factors: Any,
    whole: Any,
    quantizer: Quantizer,
    axis: int,
    geometry: Geometry,
    bounds: Tensor | None,
) -> Tensor:
    """The scales in the plain layout, with K last."""
    kind = quantizer.kind
    for name, tensor in (("scales", factors), ("global_scale", values if whole is None else whole)):
        if not isinstance(tensor, Tensor) or tensor.device != values.device:
            raise SpecError(f"{name} needs to be a tensor on {values.device}, with values")
    if whole is not None:
        scales.check_scale("global_scale", whole, PER_TENSOR, geometry)
    if quantizer.blocked:
        scales.check_scale("scales", factors, kind, geometry, "blocked")
        return scales.unblock(factors.detach(), kind, geometry, bounds)
    layout = "plain" if axis in (-1, values.dim() - 1) else "transposed"
    scales.check_scale("scales", factors, kind, geometry, layout)
    return factors.reshape(()) if kind.per_tensor else with_k_last("scales", factors, axis)
