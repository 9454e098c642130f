"""A mixture-of-experts layer with a gate of its own, and no backward pass written by hand.

No token is ever copied into expert order: every product that needs them gathers as it loads.
"""

import torch
from torch import Tensor

import qgemm
import qgemm.language as ql
from qgemm import Spec
from qgemm.torch import chain


@qgemm.epilogue
def capped_gate(acc: ql.Value, weight: ql.PerRow) -> ql.Value:
    gate, up = ql.split_pairs(acc)
    return ql.silu(gate) * ql.tanh(up) * weight


UP, DOWN = Spec(varlen="m", gather=True, epilogue=capped_gate), Spec(varlen="m")


def expert_layer(x: Tensor, w_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """w_up is (experts, hidden, 2 * inner), in gate-up pairs; w_down (experts, inner, hidden)."""
    routing = qgemm.route(ids, experts=len(w_up))
    first = {"a": x, "b": w_up, "weight": weights.flatten()[routing.order]}
    return chain(UP, first, DOWN, {"b": w_down}, routing=routing)


def plain_layer(x: Tensor, w_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Every expert on every token, in plain torch."""
    z = x @ w_up
    outputs = (torch.nn.functional.silu(z[..., 0::2]) * z[..., 1::2].tanh()) @ w_down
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
    out, expected = expert_layer(*ours, ids), plain_layer(*exact, ids)
    results = (out, *torch.autograd.grad(out, ours, d_out))
    wanted = (expected, *torch.autograd.grad(expected, exact, d_out.double()))
    for name, x, y in zip(
        ("out", "dx", "dw_up", "dw_down", "dweights"), results, wanted, strict=True
    ):
        error = ((x - y).norm() / y.norm()).item()
        assert error < 1e-2, name
        print(f"{name}: relative error {error:.1e} against autograd in float64")
