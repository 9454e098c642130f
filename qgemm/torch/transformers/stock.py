"""Recognises transformers' own classes, and gives their instances another `forward`."""

import inspect
import re
import sys
from functools import cache, wraps
from typing import Any, ClassVar

import torch
from torch import nn

from qgemm import compat
from qgemm.torch.modules import redefines_operations

FAMILIES = (
    "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "mixtral", "qwen3_moe",
    "deepseek_v3", "gpt_oss",
)  # fmt: skip
_FILES = {f"transformers.models.{family}.modeling_{family}" for family in FAMILIES}


class Converted(nn.Module):
    """A mixin that goes before a stock class. Where it cannot fuse, it calls `super().forward`."""

    replaces: ClassVar[str]  # a pattern for the names of the stock classes
    # The names that their `forward` may use. Any other is a feature that the mixin would ignore.
    vocabulary: ClassVar[str | None]
    shows_signature: ClassVar[bool] = False  # `generate` and `Trainer` read a model's

    own_forward: ClassVar[Any]
    stock_file: ClassVar[Any]
    stock_names: ClassVar[frozenset[str]]
    stock_parameters: ClassVar[tuple[str, ...]]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle would find the stock class under this one's name."""
        if "stock_file" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return unpickle_converted, type(self).__bases__, self.__getstate__()


def unpickle_converted(mixin: Any, stock: Any) -> nn.Module:
    """Pickles name this function and the mixins: keep them where they are."""
    return object.__new__(stock if objection(mixin, stock) else _subclass(mixin, stock))


def is_stock(kind: type) -> bool:
    """Whether one of the families defines this very class."""
    name = kind.__module__
    return name in _FILES and getattr(sys.modules[name], kind.__name__, None) is kind


def names_in(function: Any) -> frozenset[str]:
    """Its globals, attributes and keywords."""
    code = inspect.unwrap(function).__code__
    keywords = (x for names in code.co_consts if isinstance(names, tuple) for x in names)
    return frozenset((*code.co_names, *(x for x in keywords if isinstance(x, str))))


def objection(mixin: type[Converted], stock: Any) -> str | None:
    """Why the mixin might not compute what this class does."""
    if "forward" not in vars(mixin):
        return None
    written_in = getattr(inspect.unwrap(stock.forward), "__globals__", {}).get("__name__")
    if written_in != stock.__module__:
        return f"its forward was replaced by one from {written_in}"
    if mixin.vocabulary and (unknown := names_in(stock.forward) - set(mixin.vocabulary.split())):
        return f"its forward uses {', '.join(sorted(unknown))}, which qgemm does not know"
    return None


def mixin_for(kind: type, mixins: tuple[type[Converted], ...]) -> type[Converted] | None:
    matching = (mixin for mixin in mixins if re.fullmatch(mixin.replaces, kind.__name__))
    return next(matching, None) if is_stock(kind) else None


def convert(module: Any, mixin: Any) -> None:
    module.__class__ = _subclass(mixin, module.__class__)


@cache
def _subclass(mixin: Any, stock: Any) -> Any:
    """It keeps the stock name, by which transformers saves, shards and records a model."""
    members = {
        "__module__": stock.__module__,
        "stock_file": sys.modules[stock.__module__],
        "stock_names": names_in(stock.forward),
        "stock_parameters": tuple(inspect.signature(stock.forward).parameters),
    }
    if mixin.shows_signature:

        @wraps(stock.forward)
        def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
            return mixin.forward(self, *arguments, **keywords)

        members["forward"] = forward
    kind: Any = type(stock.__name__, (mixin, stock), members)
    kind.own_forward = staticmethod(kind.forward)  # transformers may have wrapped it
    return kind


def is_untouched(module: nn.Module) -> bool:
    """Whether calling it would run its class's `forward`, and nothing else."""
    return "forward" not in module.__dict__ and not compat.has_hooks(module)


def is_plain(module: nn.Module, mixin: type[Converted]) -> bool:
    """Whether a parent may do this child's work without calling it."""
    if not isinstance(module, mixin):
        return False
    return type(module).forward is type(module).own_forward and is_untouched(module)


def is_dense(tensor: torch.Tensor | None) -> bool:
    """False of a quantised or sharded tensor, whose class decides what an operation means."""
    if tensor is None or type(tensor) is nn.Parameter or type(tensor) is torch.Tensor:
        return True
    if torch.compiler.is_dynamo_compiling() or hasattr(tensor, "device_mesh"):
        return False
    return not redefines_operations(type(tensor))


def name_of(thing: Any) -> str:
    """A class's or a function's."""
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__name__', '')}"
