"""A language model's loss from its hidden states. The logits never reach memory.

For training, `qgemm.torch.linear_cross_entropy` bounds the memory of their gradient too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import qgemm

SPEC = qgemm.Spec(epilogue=qgemm.epilogues.cross_entropy)
IGNORED = -100


def linear_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logsumexp, target_logit = qgemm.matmul(SPEC, a=hidden, b=weight.T, target=target)
    counted = target != IGNORED
    return torch.where(counted, logsumexp - target_logit, 0).sum() / counted.sum()


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hidden = torch.randn(256, 128, device=device, dtype=torch.bfloat16)
    weight = torch.randn(50257, 128, device=device, dtype=torch.bfloat16) / 8
    target = torch.randint(len(weight), (len(hidden),), device=device)
    target[::7] = IGNORED
    loss = linear_cross_entropy(hidden, weight, target)
    expected = F.cross_entropy(hidden.float() @ weight.T.float(), target)
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    print(f"loss {loss:.5f}, torch's {expected:.5f}")
