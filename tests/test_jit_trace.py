"""`torch.jit.trace` would miss a launch, and replay its empty outputs."""

import pytest
import torch

import qgemm
import qgemm.torch as qt

X, IDS = torch.ones(4, 128), torch.zeros(4, 1, dtype=torch.int64)
ROUTING, EXPERTS = qgemm.route(IDS, 2), qt.Experts(2, 128, 8).requires_grad_(False)
VALUES, SCALES = qgemm.quantize(X, "1x128", "e4m3")
CALLS = {
    "matmul": lambda x: qgemm.matmul(qgemm.Spec(), a=x, b=x.T),
    "route": lambda x: qgemm.route(x[:, :1].long(), 2).a_index,
    "combine": lambda x: qgemm.combine(x, ROUTING),
    "quantize": lambda x: qgemm.quantize(x, "1x128", "e4m3")[1],
    "dequantize": lambda x: qgemm.dequantize(VALUES, x[:, :1], "1x128"),
    "Linear": qt.Linear(128, 8),
    "GatedMLP": qt.GatedMLP(128, 8),
    "Experts": lambda x: EXPERTS(x, IDS, x[:, :1]),
    "PackedLinear": qt.PackedLinear(qgemm.PackedWeight.quantize(X, "int4")),
    "linear_cross_entropy": lambda x: qt.linear_cross_entropy(x, X, IDS[:, 0]),
    "linear_logprobs": lambda x: qt.linear_logprobs(x, X, IDS[:, 0]),
    "linear_sample": lambda x: qt.linear_sample(x, X),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_it_is_refused_by_name(call):
    call(X)
    with pytest.raises(qgemm.SpecError, match=r"torch\.jit\.trace"):
        torch.jit.trace(call, X)
