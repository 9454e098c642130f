"""A projection with a bias, a soft cap and a residual, as one kernel."""

import torch

import qgemm
import qgemm.language as ql


@qgemm.epilogue
def capped(acc: ql.Value, bias: ql.PerColumn, residual: ql.Tile, cap: ql.Scalar) -> ql.Value:
    return cap * ql.tanh((acc + bias) / cap) + residual


device = "cuda" if torch.cuda.is_available() else "cpu"
x, w, skip = torch.randn(3, 512, 512, device=device, dtype=torch.bfloat16)
y = qgemm.matmul(qgemm.Spec(epilogue=capped), a=x, b=w.T, bias=w[0], residual=skip, cap=30.0)
expected = 30 * torch.tanh((x.float() @ w.T.float() + w[0]) / 30) + skip
torch.testing.assert_close(y.float(), expected, rtol=1e-2, atol=1e-2)
print(capped)
