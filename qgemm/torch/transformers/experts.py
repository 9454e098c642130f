"""transformers' layers of experts, and `experts_implementation="qgemm"`."""

from typing import Any

import torch
from torch import Tensor

from qgemm import compat
from qgemm.errors import SpecError
from qgemm.frontend.routing import Routing
from qgemm.frontend.spec import Spec
from qgemm.torch.fp8_weights import Fp8Weights, fp8_copy
from qgemm.torch.operators import sum_rows
from qgemm.torch.products import chain, product
from qgemm.torch.routing import route_choices
from qgemm.torch.transformers import epilogues
from qgemm.torch.transformers.mlp import read_activation
from qgemm.torch.transformers.stock import Converted, is_dense, name_of

_GATHERED, _BY_EXPERT = Spec(varlen="m", gather=True), Spec(varlen="m")
_GATED = Spec(varlen="m", gather=True, epilogue=epilogues.gated)
_CLAMPED = Spec(varlen="m", gather=True, epilogue=epilogues.clamped_gate)
_WEIGHTED_BIAS = Spec(varlen="m", epilogue=epilogues.weighted_bias)
_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_CLAMPED_GATE = "transformers.models.gpt_oss.modeling_gpt_oss._apply_gate"


def _operands(module: Any, name: str) -> dict[str, Any]:
    weight = getattr(module, name)
    if not is_dense(weight):
        raise SpecError(
            f"{name} of {type(module).__name__} is a {type(weight).__name__}; "
            'experts_implementation="qgemm" needs a plain tensor'
        )
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    found = {"b": weight if module.is_transposed else weight.mT, "bias": bias}
    return found | fp8_copy(module, name, weight)


def read_gate(module: Any) -> tuple[Spec, dict[str, Any]] | None:
    """The first product's spec and constants, if an epilogue has this gate."""
    if not module.has_gate or "_apply_gate" in module.__dict__:
        return None
    gate = name_of(compat.experts_gate(type(module)))
    if gate == _CLAMPED_GATE:
        return _CLAMPED, {"limit": module.limit, "alpha": module.alpha}
    activation = read_activation(module.act_fn) if gate == _DEFAULT_GATE else None
    return None if activation is None else (_GATED, {"activation": activation})


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """An id equal to the number of experts, as expert parallelism sends, is dropped."""
    first = _operands(module, "gate_up_proj" if module.has_gate else "up_proj")
    second, fp8 = _operands(module, "down_proj"), isinstance(module, Experts) and module.fp8
    first["a"], routing = hidden_states, route_choices(top_k_index, int(second["b"].shape[0]))
    gate = read_gate(module)
    if gate is None or compat.norm_after_experts(module) is not None:
        rows = _rows_through_module(module, first, second, routing, top_k_index, fp8)
        return sum_rows(rows, routing.positions, top_k_weights).to(hidden_states.dtype)
    weight = {"weight": top_k_weights.flatten().index_select(0, routing.order)}
    down = (_WEIGHTED_BIAS, second | weight) if module.has_bias else (_BY_EXPERT, second)
    y = chain(gate[0], first | gate[1] | weight, *down, routing=routing, fp8=fp8)
    return y.to(hidden_states.dtype)


def _rows_through_module(
    module: Any, first: Any, second: Any, routing: Routing, expert_ids: Tensor, fp8: bool
) -> Tensor:
    """The two products apart, with the module's own code between and after them."""
    groups = {"cu_seqlens": routing.cu_seqlens}
    z = product(_GATHERED, first | groups | {"a_index": routing.a_index}, fp8=fp8)
    hidden = compat.experts_gate(module)(z) if module.has_gate else module.act_fn(z)
    rows = product(_BY_EXPERT, second | groups | {"a": hidden.to(z.dtype)}, fp8=fp8)
    if (norm := compat.norm_after_experts(module)) is None:
        return rows
    by_row = expert_ids.flatten().index_select(0, routing.order)
    return norm(rows, torch.clamp(by_row, 0, second["b"].shape[0] - 1))


class Experts(Converted, Fp8Weights):
    """It leaves the config alone, since other models may share that."""

    replaces = r"\w+Experts"
    vocabulary = None  # the hook's contract says what any of them computes
    weight_names, fp8 = ("gate_up_proj", "down_proj"), False

    def as_b(self, weight: Tensor) -> Tensor:
        return weight if self.is_transposed else weight.mT

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Tensor:
        weights = self.parameters()  # unlike an attribute, it runs no parametrisation
        if len(arguments) != 3 or keywords or not all(is_dense(x) for x in weights):
            return super().forward(*arguments, **keywords)
        return experts_forward(self, *arguments)
