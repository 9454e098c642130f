"""Rounds a weight to the nearest values of a format."""

from typing import Any

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.formats import dtypes
from qgemm.frontend.formats.quantizer import global_scale_of, quantize_in_torch
from qgemm.frontend.packed.formats import FORMATS, PlainWeight, WeightFormat, pack_codes
from qgemm.values import python_number, suggestion

WHOLE_ROW = -1
_GROUP_SIZES = (32, 64, 128, WHOLE_ROW)


def round_to_format(weight: Any, name: Any, group_size: Any) -> PlainWeight:
    if not isinstance(name, str) or name not in FORMATS:
        listed = ", ".join(map(repr, FORMATS))
        raise SpecError(f"format is {name!r}; it needs one of {listed}{suggestion(name, FORMATS)}")
    form = FORMATS[name]
    _check_weight(weight, form)
    size = form.group_size if group_size is None else python_number(group_size)
    allowed = (form.group_size,) if form.micro else _GROUP_SIZES
    if type(size) is not int or size not in allowed:
        listed = " or ".join(map(str, allowed))
        raise SpecError(f"group_size is {group_size!r}; {name!r} needs {listed}")
    size = weight.shape[-1] if size == WHOLE_ROW else size
    if weight.dim() == 2:
        return _round_matrix(weight.detach(), form, size)
    # One expert at a time, since the temporaries take several times the weight's memory.
    experts = [_round_matrix(matrix, form, size)[2:] for matrix in weight.detach()]
    stacks: list[Any] = [
        None if parts[0] is None else torch.stack(parts) for parts in zip(*experts, strict=True)
    ]
    return PlainWeight(form, size, *stacks)


def _check_weight(weight: Any, form: WeightFormat) -> None:
    if not isinstance(weight, Tensor):
        raise SpecError(f"weight is a {type(weight).__name__}; it needs to be a tensor")
    if dtypes.name_of(weight.dtype) not in dtypes.FLOATS:
        listed = ", ".join(dtypes.FLOATS)
        raise SpecError(f"weight has dtype {weight.dtype}; it needs one of {listed}")
    if weight.dim() not in (2, 3) or weight.numel() == 0:
        raise SpecError(
            f"weight has shape {tuple(weight.shape)}; it needs (n, k) or (experts, n, k), not empty"
        )
    if weight.shape[-1] * form.bits % 8:
        raise SpecError(f"weight has shape {tuple(weight.shape)}; {form.name!r} needs an even k")


def _round_matrix(weight: Tensor, form: WeightFormat, size: int) -> PlainWeight:
    if form.micro:
        whole = global_scale_of(weight.float(), form.micro) if form.has_global_scale else None
        codes, scales = quantize_in_torch(weight, form.micro, whole, None, None)
        return PlainWeight(form, size, codes, scales.view(torch.uint8), global_scale=whole)

    k, top = weight.shape[-1], 2 * form.middle - 1
    groups = torch.nn.functional.pad(weight.float(), (0, -k % size)).unflatten(-1, (-1, size))
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)
    span = high.double() - low if form.zero_points else torch.maximum(high, -low).double()
    steps = top if form.zero_points else 1 if form.levels else form.middle - 1
    dtype = torch.float16 if weight.dtype == torch.float16 else torch.bfloat16
    # The divisor is a tensor, since torch would multiply by a number's rounded reciprocal.
    scales = _round_up(span / torch.full_like(span, steps), dtype)
    ratios, zeros = (groups / scales).nan_to_num_(0.0), None
    if form.levels:
        levels = ratios.new_tensor(form.levels)
        codes = torch.bucketize(ratios.contiguous(), (levels[1:] + levels[:-1]) / 2, out_int32=True)
    elif form.zero_points:
        zeros = (-low / scales).nan_to_num_(0.0).round_()
        codes = ratios.round_().add_(zeros).clamp_(0, top)
        zeros = zeros[..., 0].to(torch.uint8)
    else:
        codes = ratios.round_().add_(form.middle)
    codes = pack_codes(codes.to(torch.uint8).flatten(-2)[..., :k], form.bits)
    return PlainWeight(form, size, codes, scales[..., 0], zeros)


def _round_up(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """A scale that was rounded down would clip its group's largest weight."""
    nearest = exact.to(dtype)
    following = (nearest.view(torch.int16) + 1).view(dtype)
    return torch.where(nearest < exact, following, nearest)
