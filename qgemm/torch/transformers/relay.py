"""What the layers of one inference call share. A step of decoding pays for every launch."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from qgemm.runtime.append import append
from qgemm.torch.transformers.projection import Rows
from qgemm.torch.transformers.stock import name_of, names_in
from qgemm.values import round_up

_STATIC = "transformers.cache_utils.StaticCache", "transformers.cache_utils.StaticLayer"
_UPDATE_VOCABULARY = """NotImplementedError add_ append arange cuda cumulative_length default_stream
    device index_copy_ is_initialized keys layer_class_to_replicate layers lazy_initialization len
    offload offloading only_non_sliding prefetch prefetch_stream shape torch update values
    wait_stream"""


class Relay:
    """It lets a layer's last product start the first norm of the next layer.

    It exists only while nothing comes between layers, so nothing can change their input, or write
    their weights. Kernels of torch's run before the first, and wait for any earlier writer.
    """

    def __init__(self, layers: list[Any]) -> None:
        self.following = [layer.input_layernorm for layer in layers[1:]]
        self.rows: Rows | None = None
        self._masks: list[tuple[Tensor, Tensor]] = []

    def next_norm(self) -> nn.Module | None:
        return self.following.pop(0) if self.following else None

    def additive(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        """A boolean mask as torch's attention would convert it, in every layer again."""
        if mask.dtype != torch.bool or torch.compiler.is_compiling():
            return mask
        for given, converted in self._masks:
            if given is mask and converted.dtype == dtype:
                return converted
        *leading, length = mask.shape
        padded = mask.new_full((*leading, round_up(length, 16)), -math.inf, dtype=dtype)
        self._masks.append((mask, padded[..., :length].masked_fill_(mask, 0)))  # rows stay aligned
        return self._masks[-1][1]


def is_static(store: Any) -> bool:
    """Whether a cache has one length at every step."""
    return name_of(type(store)) == _STATIC[0]


@cache
def _appends_as_known(cache_class: Any, layer_class: Any) -> bool:
    if (name_of(cache_class), name_of(layer_class)) != _STATIC:
        return False
    used = names_in(cache_class.update) | names_in(layer_class.update)
    return used <= set(_UPDATE_VOCABULARY.split())


def append_token(store: Any, index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
    """A static cache's `update` for one token, in one launch and not five. Otherwise None."""
    layers = () if torch.compiler.is_compiling() else getattr(store, "layers", ())
    if index >= len(layers) or k.shape[2] != 1:
        return None
    layer = layers[index]
    if not _appends_as_known(store.__class__, layer.__class__) or store.offloading:
        return None
    if not layer.is_initialized or "update" in vars(store) or "update" in vars(layer):
        return None
    append(layer.keys, layer.values, layer.cumulative_length, k, v)
    return layer.keys, layer.values
