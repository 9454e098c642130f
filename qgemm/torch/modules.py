"""A linear layer, a gated MLP and a layer of experts. Their weights lie as Hugging Face's do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import qgemm.language as ql
from qgemm.errors import SpecError
from qgemm.frontend.epilogue import Epilogue
from qgemm.frontend.spec import Spec
from qgemm.routing import route
from qgemm.torch.products import chain, product

Activation = Callable[[ql.Value], ql.Value]

_DENSE, _BY_EXPERT = Spec(), Spec(varlen="m")


class _Gate(Epilogue):
    """`activation(gate) * up` over the two halves. An epilogue takes both halves itself."""

    def __init__(self, activation: Activation) -> None:
        if not callable(activation):
            raise SpecError(f"activation is {activation!r}; it needs a function, such as ql.silu")

        def gate(
            acc: ql.Value, bias: ql.PerColumn | None = None, weight: ql.PerRow | None = None
        ) -> Any:
            z = acc if bias is None else acc + bias
            if not isinstance(activation, Epilogue):
                first, second = ql.split_halves(z)
                y = activation(first) * second
            else:
                y = activation(z, halves=True) if "halves" in activation.keys else activation(z)
            return y if weight is None else y * weight

        super().__init__(gate)
        self._activation = activation

    def __reduce__(self) -> Any:
        return _Gate, (self._activation,)


def _as_matrices(x: Tensor, width: int) -> Tensor:
    """A DTensor keeps its leading dimensions, since any of them may be sharded."""
    if x.dim() == 0 or x.shape[-1] != width:
        raise SpecError(f"x has shape {tuple(x.shape)}; it needs (..., {width})")
    if x.dim() == 1:
        return x[None]
    return x if x.dim() == 2 or hasattr(x, "device_mesh") else x.flatten(0, -2)


def _with_rows_of(x: Tensor, y: Tensor) -> Tensor:
    """Undoes `_as_matrices`. A needless view would cost the host time in both passes."""
    return y if x.dim() == 2 else y.reshape(*x.shape[:-1], y.shape[-1])


class Linear(nn.Linear):
    """`torch.nn.Linear`. With `fp8`, it multiplies in block-scaled FP8."""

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

    def forward(self, x: Tensor) -> Tensor:
        tensors = {"a": _as_matrices(x, self.in_features), "b": self.weight.mT, "bias": self.bias}
        return _with_rows_of(x, product(_DENSE, tensors, fp8=self.fp8))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, fp8={self.fp8}"


class GatedMLP(nn.Module):
    """`down(activation(gate(x)) * up(x))`, with `activation` written in `qgemm.language`."""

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
        self.gate_up_proj = nn.Linear(hidden_size, 2 * intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)
        self.fp8, self._spec = fp8, Spec(epilogue=_Gate(activation))

    def forward(self, x: Tensor) -> Tensor:
        up, down = self.gate_up_proj, self.down_proj
        first = {"a": _as_matrices(x, up.in_features), "b": up.weight.mT, "bias": up.bias}
        second = {"b": down.weight.mT, "bias": down.bias}
        return _with_rows_of(x, chain(self._spec, first, _DENSE, second, fp8=self.fp8))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Llama keeps the gate and the up projection apart."""
        for kind in ("weight", "bias"):
            apart = [f"{prefix}{name}_proj.{kind}" for name in ("gate", "up")]
            if all(key in state for key in apart):
                state[f"{prefix}gate_up_proj.{kind}"] = torch.cat([state.pop(key) for key in apart])
        super()._load_from_state_dict(state, prefix, *rest)


class Experts(nn.Module):
    """Gated MLPs, of which each token takes a weighted few."""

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
        self._spec = Spec(varlen="m", gather=True, epilogue=_Gate(activation))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert starts as `torch.nn.Linear` would."""
        for weight in (self.gate_up_proj, self.down_proj):
            bound = max(weight.shape[-1], 1) ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """x is (..., hidden_size), and the others (..., top_k). An id out of range is dropped."""
        if expert_ids.shape[:-1] != x.shape[:-1] or weights.shape != expert_ids.shape:
            raise SpecError(
                f"expert_ids has shape {tuple(expert_ids.shape)} and weights has "
                f"{tuple(weights.shape)}; both need x's {tuple(x.shape[:-1])} and then top_k"
            )
        tokens = _as_matrices(x, self.gate_up_proj.shape[-1])
        if expert_ids.dim() != 2:
            expert_ids = expert_ids.reshape(tokens.shape[0], expert_ids.shape[-1])
        routing = route(expert_ids, self.num_experts)
        # Weighing rows before the down projection means that its result need not be saved.
        by_row = weights.flatten().index_select(0, routing.order)
        first = {"a": tokens, "b": self.gate_up_proj.mT, "weight": by_row}
        second = {"b": self.down_proj.mT}
        y = chain(self._spec, first, _BY_EXPERT, second, routing=routing, fp8=self.fp8)
        return _with_rows_of(x, y)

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
