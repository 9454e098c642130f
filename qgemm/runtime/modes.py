"""Whether any of torch's machinery has a part in a call, or it can go straight to a launch."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from qgemm.compat import any_autocast, dispatch_modes, in_functorch, may_have_tangents
from qgemm.errors import SpecError

SEQUENCES = (tuple, list)  # `tuple | list` would be built at every call
MAPPINGS = (dict, Mapping)  # the abstract class alone is slow to test for
_PLAIN = (Tensor, torch.nn.Parameter)


def involves_torch(values: Iterable[Any]) -> bool:
    """Autograd, autocast, a tracer or a tensor subclass. Every plain call pays for this check."""
    if any_autocast() or dispatch_modes() or may_have_tangents():
        return True
    for value in values:
        if type(value) in _PLAIN:
            if value.requires_grad and torch.is_grad_enabled():
                return True
        elif isinstance(value, Tensor) or (isinstance(value, SEQUENCES) and involves_torch(value)):
            return True
    return False


def is_tracked(x: Tensor) -> bool:
    """Whether autograd follows it, in reverse or in forward mode."""
    return (x.requires_grad and torch.is_grad_enabled()) or _has_tangent(x)


def _has_tangent(x: Tensor) -> bool:
    return may_have_tangents() and forward_ad.unpack_dual(x).tangent is not None


def is_traced(values: Iterable[Any]) -> bool:
    """Whether a launch on these must be an operator, for a mode or a tensor subclass to see."""
    subclassed = any(isinstance(value, Tensor) and type(value) not in _PLAIN for value in values)
    return subclassed or dispatch_modes() > 0


def is_transformed(values: Iterable[Any]) -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, which only torch's own
    operations follow. It raises for CUDA tensors, whose tangents a kernel would drop."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not in_functorch(tensors) and not any(map(_has_tangent, tensors)):
        return False
    if any(tensor.is_cuda for tensor in tensors):
        raise SpecError(
            "qgemm's kernels have no forward-mode gradient and no torch.func transform; use "
            "backward(), torch.autograd.grad or qgemm.reference"
        )
    return True
