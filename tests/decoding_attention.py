"""`attend` beside torch's attention, for the CPU's tests and the GPU's."""

import torch
import torch.nn.functional as F
from harness import DEVICE, rand
from training import assert_near

from qgemm.torch.attending import attend

# The batch, the cache's length, its heads, and the kind of mask.
CASES = [(1, 12, 2, "bool"), (3, 528, 2, "bool"), (2, 333, 8, "float"), (2, 3000, 1, None)]


def heads(batch, length, kv_heads=2):
    q = rand(batch, 1, 10, 64)[:, :, :8].transpose(1, 2)  # as a joint projection leaves it
    seen = torch.rand(batch, 1, 1, length, device=DEVICE) < 0.7
    return q, rand(batch, kv_heads, length, 64), rand(batch, kv_heads, length, 32), seen


def exact(q, k, v, mask):
    mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    wide = (x.double() for x in (q, k, v))
    return F.scaled_dot_product_attention(*wide, mask, scale=0.2, enable_gqa=True)


def assert_attends_as_torch(batch, length, kv_heads, masking):
    q, k, v, seen = heads(batch, length, kv_heads)
    seen[1:2] = False  # a row that sees nothing
    masks = {"bool": seen, "float": rand(*seen.shape).masked_fill(~seen, -torch.inf), None: None}
    found = attend(q, k, v, masks[masking], 0.2)
    assert_near({"y": found}, {"y": exact(q, k, v, masks[masking])}, 5e-3)
