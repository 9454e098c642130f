"""The modules beside what they replace, for the CPU's tests and the GPU's."""

import copy

import torch
import torch.nn.functional as F
from harness import DEVICE, rand
from training import assert_near, gradients, leaves

import qgemm.language as ql
import qgemm.torch as qt

EXPERTS, TOP_K = 5, 2


def mish(x):
    return x * ql.tanh(ql.log(1 + ql.exp(x)))


def _plain_linear(t):
    return F.linear(t["x"], t["weight"], t["bias"])


def _plain_mlp(t):
    gate, up = F.linear(t["x"], t["gate_up_proj.weight"], t["gate_up_proj.bias"]).chunk(2, -1)
    return F.linear(F.mish(gate) * up, t["down_proj.weight"], t["down_proj.bias"])


def _plain_experts(t):
    gate, up = torch.einsum("...h,eih->...ei", t["x"], t["gate_up_proj"]).chunk(2, -1)
    outputs = torch.einsum("...ei,ehi->...eh", F.silu(gate) * up, t["down_proj"])
    chosen = t["ids"][..., None] == torch.arange(EXPERTS, device=DEVICE)
    return (outputs * (chosen * t["weights"][..., None]).sum(-2)[..., None]).sum(-2)


def compare_layer(kind, fp8, dtype, tolerance, tokens, hidden, inner):
    """Its result and every gradient, against float64. Some choices, and one expert, go unused."""
    options = {"fp8": fp8, "dtype": dtype, "device": DEVICE}
    inputs = {"x": rand(2, tokens, hidden, dtype=dtype)}
    if kind == "Linear":
        layer, plain = qt.Linear(hidden, inner, **options), _plain_linear
    elif kind == "GatedMLP":
        layer, plain = qt.GatedMLP(hidden, inner, mish, bias=True, **options), _plain_mlp
    else:
        layer, plain = qt.Experts(EXPERTS, hidden, inner, **options), _plain_experts
        inputs["ids"] = torch.randint(-1, EXPERTS - 1, (2, tokens, TOP_K), device=DEVICE)
        inputs["weights"] = rand(2, tokens, TOP_K, dtype=dtype)
    parameters = dict(layer.named_parameters())

    def ours(t):
        given = {name: t[name] for name in parameters}
        return torch.func.functional_call(layer, given, tuple(t[name] for name in inputs))

    rounded, exact = leaves(inputs | parameters), leaves(inputs | parameters, dtype=torch.float64)
    found = gradients(ours, rounded) | {"y": ours(rounded).detach()}
    assert found["y"].dtype == dtype
    assert_near(found, gradients(plain, exact) | {"y": plain(exact).detach()}, tolerance)


def qwen3_losses(steps, autocast=False):
    """Of a small, random Qwen3-MoE as it trains, and of a copy with its MLPs swapped for ours."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    config = Qwen3MoeConfig(
        vocab_size=64, hidden_size=64, intermediate_size=128, moe_intermediate_size=32,
        num_hidden_layers=2, mlp_only_layers=[0], num_attention_heads=2, num_key_value_heads=1,
        num_experts=4, num_experts_per_tok=2, experts_implementation="eager",
    )  # fmt: skip
    original = Qwen3MoeForCausalLM(config).to(DEVICE)
    swapped = copy.deepcopy(original)
    dense, sparse = swapped.model.layers
    dense.mlp = qt.GatedMLP(64, 128, device=DEVICE)
    sparse.mlp.experts = qt.Experts(4, 64, 32, device=DEVICE)
    swapped.load_state_dict(original.state_dict())
    batches = torch.randint(64, (2, 4, 16), device=DEVICE)

    def train(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        for step in range(steps):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                loss = model(batches[step % 2], labels=batches[step % 2]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.detach()

    return [torch.stack(list(train(model))) for model in (original, swapped)]
