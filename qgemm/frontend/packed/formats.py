"""The formats of a packed weight, and its plain form: what is stored, and what it means."""

from typing import NamedTuple

import torch
from torch import Tensor

from qgemm.frontend.formats.elements import E2M1
from qgemm.frontend.formats.quantizer import Quantizer
from qgemm.frontend.formats.scale_kinds import SCALE_KINDS

# NormalFloat4, from QLoRA (arXiv 2305.14314): quantiles of the normal distribution.
NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip


class WeightFormat(NamedTuple):
    """A weight is `(code - zero) * scale`, or `levels[code] * scale`, or a microscaled float."""

    name: str
    bits: int
    group_size: int  # the default, or a microscaled format's only one
    zero_points: bool = False  # without them, the zero is the middle code
    levels: tuple[float, ...] = ()
    micro: Quantizer | None = None

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def has_global_scale(self) -> bool:
        return self.micro is not None and self.micro.kind.global_scale


_ENTRIES = (
    INT4 := WeightFormat("int4", 4, 128),
    INT8 := WeightFormat("int8", 8, 128),
    UINT4 := WeightFormat("uint4", 4, 128, zero_points=True),
    UINT8 := WeightFormat("uint8", 8, 128, zero_points=True),
    WeightFormat("nf4", 4, 64, levels=NF4_LEVELS),
    MXFP4 := WeightFormat("mxfp4", 4, 32, micro=Quantizer(SCALE_KINDS["mx"], E2M1)),
    NVFP4 := WeightFormat("nvfp4", 4, 16, micro=Quantizer(SCALE_KINDS["nvfp4"], E2M1)),
)
FORMATS = {entry.name: entry for entry in _ENTRIES}
SYMMETRIC, ASYMMETRIC = {4: INT4, 8: INT8}, {4: UINT4, 8: UINT8}  # by bits
SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class PlainWeight(NamedTuple):
    """An (..., n, k) weight in an order that no kernel has a say in."""

    format: WeightFormat
    group_size: int
    codes: Tensor  # uint8 (..., n, k * bits / 8), lowest bits first
    scales: Tensor  # (..., n, groups); microscales as uint8
    zeros: Tensor | None = None  # uint8, shaped as the scales
    group_index: Tensor | None = None  # int32 (k) or (..., k), in place of i // group_size
    global_scale: Tensor | None = None  # fp32 (...)

    @property
    def k(self) -> int:
        return self.codes.shape[-1] * 8 // self.format.bits

    def dequantize(self) -> Tensor:
        form = self.format
        if form.micro:
            values = form.micro.element.decode(self.codes)
            values *= self._by_element(form.micro.kind.decode(self.scales))
            whole = self.global_scale
            return values if whole is None else values.mul_(whole[..., None, None])
        codes = unpack_codes(self.codes, form.bits)
        if form.levels:
            values = torch.tensor(form.levels, dtype=torch.float32, device=codes.device)
            values = values[codes.int()]
        else:
            values = codes.float()
            values -= form.middle if self.zeros is None else self._by_element(self.zeros)
        return values.mul_(self._by_element(self.scales))

    def _by_element(self, by_group: Tensor) -> Tensor:
        if self.group_index is None:
            return by_group.repeat_interleave(self.group_size, -1)[..., : self.k]
        return take_columns(by_group, self.group_index)


TENSOR_FIELDS = PlainWeight._fields[2:]


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    """One uint8 for each code of the last axis."""
    return E2M1.unpack(packed) if bits == 4 else packed


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    return E2M1.pack(codes) if bits == 4 else codes


def take_columns(x: Tensor, index: Tensor) -> Tensor:
    """`x[..., index]`, where `index` may have a row for each matrix."""
    if index.dim() == 1:
        return x.index_select(-1, index)
    leading = torch.broadcast_shapes(x.shape[:-2], index.shape[:-1])
    index = index.long()[..., None, :].expand(*leading, x.shape[-2], -1)
    return x.expand(*leading, -1, -1).gather(-1, index)
