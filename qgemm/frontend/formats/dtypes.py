"""The dtypes of epilogue arguments and outputs, by the names that plans store."""

from typing import Literal

import torch

Kind = Literal["float", "int", "bool"]

BYTES = {
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "bool": 1,
}
FLOATS = ("bfloat16", "float16", "float32", "float64")
INDICES = ("int32", "int64")
_KINDS: dict[str, Kind] = {name: "float" if name in FLOATS else "int" for name in BYTES}
_KINDS["bool"] = "bool"


def name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def from_name(name: str) -> torch.dtype:
    return getattr(torch, name)


def kind_of(name: str) -> Kind:
    return _KINDS[name]
