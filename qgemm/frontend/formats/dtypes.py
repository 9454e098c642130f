"""Element types, by the names that plans store."""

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
HALVES = ("bfloat16", "float16")
FLOATS = (*HALVES, "float32", "float64")
INDICES = ("int32", "int64")


def size_of(name: str) -> int:
    """In bytes. Narrow floats, packed or not, are addressed a byte at a time."""
    return BYTES.get(name, 1)


def name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def from_name(name: str) -> torch.dtype:
    return getattr(torch, name)


def kind_of(name: str) -> Kind:
    if name == "bool":
        return "bool"
    return "float" if "float" in name else "int"
