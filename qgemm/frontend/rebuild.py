"""Turns parsed JSON back into qgemm's dataclasses and named tuples. It runs no code."""

import types
import typing
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from qgemm.frontend import dtypes
from qgemm.frontend.epilogue import Epilogue


def rebuild(kind: Any, value: Any) -> Any:
    """Rebuilds a value from its annotations, and refuses anything that does not fit them."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        options = [part for part in parts if part is not Epilogue]
        exact = [part for part in options if type(value) is part]
        return rebuild((exact or options)[0], value)
    if origin is tuple:
        kinds = [parts[0]] * len(value) if parts[-1] is ... else parts
        return tuple(rebuild(*pair) for pair in zip(kinds, value, strict=True))
    if is_dataclass(kind) or hasattr(kind, "_fields"):
        names = [field.name for field in fields(kind)] if is_dataclass(kind) else kind._fields
        value = dict(zip(names, value, strict=True)) if isinstance(value, list) else value
        hints = typing.get_type_hints(kind)
        return kind(**{name: rebuild(hints[name], value[name]) for name in names})
    if kind is torch.dtype and value in dtypes.BYTES:
        return dtypes.from_name(value)
    if value in parts if origin is typing.Literal else type(value) is kind:
        return value
    raise ValueError(f"{value!r} stands where it needs {getattr(kind, '__name__', kind)}")
