"""The cache key of a `ql.constexpr`: its value, with all the state that tracing could read."""

import enum
import hashlib
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from qgemm.compat import version_of
from qgemm.errors import SpecError
from qgemm.values import is_python_zero

_EXACT = frozenset({type(None), bool, int, str, bytes, torch.dtype})  # equal only if the same
_PLAIN = _EXACT | {float, complex}
_LIBRARIES = sys.stdlib_module_names | {"numpy", "qgemm", "torch"}
_MAX_PARTS = 20_000
_MAX_TENSOR = 256  # elements; an epilogue reads no constants from a larger one


def constant_key(name: str, value: Any) -> tuple[Any, ...]:
    """Equal only for values that trace alike: not 1 and 1.0, nor an object that has changed."""
    kind = type(value)
    if kind in _EXACT:
        return kind, value
    if kind is float:
        return kind, repr(value)
    if kind in (tuple, list):
        return (kind, *(constant_key(name, item) for item in value))
    if isinstance(value, Tensor) or kind.__hash__ is None:
        raise SpecError(f"{name} is a {kind.__name__}, but a ql.constexpr needs an immutable value")
    if _is_library_code(value):
        return kind, value
    state = _State(name, value)
    return kind, tuple(state.parts), tuple(state.identities)


def can_change(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(can_change, value))
    return not (type(value) in _PLAIN or _is_library_code(value))


def reached_by(name: str, value: Any) -> set[int | str]:
    """The ids of the objects and cells that a value reaches, and the names that its code reads."""
    reached: set[int | str] = set()
    for part in _State(name, value).objects:
        reached.add(id(part))
        if isinstance(part, FunctionType) and not _is_library_code(part):
            reached.update(map(id, part.__closure__ or ()), _read_code(part.__code__)[1])
    return reached


def constant_text(name: str, value: Any) -> str:
    """How a plan records a value, for this process or another."""
    if _is_literal(value) and not is_python_zero(value):
        return repr(value)
    digest = hashlib.sha256(repr(_State(name, value).parts).encode()).hexdigest()[:16]
    label = getattr(value, "__qualname__", type(value).__qualname__)
    return f"{repr(value) if _is_literal(value) else label} #{digest}"


def is_constant(name: str, value: Any, text: str) -> bool:
    """Whether a plan's `text` records `value`. 0.1.0's, and a zero `beta`'s, have no digest."""
    bare = "0" if is_python_zero(value) else getattr(value, "__qualname__", None) or repr(value)
    return text == bare or text == constant_text(name, value)


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if type(value) in (tuple, list) else type(value) in _PLAIN


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_library_code(value: Any) -> bool:
    """A library's function, class or module, which its name identifies."""
    if isinstance(value, FunctionType):
        return not value.__closure__ and _is_library(value.__globals__.get("__name__"))
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | None)
    if isinstance(value, ModuleType):
        return _is_library(value.__name__)
    return isinstance(value, type) and _is_library(value.__module__)


@lru_cache(maxsize=1024)
def _read_code(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """A digest of what the code does, wherever it stands in its file, and the names it reads."""
    names, constants = list(code.co_names), []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constant, inner = _read_code(constant)
            names += inner
        constants.append(sorted(map(repr, constant)) if type(constant) is frozenset else constant)
    text = repr((code.co_code, code.co_names, constants))
    return hashlib.sha256(text.encode()).hexdigest(), tuple(dict.fromkeys(names))


class _State:
    """All that a value reaches: `parts` mean the same in any process, `identities` only here."""

    def __init__(self, name: str, value: Any) -> None:
        self.parts: list[Any] = []
        self.identities: list[Any] = []
        self.objects: list[Any] = []
        seen: dict[int, tuple[int, Any]] = {}  # it holds each object, so that no id is reused
        pending = [value]
        while pending:
            value = pending.pop()
            self.objects.append(value)
            if type(value) in _PLAIN:
                self.parts.append(repr(value))
            elif type(value) in (tuple, list):
                self.parts.append((type(value).__name__, len(value)))
                pending += value
            elif id(value) in seen:
                self.parts.append(seen[id(value)][0])
            else:
                seen[id(value)] = len(seen), value
                self.parts.append((type(value).__qualname__,))
                pending.append(list(self._contents(value)))
            if len(self.parts) > _MAX_PARTS:
                raise SpecError(
                    f"{name} reaches more than {_MAX_PARTS:,} objects, too many to watch for a "
                    "change; a ql.constexpr needs only the values that the epilogue reads"
                )

    def _contents(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is dict:
            return value.items()
        if kind in (set, frozenset):
            return sorted(value, key=repr)
        if kind.__eq__ is object.__eq__ and kind.__hash__ is object.__hash__:
            self.identities.append(value)
        if _is_library_code(value) or isinstance(value, logging.Logger):
            return [getattr(value, "__qualname__", None) or getattr(value, "__name__", None)]
        if isinstance(value, FunctionType):
            return _function_contents(value)
        if isinstance(value, MethodType | staticmethod | classmethod):
            return value.__func__, getattr(value, "__self__", None)
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, ModuleType):
            return [(n, x) for n, x in vars(value).items() if n[0] != "_" and _is_literal(x)]
        if isinstance(value, enum.Enum):
            return kind.__qualname__, value.name, value.value
        if isinstance(value, type):
            return value.__qualname__, value.__bases__, _class_attributes(value)
        if isinstance(value, Tensor):
            return self._tensor_contents(value)
        return _object_contents(value)

    def _tensor_contents(self, tensor: Tensor) -> Iterable[Any]:
        self.identities.append(id(tensor))
        if tensor.numel() > _MAX_TENSOR:
            return ()
        if tensor.is_cpu:
            with suppress(RuntimeError):  # a tracer's tensor has no values
                return [tensor.tolist()]
        return [version_of(tensor)]  # reading it would wait for the GPU


def _function_contents(function: FunctionType) -> Iterator[Any]:
    yield function.__defaults__, function.__kwdefaults__, vars(function) or None
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            cells.append(cell.cell_contents)
    yield cells
    if _is_library(function.__globals__.get("__name__")):
        yield function.__qualname__
        return
    digest, names = _read_code(function.__code__)
    read = [function.__globals__[name] for name in names if name in function.__globals__]
    yield digest, read
    for module in (*read, *cells):
        if isinstance(module, ModuleType) and not _is_library_code(module):
            yield [vars(module)[name] for name in names if name in vars(module)]


def _class_attributes(kind: type) -> list[Any]:
    """Without what Python, `abc` and `dataclasses` keep there."""
    return [
        (name, value)
        for name, value in vars(kind).items()
        if name != "_abc_impl"
        and not type(value).__name__.endswith("_descriptor")
        and (not name.startswith("__") or _is_written_method(value))
    ]


def _is_written_method(value: Any) -> bool:
    return isinstance(value, FunctionType) and not (
        _is_library(value.__globals__.get("__name__")) or value.__code__.co_filename == "<string>"
    )


def _object_contents(value: Any) -> Iterator[Any]:
    """Pickle's protocol reaches into slots, partials, arrays and the library's containers."""
    yield type(value)
    if hasattr(type(value), "constant_state"):
        yield value.constant_state()
        return
    yield getattr(value, "__dict__", None)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # whatever its author raises to forbid pickling
        return
    for part in (reduced,) if isinstance(reduced, str) else reduced[1:]:
        yield list(part) if isinstance(part, Iterator) else part
