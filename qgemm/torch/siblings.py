"""Guesses that a model's other layers will train on as many tokens as its first.

A forward pass meets its kernels one at a time, and would otherwise wait for each in turn.
"""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qgemm.runtime.ahead import compile_ahead
from qgemm.runtime.background import is_compiling
from qgemm.runtime.rehearsal import stand_in


class _Layer(Protocol):
    def children(self) -> Iterator[nn.Module]: ...
    def _rehearse(self, stream: Tensor) -> None: ...


# Layers by id, since a subclass may not be hashable.
_unguessed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register(module: _Layer) -> None:
    """It takes the place of its children."""
    _unguessed[id(module)] = module
    for child in module.children():
        _unguessed.pop(id(child), None)


def compile_siblings(a: Tensor) -> None:
    """`a` is the input of a product, and is taken to be like the model's residual stream.

    Where the cache had that product's kernels, this does nothing.
    """
    if not is_compiling():
        return
    stream = torch.empty(a.shape[:-1].numel(), a.shape[-1], dtype=a.dtype, device="meta")
    for key, module in list(_unguessed.items()):
        parameters = list(module.parameters())
        if parameters and all(type(x) is nn.Parameter and x.device == a.device for x in parameters):
            _unguessed.pop(key, None)
            layer: Any = type(module), module.fp8, *((x.shape, x.requires_grad) for x in parameters)
            compile_ahead(layer, a, partial(module._rehearse, stream), guess=True)


def activations(stream: Tensor, width: int) -> Tensor:
    return stream.new_empty(len(stream), width).requires_grad_()


def operands_of(linear: Any, dtype: torch.dtype) -> dict[str, Any]:
    """Its `b` and bias as meta tensors. It runs no parametrisation, and fails on a weight's."""
    own = dict(linear.named_parameters(recurse=False))
    weight, bias = own["weight"], own.get("bias")
    b = torch.empty_strided(weight.shape[::-1], weight.stride()[::-1], dtype=dtype, device="meta")
    return {"b": b.requires_grad_(weight.requires_grad), "bias": stand_in(bias)}
