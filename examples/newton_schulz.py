"""Muon's Newton-Schulz iteration in three products a step. Two are symmetric, at half the work."""

import torch
from torch import Tensor

import qgemm

A, B, C = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients for Muon
SYMMETRIC, GENERAL = qgemm.Spec(symmetric=True), qgemm.Spec()


def orthogonalise(gradient: Tensor, steps: int = 5) -> Tensor:
    """Pushes the singular values of a matrix, or of a batch of them, towards one."""
    tall = gradient.shape[-2] > gradient.shape[-1]
    x = gradient.mT if tall else gradient
    x = (x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)).bfloat16()
    for _ in range(steps):
        gram = qgemm.matmul(SYMMETRIC, a=x, b=x.mT)
        update = qgemm.matmul(SYMMETRIC, a=gram, b=gram.mT, alpha=C, c=gram, beta=B)
        x = qgemm.matmul(GENERAL, a=update, b=x, c=x, beta=A)
    return x.mT if tall else x


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    values = torch.linalg.svdvals(
        orthogonalise(torch.randn(2, 768, 256, device=device)).cpu().float()
    )
    assert values.min() > 0.6 and values.max() < 1.25
    print(f"singular values from {values.min():.2f} to {values.max():.2f}")
