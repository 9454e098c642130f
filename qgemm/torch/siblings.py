"""Guesses that a model's other layers and its loss head will train on as many tokens as its first.

A forward pass meets its kernels one at a time, and would otherwise wait for each in turn.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qgemm.runtime.ahead import backward_pass, compile_ahead
from qgemm.runtime.background import is_compiling
from qgemm.runtime.rehearsal import stand_in


class _Layer(Protocol):
    def children(self) -> Iterator[nn.Module]: ...
    def _rehearse(self, stream: Tensor) -> None: ...


# Layers by id, since a subclass may not be hashable.
_unguessed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_heads: list[Callable[[Tensor, int], None]] = []
_MOST_NODES = 32  # between an embedding and the first product, a norm in plain torch takes ten


def register(module: _Layer) -> None:
    """It takes the place of its children."""
    _unguessed[id(module)] = module
    for child in module.children():
        _unguessed.pop(id(child), None)


def register_head(rehearse: Callable[[Tensor, int], None]) -> None:
    """It is given a language model's stream, and the number of its classes."""
    _heads.append(rehearse)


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
    if classes := _vocabulary(a):
        with backward_pass():  # last of all, since the model may have a loss of its own
            for head in _heads:
                layer = head, classes, a.shape[-1], a.dtype
                compile_ahead(layer, a, partial(head, stream, classes), guess=True)


def _vocabulary(a: Tensor) -> int:
    """The rows of the largest embedding that `a` came from, if they outnumber its columns."""
    width, classes = a.shape[-1], 0
    for node in islice(_graph(a), _MOST_NODES):
        if node.name() == "EmbeddingBackward0":
            table = getattr(node.next_functions[0][0], "variable", None)
            if table is not None and len(table) > table.shape[1] == width:
                classes = max(classes, len(table))
    return classes


def _graph(tensor: Tensor) -> Iterator[Any]:
    """Its autograd nodes, the nearest first."""
    nodes: list[Any] = [tensor.grad_fn] if tensor.grad_fn else []
    for node in nodes:
        yield node
        nodes += [x for x, _ in node.next_functions if x and x not in nodes]


def activations(stream: Tensor, width: int) -> Tensor:
    return stream.new_empty(len(stream), width).requires_grad_()


def operands_of(linear: Any, dtype: torch.dtype) -> dict[str, Any]:
    """Its `b` and bias as meta tensors. It runs no parametrisation, and fails on a weight's."""
    own = dict(linear.named_parameters(recurse=False))
    weight, bias = own["weight"], own.get("bias")
    b = torch.empty_strided(weight.shape[::-1], weight.stride()[::-1], dtype=dtype, device="meta")
    return {"b": b.requires_grad_(weight.requires_grad), "bias": stand_in(bias)}
