"""The dtypes of epilogue arguments and outputs, by the names that plans store."""

from typing import Literal

import torch

Kind = Literal["float", "int", "bool"]

FLOATS = ("bfloat16", "float16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
INDICES = ("int32", "int64")
_BY_KIND: dict[Kind, tuple[str, ...]] = {"float": FLOATS, "int": INTEGERS, "bool": ("bool",)}
_KINDS = {name: kind for kind, names in _BY_KIND.items() for name in names}
BYTES: dict[str, int] = {name: getattr(torch, name).itemsize for name in _KINDS}


def name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def from_name(name: str) -> torch.dtype:
    return getattr(torch, name)


def kind_of(name: str) -> Kind:
    return _KINDS[name]
