"""Format `qgemm.packed`: a weight's plain form as named tensors, for state dicts."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from qgemm.errors import SpecError
from qgemm.frontend.packed.checkpoints import Layer
from qgemm.frontend.packed.formats import (
    FORMATS,
    SCALE_DTYPES,
    TENSOR_FIELDS,
    PlainWeight,
    WeightFormat,
)
from qgemm.values import ceil_div

FORMAT, VERSION = "qgemm.packed", 1
HEADER = "header"  # JSON in a uint8 tensor, since safetensors stores nothing but tensors
KEYS = (HEADER, *TENSOR_FIELDS)


def write_state(plain: PlainWeight) -> dict[str, Tensor]:
    header = {"format": FORMAT, "version": VERSION}
    header |= {"weight_format": plain.format.name, "group_size": plain.group_size}
    text = torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8, device="cpu")
    tensors = zip(KEYS, (text, *plain[2:]), strict=True)
    return {name: _alone(x.contiguous()) for name, x in tensors if isinstance(x, Tensor)}


def _alone(tensor: Tensor) -> Tensor:
    """Savers take tensors that share a storage, as the views of a joined weight do, for tied."""
    return tensor if tensor.nbytes == tensor.untyped_storage().nbytes() else tensor.clone()


def check_version(version: Any) -> None:
    if version != VERSION:
        raise SpecError(
            f"a stored PackedWeight has format version {version!r}, and this qgemm reads up to "
            f"{VERSION}"
        )


def _read_header(text: Tensor) -> tuple[WeightFormat, int]:
    header = None
    with suppress(ValueError, TypeError):
        header = None if text.is_meta else json.loads(bytes(text.tolist()))
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise SpecError(f'{HEADER} is damaged: it needs JSON with "format": "{FORMAT}"')
    version, name, size = map(header.get, ("version", "weight_format", "group_size"))
    check_version(version)
    form = FORMATS.get(str(name))
    if not form or type(size) is not int or size < 1 or (form.micro and size != form.group_size):
        raise SpecError(f"{HEADER} names an unknown format: {name!r} in groups of {size!r}")
    return form, size


def read_state(tensors: Mapping[str, Any]) -> PlainWeight:
    layer = Layer("a stored PackedWeight", tensors)
    form, size = _read_header(layer.read(HEADER, (torch.uint8,)))
    codes = layer.read("codes", (torch.uint8,))
    scales = layer.read("scales", (torch.uint8,) if form.micro else SCALE_DTYPES)
    zeros = layer.read("zeros", (torch.uint8,)) if form.zero_points else None
    integers = not (form.micro or form.levels)
    index = layer.optional("group_index", (torch.int32,)) if integers else None
    whole = layer.read("global_scale", (torch.float32,)) if form.has_global_scale else None
    layer.finish()
    for part, tensor in (("codes", codes), ("scales", scales)):
        if tensor.dim() < 2 or tensor.numel() == 0:
            layer.refuse(part, "a row for each output")
    plain = PlainWeight(form, size, codes, scales, zeros, index, whole)
    groups = ceil_div(plain.k, size) if index is None else scales.shape[-1]
    layer.expect("scales", (*codes.shape[:-1], groups))
    layer.expect("zeros", scales.shape)
    layer.expect("group_index", (*codes.shape[:-2], plain.k), (plain.k,))
    layer.expect("global_scale", codes.shape[:-2])
    if index is not None:
        layer.group_size("scales", plain.k, groups, "group_index")
    return plain
