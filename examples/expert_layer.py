"""A mixture-of-experts layer, forward and backward: `route`, `combine` and six products.

No token is ever copied into expert order: every product that needs them gathers as it loads.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import qgemm
import qgemm.language as ql
from qgemm import Spec, epilogues


@qgemm.epilogue
def activation_gradient(acc: ql.Value, preactivation: ql.Tile, weight: ql.PerRow) -> Any:
    """acc is the output's gradient times the down weights, before the router's weight."""
    gate, up = ql.split_pairs(preactivation)
    activation = ql.silu(gate) * up
    return (
        epilogues.swiglu_backward(acc * weight, preactivation),
        activation * weight,  # what the down weights' gradient needs
        ql.sum(acc * activation, axis=1),  # the router weight's gradient
    )


UP = Spec(varlen="m", gather=True, epilogue=epilogues.swiglu)
BY_EXPERT = Spec(varlen="m")
ACTIVATION_GRADIENT = Spec(varlen="m", gather=True, epilogue=activation_gradient)
WEIGHT_GRADIENT = Spec(varlen="k", gather=True)


class ExpertLayer(torch.autograd.Function):
    """w_up is (experts, hidden, 2 * inner), in gate-up pairs; w_down (experts, inner, hidden)."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor
    ) -> Tensor:
        routing = qgemm.route(ids, experts=len(w_up))
        gathered = {"cu_seqlens": routing.cu_seqlens, "a_index": routing.a_index}
        z, y = qgemm.matmul(UP, gathered, a=x, b=w_up, keep_preactivation=True)
        rows = qgemm.matmul(BY_EXPERT, a=y, b=w_down, cu_seqlens=routing.cu_seqlens)
        ctx.save_for_backward(x, w_up, w_down, weights, z, *routing)
        return qgemm.combine(rows, routing, weights)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, w_up, w_down, weights, z, *saved = ctx.saved_tensors
        routing = qgemm.Routing(*saved)
        gathered = {"cu_seqlens": routing.cu_seqlens, "a_index": routing.a_index}
        by_row = {"preactivation": z, "weight": weights.flatten()[routing.order]}
        d_z, weighted_y, d_weight_by_row = qgemm.matmul(
            ACTIVATION_GRADIENT, gathered | by_row, a=d_out, b=w_down.mT
        )
        d_w_down = qgemm.matmul(WEIGHT_GRADIENT, gathered, a=d_out.T, b=weighted_y).mT
        d_w_up = qgemm.matmul(WEIGHT_GRADIENT, gathered, a=x.T, b=d_z)
        d_rows = qgemm.matmul(BY_EXPERT, a=d_z, b=w_up.mT, cu_seqlens=routing.cu_seqlens)
        d_weights = d_weight_by_row[routing.positions].to(weights.dtype)
        return qgemm.combine(d_rows, routing), d_w_up, d_w_down, d_weights, None


def plain_layer(x: Tensor, w_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Every expert on every token, in plain torch."""
    z = x @ w_up
    outputs = (F.silu(z[..., 0::2]) * z[..., 1::2]) @ w_down
    tokens = torch.arange(len(x), device=x.device)[:, None]
    return (outputs[ids, tokens] * weights[..., None]).sum(1)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens, hidden, inner, experts, top_k = 500, 256, 192, 8, 2
    scores, ids = torch.randn(tokens, experts, device=device).softmax(-1).topk(top_k)
    x, d_out = torch.randn(2, tokens, hidden, device=device).bfloat16()
    w_up = (torch.randn(experts, hidden, 2 * inner, device=device) / hidden**0.5).bfloat16()
    w_down = (torch.randn(experts, inner, hidden, device=device) / inner**0.5).bfloat16()

    ours = [tensor.requires_grad_() for tensor in (x, w_up, w_down, scores)]
    exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    out, expected = ExpertLayer.apply(*ours, ids), plain_layer(*exact, ids)
    results = (out, *torch.autograd.grad(out, ours, d_out))
    wanted = (expected, *torch.autograd.grad(expected, exact, d_out.double()))
    for name, x, y in zip(
        ("out", "dx", "dw_up", "dw_down", "dweights"), results, wanted, strict=True
    ):
        error = ((x - y).norm() / y.norm()).item()
        assert error < 1e-2, name
        print(f"{name}: relative error {error:.1e} against autograd in float64")
