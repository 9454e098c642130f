"""How a weight lies for the kernel, and the way there from its plain form and back."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from qgemm.frontend.formats.elements import ELEMENTS, Element
from qgemm.frontend.formats.scales import TILE_COLUMNS
from qgemm.frontend.packed.formats import (
    FORMATS,
    PlainWeight,
    WeightFormat,
    pack_codes,
    take_columns,
    unpack_codes,
)
from qgemm.values import ceil_div

_RUN = ELEMENTS["u4_fragments"].run
_LEAST_PADDED = 8  # scales in a row: padding fewer could add over 3% to the weight


@dataclass(frozen=True, eq=False)
class Layout:
    """All that a product's spec takes from a weight. Equal ones are one object."""

    name: str  # a constant that torch.compile can guard on
    format: WeightFormat
    nibbles: bool
    group_size: int  # or 0, for the groupings below
    whole_row: bool  # one group
    indexed: bool  # groups of unequal sizes, which the kernel looks up for each code
    stacked: bool  # an indexed weight of experts
    fragments: bool

    @property
    def element(self) -> Element:
        """Of codes of four bits."""
        name = self.format.micro.element.name if self.format.micro else "u4"
        return ELEMENTS[name + "_fragments" * self.fragments]


@cache
def layout_named(name: str) -> Layout:
    """From a name such as "int4_128_fragments", "int8_row" or "uint4_indexed"."""
    words = name.split("_")
    form, size = FORMATS[words[0]], int(words[1]) if words[1].isdigit() else 0
    flags = ("row", "indexed", "stacked", "fragments")
    return Layout(name, form, form.bits == 4, size, *(flag in words for flag in flags))


def lay_out(plain: PlainWeight) -> tuple[Layout, dict[str, Tensor]]:
    """New tensors, each as a product takes it: with K before n, so that no call makes a view."""
    form, codes, device = plain.format, plain.codes, plain.codes.device
    whole_runs = plain.k % _RUN == 0
    if form.micro:
        layout = layout_named(f"{form.name}_{form.group_size}" + "_fragments" * whole_runs)
        codes = layout.element.pack(unpack_codes(codes, 4)) if whole_runs else codes
        tensors = {"codes": _compact(codes).mT, "scales": _compact(_in_fours(plain.scales)).mT}
        if plain.global_scale is not None:
            tensors["global_scale"] = _compact(plain.global_scale)
        return layout, tensors

    grouping, tensors = _group(plain)
    if "order" in tensors:
        codes = _permuted(codes, form.bits, tensors["order"])
    fragments = form.bits == 4 and whole_runs and "group_index" not in tensors
    layout = layout_named(f"{form.name}_{grouping}" + "_fragments" * fragments)
    zeros = plain.zeros
    if zeros is not None:  # the kernel reads signed bytes
        zeros = (zeros ^ _sign_bit(form)).view(torch.int8)
    if fragments:
        codes = layout.element.pack(unpack_codes(codes, 4))
    elif form.bits == 8:
        codes = (codes ^ _sign_bit(form)).view(torch.int8)
    tensors["codes"] = _compact(codes).mT
    for name, by_group in (("scales", plain.scales), ("zeros", zeros)):
        if by_group is not None:
            tensors[name] = _compact(by_group[..., 0] if layout.whole_row else by_group.mT)
    if form.levels:
        tensors["levels"] = torch.tensor(form.levels, dtype=torch.float32, device=device)
    return layout, tensors


def plain_form(layout: Layout, tensors: dict[str, Tensor]) -> PlainWeight:
    """Undoes `lay_out`. The results may be views."""
    form, codes, tensors = layout.format, tensors["codes"].mT, without_padding(layout, tensors)
    scales, zeros = (
        None if x is None else x[..., None] if layout.whole_row else x.mT
        for x in map(tensors.get, ("scales", "zeros"))
    )
    assert scales is not None
    if layout.fragments:
        codes = pack_codes(layout.element.unpack(codes), 4)
    elif form.bits == 8:
        codes = codes.view(torch.uint8) ^ _sign_bit(form)
    if zeros is not None:
        zeros = zeros.view(torch.uint8) ^ _sign_bit(form)
    size = layout.group_size or ceil_div(codes.shape[-1] * 8 // form.bits, scales.shape[-1])
    index = tensors.get("group_index")
    if "order" in tensors:
        places = tensors["order"].argsort().int()
        codes = _permuted(codes, form.bits, places)
        index = places // size
    return PlainWeight(form, size, codes, scales, zeros, index, tensors.get("global_scale"))


def without_padding(layout: Layout, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if not layout.format.micro:
        return tensors
    groups, scales = ceil_div(2 * tensors["codes"].shape[-2], layout.group_size), tensors["scales"]
    return tensors if groups == scales.shape[-2] else tensors | {"scales": scales[..., :groups, :]}


def _in_fours(scales: Tensor) -> Tensor:
    """One-byte scales travel with their stage only if each row starts on four bytes."""
    groups = scales.shape[-1]
    return F.pad(scales, (0, -groups % TILE_COLUMNS)) if groups >= _LEAST_PADDED else scales


def _group(plain: PlainWeight) -> tuple[str, dict[str, Tensor]]:
    """Under activation order, sorting K by group makes each group a run again."""
    index, groups = plain.group_index, plain.scales.shape[-1]
    if groups == 1:
        return "row", {}
    if index is None:
        return str(plain.group_size), {}
    if index.is_meta:
        return str(plain.group_size), {"order": _compact(index)}
    first = index.reshape(-1, plain.k)[0]
    index = first if bool((index == first).all()) else index
    size = max(int((first == 0).sum()), 1)
    runs = torch.arange(plain.k, device=index.device) // size
    ranked, order = index.sort(stable=True)
    if ceil_div(plain.k, size) != groups or not bool((ranked == runs).all()):
        return "indexed" + "_stacked" * (plain.codes.dim() > 2), {"group_index": _compact(index)}
    return str(size), {} if bool((index == runs).all()) else {"order": order.int()}


def _permuted(codes: Tensor, bits: int, order: Tensor) -> Tensor:
    return pack_codes(take_columns(unpack_codes(codes, bits), order), bits)


def _sign_bit(form: WeightFormat) -> int:
    """Flipping it takes 128 from an 8-bit code and from its zero point alike."""
    return 128 if form.bits == 8 else 0


def _compact(tensor: Tensor) -> Tensor:
    """Always a copy: a constant weight shares no memory with what the user may still write."""
    return tensor.clone(memory_format=torch.contiguous_format)
