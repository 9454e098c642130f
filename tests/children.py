"""Ways in which training code changes a module's children, and a plain twin to compare with."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_map_only


class PlainMLP(nn.Module):
    def __init__(self, ours):
        super().__init__()
        for name, child in ours.named_children():
            weight = child.weight
            twin = nn.Linear(
                *weight.shape[::-1], child.bias is not None, weight.device, weight.dtype
            )
            twin.load_state_dict(child.state_dict())
            self.add_module(name, twin)

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class DoublingWeight(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **(keywords or {}))
        if function is F.linear:
            return 2 * result
        return result.as_subclass(cls) if function is torch.Tensor.detach else result


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        options = {"dtype": inner.dtype, "device": inner.device, "strides": inner.stride()}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **options)
        wrapper.wrapped = inner
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        arguments, keywords = tree_map_only(cls, lambda x: x.wrapped, (arguments, keywords or {}))
        return tree_map_only(torch.Tensor, cls, function(*arguments, **keywords))


def _lora(mlp, name):
    import peft

    config = peft.LoraConfig(r=8, target_modules=[name], init_lora_weights=False)
    peft.inject_adapter_in_model(config, mlp)


def _own_forward(mlp, name):
    inner = copy.deepcopy(mlp.get_submodule(name))
    mlp.get_submodule(name).forward = lambda x: 2 * inner(x)


def _subclass(mlp, name):
    mlp.get_submodule(name).__class__ = Doubling


def _subclass_weight(mlp, name):
    child = mlp.get_submodule(name)
    child.weight = nn.Parameter(child.weight.detach().as_subclass(DoublingWeight), False)


def _on_child(change):
    return lambda mlp, name: change(mlp.get_submodule(name))


def _wrapped(wrap):
    return lambda mlp, name: mlp.set_submodule(name, wrap(mlp.get_submodule(name)))


CHANGES = {
    "lora": _lora,
    "hook": _on_child(lambda c: c.register_forward_hook(lambda _, x, y: 2 * y)),
    "pre_hook": _on_child(lambda c: c.register_forward_pre_hook(lambda _, x: 2 * x[0])),
    "backward_hook": _on_child(
        lambda c: c.register_full_backward_hook(lambda _, x, y: (2 * x[0],))
    ),
    "backward_pre_hook": _on_child(
        lambda c: c.register_full_backward_pre_hook(lambda _, y: (2 * y[0],))
    ),
    "weight_norm": _on_child(parametrizations.weight_norm),
    "pruning": _on_child(lambda c: prune.l1_unstructured(c, "weight", 0.5)),
    "own_forward": _own_forward,
    "subclass": _subclass,
    "subclass_weight": _subclass_weight,
    "sequential": _wrapped(lambda c: nn.Sequential(c, nn.Tanh())),
    "checkpoint": _wrapped(checkpoint_wrapper),
}


def changed_twins(ours, change, name):
    twins = ours, PlainMLP(ours)
    for mlp in twins:
        torch.manual_seed(1)
        CHANGES[change](mlp, name)
    return twins


def outcome(module, x, *more, run=None):
    """The result, and the gradients of x and of every parameter that trains."""
    x = x.detach().requires_grad_()
    inputs = {"x": x} | {name: p for name, p in module.named_parameters() if p.requires_grad}
    y = (module if run is None else run)(x, *more)
    found = torch.autograd.grad(
        y.float().square().sum(), [*inputs.values()], materialize_grads=True
    )
    return dict(zip(inputs, found, strict=True)) | {"y": y.detach()}


def negated(x):
    """The same value, in memory that holds its negative."""
    return torch._neg_view(-x)
