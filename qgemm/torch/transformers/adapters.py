"""PEFT's LoRA, as the second product of the layer that it adapts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qgemm.frontend.spec import Spec
from qgemm.torch.products import product
from qgemm.torch.transformers.stock import is_dense, is_untouched, name_of

_LORA = "peft.tuners.lora.layer.Linear"
_PLAIN = Spec()


class Adapter(NamedTuple):
    down: Tensor  # (rank, k)
    up: Tensor  # (n, rank)
    scale: float
    dropout: float
    first_column: int = 0  # in a stack of projections


def base_layer(module: Any) -> Any:
    """The layer under any of PEFT's adapters."""
    while hasattr(module, "base_layer"):
        module = module.base_layer
    return module


def _is_a_product(layer: Any) -> bool:
    plain = type(layer) is nn.Linear and is_untouched(layer)
    return plain and layer.bias is None and is_dense(layer.weight)


def read_lora(module: Any) -> tuple[Adapter, ...] | None:
    """The adapters that are in effect. None of any other module, or of a variant such as DoRA."""
    if name_of(type(module)) != _LORA or not is_untouched(module):
        return None
    if module.disable_adapters or module.merged:  # if both, its forward first undoes the merge
        return None if module.disable_adapters and module.merged else ()
    adapters = []
    for name in module.active_adapters:
        if name not in module.lora_A:
            continue
        down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
        if name in module.lora_variant or not (_is_a_product(down) and _is_a_product(up)):
            return None
        if type(dropout) not in (nn.Identity, nn.Dropout) or not is_untouched(dropout):
            return None
        rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
        adapters.append(Adapter(down.weight, up.weight, module.scaling[name], rate))
    return tuple(adapters)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


def second_product(x: Tensor, adapters: Sequence[Adapter], columns: int) -> dict[str, Tensor]:
    """`a2` and `b2`, in x's dtype. Several adapters are one whose rank is the sum of theirs."""
    alike = all(not one.dropout and one.scale == adapters[0].scale for one in adapters)
    results = []
    for group in [adapters] if alike else [[one] for one in adapters]:
        rows = F.dropout(x, group[0].dropout) if group[0].dropout else x
        down = _joined([one.down for one in group], 0).to(x.dtype)
        results.append(product(_PLAIN, {"a": rows, "b": down.mT, "alpha": group[0].scale}))
    ups = []
    for one in adapters:
        margins = one.first_column, columns - one.first_column - one.up.shape[0]
        ups.append(F.pad(one.up, (0, 0, *margins)) if any(margins) else one.up)
    return {"a2": _joined(results, 1), "b2": _joined(ups, 1).to(x.dtype).mT}
