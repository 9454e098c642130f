"""A linear layer and a layer of experts, on packed weights."""

from typing import Any

from torch import Tensor, nn

import qgemm.language as ql
from qgemm.errors import SpecError
from qgemm.frontend.packed.weight import PackedWeight
from qgemm.frontend.routing import check_combine
from qgemm.frontend.spec import Spec
from qgemm.torch.decoding import BY_EXPERT, is_decoding, launch_experts
from qgemm.torch.gate import Activation, Gate, gated
from qgemm.torch.modules import as_matrices, check_choices, with_rows_of
from qgemm.torch.operators import sum_rows
from qgemm.torch.packed_module import PackedModule
from qgemm.torch.products import chain, product
from qgemm.torch.routing import route_choices

_DENSE = Spec()


def _bias_for(name: str, bias: Tensor | None, weight: PackedWeight) -> nn.Parameter | None:
    """A parameter stays itself, and another tensor keeps its `requires_grad`."""
    if bias is None:
        return None
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        raise SpecError(f"{name} needs to be a floating-point tensor, or None")
    if bias.shape != weight.shape[:-1]:
        needed = tuple(weight.shape[:-1])
        raise SpecError(f"{name} has shape {tuple(bias.shape)}; it needs {needed}")
    return bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, bias.requires_grad)


class PackedLinear(PackedModule, nn.Linear):
    """`F.linear(x, weight.dequantize(), bias)`. Gradients reach `x` and the bias.

    It is an `nn.Linear` so that adapter libraries, such as PEFT, will wrap it.
    """

    def __init__(self, weight: PackedWeight, bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        self.hold("weight", weight)
        if len(weight.shape) != 2:
            raise SpecError(f"weight has shape {tuple(weight.shape)}; it needs (n, k)")
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", _bias_for("bias", bias, weight))

    @property
    def weight(self) -> PackedWeight:  # type: ignore[override]
        return self.held("weight")

    def forward(self, x: Tensor) -> Tensor:
        tensors: dict[str, Any] = {"a": as_matrices(x, self.in_features), "b": self.weight}
        if (bias := self.bias) is not None:  # a None would keep a launch from its shortcut
            tensors["bias"] = bias
        return with_rows_of(x, product(_DENSE, tensors))

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.weight.format}"
        )


class PackedExperts(PackedModule):
    """`Experts` on packed weights, of (experts, 2 * inner, hidden) and (experts, hidden, inner).

    The gate's rows are the first half of `gate_up`, or with `interleaved` its even rows.
    """

    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(
        self,
        gate_up: PackedWeight,
        down: PackedWeight,
        activation: Activation = ql.silu,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.hold("gate_up", gate_up)
        self.hold("down", down)
        sizes = down.shape
        if len(sizes) != 3 or gate_up.shape != (sizes[0], 2 * sizes[2], sizes[1]):
            raise SpecError(
                f"gate_up has shape {tuple(gate_up.shape)} and down has {tuple(down.shape)}; they "
                "need (experts, 2 * inner, hidden) and (experts, hidden, inner)"
            )
        self.num_experts, self.hidden_size, self.intermediate_size = down.shape
        self.register_parameter("gate_up_bias", _bias_for("gate_up_bias", gate_up_bias, gate_up))
        self.register_parameter("down_bias", _bias_for("down_bias", down_bias, down))
        self._spec = Spec(varlen="m", gather=True, epilogue=Gate(activation, not interleaved))

    @property
    def gate_up(self) -> PackedWeight:
        return self.held("gate_up")

    @property
    def down(self) -> PackedWeight:
        return self.held("down")

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """x is (..., hidden), and the others (..., top_k). An id out of range is dropped."""
        tokens, expert_ids, weights = check_choices(x, expert_ids, weights, self.hidden_size)
        routing = route_choices(expert_ids, self.num_experts)
        up_bias, down_bias = self.gate_up_bias, self.down_bias
        first, early = gated(self._spec, tokens, self.gate_up, bias=up_bias)
        late = {"b": self.down} | ({} if down_bias is None else {"bias": down_bias})
        if is_decoding(x, expert_ids, weights, up_bias, down_bias):
            return with_rows_of(x, launch_experts(first, early, late, routing, weights))
        early |= {"cu_seqlens": routing.cu_seqlens, "a_index": routing.a_index}
        rows = chain(first, early, BY_EXPERT, late)
        check_combine(rows, routing, weights)
        return with_rows_of(x, sum_rows(rows, routing.positions, weights))

    def extra_repr(self) -> str:
        return (
            f"{self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, format={self.gate_up.format}"
        )
