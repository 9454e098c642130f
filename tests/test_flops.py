"""torch's FLOP counter sees qgemm's products as it sees torch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import qgemm
import qgemm.torch as qt
from qgemm import Spec

M, N, K, GROUPS, RANK = 6, 16, 32, 3, 4
ONE = 2 * M * N * K


def counted(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


A, B, ROWS, OFFS = ones(M, K), ones(K, N), torch.arange(M), torch.tensor([1, 4, M])
PRODUCTS = {
    "dense": (Spec(), {}, ONE),
    "vector": (Spec(), {"a": A[0]}, ONE // M),
    "batched": (Spec(), {"a": ones(5, 1, M, K), "b": ones(2, K, N)}, 10 * ONE),
    "ragged m": (Spec(varlen="m"), {"b": ones(GROUPS, K, N), "offs": OFFS}, ONE),
    "ragged k": (Spec(varlen="k"), {"offs": OFFS + K - M}, ONE),
    "masked": (
        Spec(varlen="masked"),
        {"a": ones(GROUPS, M, K), "b": ones(GROUPS, K, N), "counts": OFFS},
        GROUPS * ONE,
    ),
    "gather": (Spec(gather=True), {"a_index": ROWS.repeat(2)}, 2 * ONE),
    "scatter": (Spec(scatter=True), {"out": ones(2 * M, N), "out_index": ROWS}, ONE),
    "second": (Spec(), {"a2": ones(M, RANK), "b2": ones(RANK, N)}, ONE + 2 * M * N * RANK),
    "packed": (Spec(), {"b": qgemm.PackedWeight.quantize(B.T, "int4", 32)}, ONE),
}


@pytest.mark.parametrize(("spec", "tensors", "flops"), PRODUCTS.values(), ids=PRODUCTS)
def test_a_product(spec, tensors, flops):
    assert counted(lambda: qgemm.matmul(spec, {"a": A, "b": B} | tensors)) == flops


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_module_forwards_and_backwards(device):
    mlp = qt.GatedMLP(K, N, device=device)
    x = torch.ones(M, K, device=device, requires_grad=True)

    def stock(x):
        gate, up = F.linear(x, mlp.gate_up_proj.weight).chunk(2, -1)
        return F.linear(F.silu(gate) * up, mlp.down_proj.weight)

    ours, theirs = (counted(lambda f=f: f(x).sum().backward()) for f in (mlp, stock))
    assert ours == theirs == 9 * ONE


@pytest.mark.parametrize("frozen", [False, True])
def test_the_heads(frozen):
    x, weight = torch.ones(M, K, requires_grad=True), torch.ones(N, K, requires_grad=not frozen)
    loss = counted(lambda: qt.linear_cross_entropy(x, weight, ROWS).backward())
    logprobs = counted(lambda: qt.linear_logprobs(x, weight, ROWS)[0].sum().backward())
    assert (loss, logprobs) == ((3 - frozen) * ONE, (4 - frozen) * ONE)
