"""Reads one layer of each checkpoint layout. docs/packed.md describes them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.call import check_devices
from qgemm.frontend.packed.formats import (
    ASYMMETRIC,
    MXFP4,
    NVFP4,
    SCALE_DTYPES,
    SYMMETRIC,
    PlainWeight,
    pack_codes,
    unpack_codes,
)
from qgemm.values import ceil_div, suggestion

_WORDS, _BYTES, _INDICES = (torch.int32,), (torch.uint8,), (torch.int32, torch.int64)
# A layer's other tensors, which do not change its weight.
_UNRELATED = ("bias", "input_scale", "input_zero_point", "output_scale", "k_scale", "v_scale")
_ON_ANY_DEVICE = ("weight_shape", "header")  # only the host reads them


class Layer:
    """Named tensors, checked as they are read."""

    def __init__(self, source: str, tensors: Mapping[str, Any]) -> None:
        self._source = source
        self._given = {name: x for name, x in tensors.items() if x is not None}
        self._read: dict[str, Tensor] = {}
        self._known: list[str] = []

    def optional(self, name: str, dtypes: Sequence[torch.dtype]) -> Tensor | None:
        self._known.append(name)
        return self.read(name, dtypes) if name in self._given else None

    def read(self, name: str, dtypes: Sequence[torch.dtype]) -> Tensor:
        tensor = self._given.get(name)
        if tensor is None:
            given = ", ".join(map(str, self._given)) or "nothing"
            raise SpecError(f"{name} is missing: {self._source} needs it, and was given {given}")
        if not isinstance(tensor, Tensor):
            raise SpecError(f"{name} is a {type(tensor).__name__}; it needs to be a tensor")
        if tensor.dtype not in dtypes:
            needed = " or ".join(map(str, dtypes))
            raise SpecError(f"{name} has dtype {tensor.dtype}; {self._source} needs {needed}")
        self._read[name] = tensor
        return tensor.detach()

    def matrices(self, name: str, dtypes: Sequence[torch.dtype], axes: str) -> Tensor:
        tensor = self.read(name, dtypes)
        if tensor.dim() not in (2, 3) or tensor.numel() == 0:
            self.refuse(name, f"({axes}), or a stack of those")
        return tensor

    def expect(self, name: str, *shapes: Sequence[int]) -> None:
        if name in self._read and tuple(self._read[name].shape) not in map(tuple, shapes):
            self.refuse(name, " or ".join(dict.fromkeys(str(tuple(shape)) for shape in shapes)))

    def refuse(self, name: str, needed: str) -> NoReturn:
        """Either of two tensors that disagree may be the wrong one, so it lists the others."""
        others = [f"{key} {tuple(x.shape)}" for key, x in self._read.items() if key != name]
        beside = f", beside {', '.join(others)}" * bool(others)
        shape = tuple(self._read[name].shape)
        raise SpecError(f"{name} has shape {shape}; {self._source} needs {needed}{beside}")

    def finish(self) -> None:
        """A tensor that was left unread, such as a misspelt one, could change the weight."""
        for name in self._given:
            if name not in self._read and name not in _UNRELATED:
                hint = suggestion(name, self._known)
                raise SpecError(f"{name!r} is no tensor of {self._source}{hint}")
        placed = {name: x for name, x in self._read.items() if name not in _ON_ANY_DEVICE}
        first = next(iter(placed))
        check_devices(placed, placed[first].device, first)

    def group_size(self, scales: str, k: int, groups: int, index: str = "") -> int:
        """With an index, groups may have any sizes, and this is that of equal ones."""
        if index not in self._read:
            if k % groups:
                self.refuse(scales, f"a number of groups that divides k = {k}")
            return k // groups
        values = self._read[index]
        if not values.is_meta and not (int(values.min()) >= 0 and int(values.max()) < groups):
            raise SpecError(
                f"{index} holds groups from {int(values.min())} to {int(values.max())}, but "
                f"{scales} has only 0 to {groups - 1}"
            )
        return ceil_div(k, groups)


def _bytes_of(words: Tensor) -> Tensor:
    """Along the last axis, lowest first. It is a copy, since a size of one may have any stride."""
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _integers(
    bits: int, size: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, index: Tensor | None
) -> PlainWeight:
    """Symmetric checkpoints store zero points too, and the kernel is faster without them."""
    if zeros is not None and not zeros.is_meta and bool((zeros == 1 << bits - 1).all()):
        zeros = None
    form = (SYMMETRIC if zeros is None else ASYMMETRIC)[bits]
    return PlainWeight(form, size, codes, scales, zeros, None if index is None else index.int())


def _awq_columns(words: Tensor) -> Tensor:
    """A word's nibbles hold columns 0, 2, 4, 6, 1, 3, 5, 7. The columns become rows."""
    return unpack_codes(_bytes_of(words), 4).unflatten(-1, (-1, 2, 4)).mT.flatten(-3).mT


def _awq(layer: Layer) -> PlainWeight:
    words = layer.matrices("qweight", _WORDS, "k, n / 8")
    zeros = layer.read("qzeros", _WORDS)
    scales = layer.matrices("scales", SCALE_DTYPES, "k / group, n")
    layer.finish()
    (*experts, k, width), groups = words.shape, scales.shape[-2]
    if k % 2:
        layer.refuse("qweight", "an even k")
    layer.expect("scales", (*experts, groups, 8 * width))
    layer.expect("qzeros", (*experts, groups, width))
    size = layer.group_size("scales", k, groups)
    codes = pack_codes(_awq_columns(words), 4)
    return _integers(4, size, codes, scales.mT, _awq_columns(zeros), None)


def _gptq(layer: Layer, zero_offset: int) -> PlainWeight:
    words = layer.matrices("qweight", _WORDS, "k * bits / 32, n")
    zeros = layer.matrices("qzeros", _WORDS, "k / group, n * bits / 32")
    scales = layer.matrices("scales", SCALE_DTYPES, "k / group, n")
    index = layer.optional("g_idx", _INDICES)
    layer.finish()
    (*experts, height, n), groups = words.shape, scales.shape[-2]
    layer.expect("scales", (*experts, groups, n))
    layer.expect("qzeros", *((*experts, groups, ceil_div(n * bits, 32)) for bits in SYMMETRIC))
    bits = 4 if zeros.shape[-1] == ceil_div(n, 8) else 8
    k = height * 32 // bits
    layer.expect("g_idx", (*experts, k), (k,))
    size = layer.group_size("scales", k, groups, "g_idx")
    # The offset wraps round: GPTQModel stores a zero point of 0 as all ones.
    zeros = unpack_codes(_bytes_of(zeros), bits)[..., :n] + zero_offset & (1 << bits) - 1
    return _integers(bits, size, _bytes_of(words.mT), scales.mT, zeros.mT, index)


def _compressed_tensors(layer: Layer) -> PlainWeight:
    words = layer.matrices("weight_packed", _WORDS, "n, k / 8")
    scales = layer.matrices("weight_scale", SCALE_DTYPES, "n, k / group")
    zeros = layer.optional("weight_zero_point", _WORDS)
    index = layer.optional("weight_g_idx", _INDICES)
    stated = layer.optional("weight_shape", _INDICES)
    layer.finish()
    (*experts, n, width), groups = words.shape, scales.shape[-1]
    bits, k = 4, 8 * width
    if stated is not None and not stated.is_meta:
        layer.expect("weight_shape", (2,), (*experts, 2), (words.dim(),))
        bits, k = _stated_bits_and_k(stated, words)
    layer.expect("weight_scale", (*experts, n, groups))
    layer.expect("weight_zero_point", (*experts, ceil_div(n * bits, 32), groups))
    layer.expect("weight_g_idx", (*experts, k), (k,))
    if index is not None and not index.is_meta and bool((index == -1).all()):
        index = None  # as the library leaves it when it has not reordered
    size = layer.group_size("weight_scale", k, groups, "" if index is None else "weight_g_idx")
    if zeros is not None:
        zeros = unpack_codes(_bytes_of(zeros.mT), bits)[..., :n].mT
    return _integers(bits, size, _bytes_of(words)[..., : k * bits // 8], scales, zeros, index)


def _stated_bits_and_k(stated: Tensor, words: Tensor) -> tuple[int, int]:
    """Only `weight_shape` tells 8-bit codes from 4-bit ones, and codes from padding."""
    sizes = stated[..., -2:].reshape(-1, 2).unique(dim=0).tolist()
    n, k = sizes[0]
    for bits in SYMMETRIC:
        if (
            len(sizes) == 1
            and (n, ceil_div(k * bits, 32)) == words.shape[-2:]
            and k * bits % 8 == 0
        ):
            return bits, k
    raise SpecError(
        f"weight_shape is {stated.tolist()}, but weight_packed has shape {tuple(words.shape)}; "
        "it needs to hold that many codes, of 4 or 8 bits and in whole bytes"
    )


def _gpt_oss(layer: Layer) -> PlainWeight:
    blocks = layer.read("blocks", _BYTES)
    scales = layer.read("scales", (torch.uint8, torch.float8_e8m0fnu))
    layer.finish()
    if blocks.dim() < 3 or blocks.shape[-1] != MXFP4.group_size // 2 or blocks.numel() == 0:
        layer.refuse("blocks", "(..., n, k / 32, 16)")
    layer.expect("scales", blocks.shape[:-1])
    return PlainWeight(MXFP4, MXFP4.group_size, blocks.flatten(-2), scales.view(torch.uint8))


def _modelopt(layer: Layer) -> PlainWeight:
    codes = layer.matrices("weight", (torch.uint8, torch.float4_e2m1fn_x2), "n, k / 2")
    scales = layer.read("weight_scale", (torch.float8_e4m3fn,))
    whole = layer.read("weight_scale_2", SCALE_DTYPES)
    layer.finish()
    *experts, n, width = codes.shape
    layer.expect("weight_scale", (*experts, n, ceil_div(2 * width, NVFP4.group_size)))
    layer.expect("weight_scale_2", experts, (*experts, 1), (*experts, 1, 1), (), (1,))
    whole = whole.float().reshape(experts if whole.numel() > 1 else ()).expand(experts)
    codes, scales = codes.view(torch.uint8), scales.view(torch.uint8)
    return PlainWeight(NVFP4, NVFP4.group_size, codes, scales, global_scale=whole)


_READERS: dict[str, Callable[[Layer], PlainWeight]] = {
    "awq": _awq,
    "gptq": partial(_gptq, zero_offset=1),
    "gptq_v2": partial(_gptq, zero_offset=0),
    "compressed-tensors": _compressed_tensors,
    "gpt-oss": _gpt_oss,
    "modelopt": _modelopt,
}


def read_checkpoint(layout: Any, tensors: Any) -> PlainWeight:
    if not isinstance(layout, str) or layout not in _READERS:
        listed, hint = ", ".join(map(repr, _READERS)), suggestion(layout, _READERS)
        raise SpecError(f"layout is {layout!r}; it needs one of {listed}{hint}")
    if not isinstance(tensors, Mapping):
        raise SpecError(f"tensors is a {type(tensors).__name__}; it needs to be a dict")
    return _READERS[layout](Layer(f"the {layout!r} layout", tensors))
