"""A gated MLP, whose gate and up projections are two layers, or one as in Phi-3."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm.torch.products import chain
from qgemm.torch.transformers import epilogues
from qgemm.torch.transformers.norm import RESIDUAL_NORM, Residual, as_rows
from qgemm.torch.transformers.projection import (
    PROJECTION,
    Projection,
    Rows,
    Specs,
    Stacking,
    read_projections,
    stack,
)
from qgemm.torch.transformers.stock import is_dense, is_untouched, name_of

_GATED = Specs.of(epilogues.gated)
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.ReLU": "relu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "squared_relu",
}


def read_activation(module: Any) -> str | None:
    """Its name in `epilogues.ACTIVATIONS`."""
    name = _ACTIVATIONS.get(name_of(type(module)))
    return name if name and is_untouched(module) else None


class FusedMLP(NamedTuple):
    inputs: list[Projection]
    down: Projection
    activation: str

    def run(self, rows: Rows, residual: Residual) -> tuple[Tensor, Rows | None]:
        up, down = stack(self.inputs), self.down
        gate: dict[str, Any] = {"activation": self.activation}
        if up is None:
            gate["gate"], up = self.inputs[0].multiply(PROJECTION, rows), self.inputs[1]
        elif rows.values.dtype in (torch.bfloat16, torch.float16):
            gate["dtype"] = rows.values.dtype
        if up.fp8 != down.fp8 or down.adapters:  # an adapter reads the hidden rows too
            return residual.after(down, up.multiply(_GATED, rows, **gate))
        first, second = up.operands(rows) | gate, down.operands(None) | residual.arguments()
        results = chain(up.spec(_GATED), first, down.spec(RESIDUAL_NORM), second, fp8=up.fp8)
        return residual.finish(results)


class MLP(Stacking):
    replaces = r"(?!GptOss)\w+MLP"  # gpt-oss's holds a router and experts
    vocabulary = "act_fn activation_fn chunk dim down_proj gate_proj gate_up_proj up_proj"

    @property
    def input_projections(self) -> tuple[str, ...]:
        return ("gate_up_proj",) if "gate_up_proj" in self.stock_names else ("gate_proj", "up_proj")

    def read(self, constant: bool = False) -> FusedMLP | None:
        """None if a child has to be called."""
        found = read_projections(self, (*self.input_projections, "down_proj"), constant)
        function = self.act_fn if "act_fn" in self.stock_names else self.activation_fn
        activation = read_activation(function)
        return FusedMLP(found[:-1], found[-1], activation) if found and activation else None

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        fused = self.read() if len(arguments) == 1 and not keywords else None
        if fused is None or not is_dense(x := arguments[0]):
            return super().forward(*arguments, **keywords)
        y, _ = fused.run(as_rows(x), Residual())
        return y.view(*x.shape[:-1], y.shape[-1])
