"""A linear layer, a gated MLP and a layer of experts. Their weights lie as Hugging Face's do."""

from typing import Any

import torch
from torch import Tensor, nn

import qgemm.language as ql
from qgemm import compat
from qgemm.errors import SpecError
from qgemm.frontend.routing import check_route
from qgemm.frontend.sizes import holds, same_shape
from qgemm.frontend.spec import Spec
from qgemm.runtime.routing import launch_route, weights_by_row
from qgemm.torch import siblings
from qgemm.torch.autograd.backward_plan import chain_backward_plan, product_backward_plan
from qgemm.torch.autograd.function import rehearse
from qgemm.torch.decoding import BY_EXPERT, is_decoding, launch_experts
from qgemm.torch.fp8_weights import Fp8Weights, weight_operand
from qgemm.torch.gate import Activation, Gate, apply_gate, gated
from qgemm.torch.products import chain, product
from qgemm.torch.routing import route_choices

_DENSE = Spec()
_Gate = Gate  # modules that were saved whole may hold this name


def redefines_operations(kind: type) -> bool:
    """Whether a tensor subclass, such as a quantised weight, gives `F.linear` its own meaning."""
    bases = [base for base in kind.__mro__ if base not in nn.Parameter.__mro__]
    if any(base.__name__ in ("DTensor", "FakeTensor", "FunctionalTensor") for base in bases):
        return False
    return any(vars(base).keys() & {"__torch_function__", "__torch_dispatch__"} for base in bases)


def _is_ordinary(tensor: Tensor | None) -> bool:
    if tensor is None or type(tensor) is nn.Parameter or type(tensor) is Tensor:
        return True
    if torch.compiler.is_dynamo_compiling():
        from qgemm.torch.compiling import constant_call

        return not constant_call(redefines_operations, type(tensor))
    return not redefines_operations(type(tensor))


def as_matrices(x: Tensor, width: int) -> Tensor:
    """A DTensor keeps its leading dimensions, since any of them may be sharded."""
    if x.dim() == 0 or not holds(x.shape[-1] == width):
        raise SpecError(f"x has shape {tuple(x.shape)}; it needs (..., {width})")
    if x.dim() == 1:
        return x[None]
    return x if x.dim() == 2 or hasattr(x, "device_mesh") else x.flatten(0, -2)


def with_rows_of(x: Tensor, y: Tensor) -> Tensor:
    """Undoes `as_matrices`. A needless view would cost the host time in both passes."""
    return y if x.dim() == 2 else y.reshape(*x.shape[:-1], y.shape[-1])


def check_choices(
    x: Tensor, expert_ids: Tensor, weights: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """An expert layer's arguments, each with a row for each token."""
    by_token = expert_ids.dim() > 0 and same_shape(expert_ids.shape[:-1], x.shape[:-1])
    if not (by_token and same_shape(weights.shape, expert_ids.shape)):
        raise SpecError(
            f"expert_ids has shape {tuple(expert_ids.shape)} and weights has "
            f"{tuple(weights.shape)}; both need x's {tuple(x.shape[:-1])} and then top_k"
        )
    tokens = as_matrices(x, width)
    if expert_ids.dim() == 2:
        return tokens, expert_ids, weights
    shape = tokens.shape[0], expert_ids.shape[-1]
    return tokens, expert_ids.reshape(shape), weights.reshape(shape)


class Linear(Fp8Weights, nn.Linear):
    """`torch.nn.Linear`. With `fp8`, it multiplies in block-scaled FP8."""

    weight_names = ("weight",)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        fp8: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.fp8 = fp8
        siblings.register(self)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias  # a parametrisation runs at each reading
        if not (_is_ordinary(weight) and _is_ordinary(bias)):
            return nn.functional.linear(x, weight, bias)
        tensors = {"a": as_matrices(x, weight.shape[-1]), "bias": bias}
        tensors |= weight_operand(self, "weight", weight, x, bias)
        return with_rows_of(x, product(_DENSE, tensors, fp8=self.fp8))

    def _rehearse(self, stream: Tensor) -> None:
        """Where its result could be added to the stream, a model may fuse that by `matmul`."""
        tensors = siblings.operands_of(self, stream.dtype)
        uses = [tensors | {"a": siblings.activations(stream, self.in_features)}]
        if self.out_features == stream.shape[1]:
            uses.append(uses[0] | {"c": siblings.activations(stream, self.out_features)})
        for given in uses:
            rehearse(product_backward_plan(_DENSE, given, None, product, self.fp8), given)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, fp8={self.fp8}"


class GatedMLP(nn.Module):
    """`down(activation(gate(x)) * up(x))`, with `activation` written in `qgemm.language`.

    It fuses its children while they are plain, and otherwise calls them.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: Activation = ql.silu,
        *,
        bias: bool = False,
        fp8: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate_up_proj = Linear(hidden_size, 2 * intermediate_size, bias, device, dtype)
        self.down_proj = Linear(intermediate_size, hidden_size, bias, device, dtype)
        self.fp8, self._spec = fp8, Spec(epilogue=Gate(activation))
        siblings.register(self)

    @property
    def fp8(self) -> bool:
        return self._fp8

    @fp8.setter
    def fp8(self, fp8: bool) -> None:
        self._fp8 = fp8
        for module in self.modules():
            if isinstance(module, Linear):
                module.fp8 = fp8

    def forward(self, x: Tensor) -> Tensor:
        up, down = self.gate_up_proj, self.down_proj
        if not (self._can_fuse(up) and self._can_fuse(down)):
            return down(apply_gate(self._spec, up(x), next(up.parameters(), None)))
        w_up, b_up, w_down, b_down = inputs = up.weight, up.bias, down.weight, down.bias
        first, early = gated(self._spec, as_matrices(x, w_up.shape[-1]), None, bias=b_up)
        early |= weight_operand(up, "weight", w_up, x, *inputs)
        late = weight_operand(down, "weight", w_down, x, *inputs) | {"bias": b_down}
        return with_rows_of(x, chain(first, early, _DENSE, late, fp8=self._fp8))

    def _rehearse(self, stream: Tensor) -> None:
        children = self.gate_up_proj, self.down_proj
        up, late = (siblings.operands_of(child, stream.dtype) for child in children)
        x = siblings.activations(stream, len(up["b"]))
        first, early = gated(self._spec, x, up["b"], bias=up["bias"])
        if bwd := chain_backward_plan(first, early, _DENSE, late, False, product, self._fp8):
            rehearse(bwd, early, late)

    def _can_fuse(self, child: Any) -> bool:
        """Whether calling a child would do nothing but multiply by its weight."""
        plain = type(child) is nn.Linear or (type(child) is Linear and child.fp8 == self._fp8)
        if not plain or "forward" in child.__dict__ or compat.has_hooks(child):
            return False
        return _is_ordinary(child.weight) and _is_ordinary(child.bias)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "fp8" in state:  # saved with children of torch's class, which know nothing of FP8
            for child in self.children():
                if type(child) is nn.Linear:
                    child.__class__ = Linear
            self.fp8 = self.__dict__.pop("fp8")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Llama keeps the gate and the up projection apart."""
        for kind in ("weight", "bias"):
            apart = [f"{prefix}{name}_proj.{kind}" for name in ("gate", "up")]
            if all(key in state for key in apart):
                state[f"{prefix}gate_up_proj.{kind}"] = torch.cat([state.pop(key) for key in apart])
        super()._load_from_state_dict(state, prefix, *rest)


class Experts(Fp8Weights):
    """Gated MLPs, of which each token takes a weighted few."""

    weight_names = ("gate_up_proj", "down_proj")

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        activation: Activation = ql.silu,
        *,
        fp8: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()

        def weights(rows: int, columns: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, rows, columns, device=device, dtype=dtype))

        self.gate_up_proj = weights(2 * intermediate_size, hidden_size)
        self.down_proj = weights(hidden_size, intermediate_size)
        self.num_experts, self.fp8 = num_experts, fp8
        self._spec = Spec(varlen="m", gather=True, epilogue=Gate(activation))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert starts as `torch.nn.Linear` would."""
        for weight in (self.gate_up_proj, self.down_proj):
            bound = max(weight.shape[-1], 1) ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """x is (..., hidden_size), and the others (..., top_k). An id out of range is dropped."""
        up, down = self.gate_up_proj, self.down_proj  # a parametrisation runs at each reading
        tokens, expert_ids, weights = check_choices(x, expert_ids, weights, up.shape[-1])
        # Weighing rows before the down projection means that its result need not be saved.
        if decoding := is_decoding(x, expert_ids, weights, up, down):
            experts = check_route(expert_ids, self.num_experts)
            routing, by_row = launch_route(expert_ids, experts, weights)
        else:
            routing = route_choices(expert_ids, self.num_experts)
            by_row = weights_by_row(weights, routing)
        first, early = gated(self._spec, tokens, None, weight=by_row)
        early |= weight_operand(self, "gate_up_proj", up, x, weights, down)
        late = weight_operand(self, "down_proj", down, x, weights, up)
        if decoding:
            y = launch_experts(first, early, late, routing, fp8=self.fp8)
        else:
            y = chain(first, early, BY_EXPERT, late, routing=routing, fp8=self.fp8)
        return with_rows_of(x, y)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Qwen3-MoE's checkpoints keep each projection of each expert apart."""
        for name, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            experts = range(self.num_experts)
            apart = [f"{prefix}{i}.{part}_proj.weight" for i in experts for part in parts]
            if apart and all(key in state for key in apart):
                rows = torch.cat([state.pop(key) for key in apart])
                state[prefix + name] = rows.unflatten(0, (self.num_experts, -1))
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        experts, hidden, inner = self.down_proj.shape
        return f"{experts}, hidden_size={hidden}, intermediate_size={inner}, fp8={self.fp8}"
