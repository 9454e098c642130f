"""The language's functions beside torch's, at the values where hand-written forms break."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from harness import DEVICE

import qgemm.language as ql

_SIZES = [0.0, 1e-30, 1e-8, 1e-3, 0.2499, 0.2501, 0.5, 0.999, 1.0, 1.5, 2.5, math.pi, 8.0, 19.9]
_SIZES += [20.1, 80.0, 104.0, 12345.678, 2.0**23 + 1, 1e10, 1e15, 1e20, 1e30, 3e38, math.inf]
VALUES = [*_SIZES, *(-x for x in _SIZES), math.nan]

_SAME = "sin cos log2 log1p expm1 floor ceil round sign"
FUNCTIONS = {name: (getattr(ql, name), getattr(torch, name)) for name in _SAME.split()}
FUNCTIONS["softplus"] = ql.softplus, F.softplus
FUNCTIONS["logsigmoid"] = ql.logsigmoid, F.logsigmoid
FUNCTIONS["sharp_softplus"] = tuple(partial(f, beta=4, threshold=5) for f in FUNCTIONS["softplus"])
FUNCTIONS["isnan"] = lambda x: ql.where(ql.isnan(x), 2.0, x), lambda x: x.masked_fill(x.isnan(), 2)
FUNCTIONS["detach"] = (lambda x: ql.tanh(x).detach() + x, lambda x: x.tanh().detach() + x)


def extremes():
    """A product of zeros, and `x`: the values, and then magnitudes of every exponent."""
    spread = torch.logspace(-20, 127.9, 16 * 64, base=2) * (torch.arange(16 * 64) % 2 - 0.5) * 2
    spread[: len(VALUES)] = torch.tensor(VALUES)
    zeros = torch.zeros(64, 16, dtype=torch.bfloat16, device=DEVICE)
    return {"a": zeros[:16], "b": zeros.mT, "x": spread.reshape(16, 64).to(DEVICE)}


def assert_like_torch(name, actual, x):
    """Past 1, a sine or cosine has an absolute error, and so has a logarithm near 1."""
    expected = FUNCTIONS[name][1](x.double()).float()
    absolute = {"sin": x.abs() >= 1, "cos": x == x, "log2": x == x}.get(name, x != x)
    for part, atol in ((absolute, 2e-6), (~absolute, 1e-37)):
        close = partial(torch.testing.assert_close, rtol=1e-5, atol=atol, equal_nan=True)
        close(actual[part], expected[part], msg=lambda fault: f"{name}: {fault}")
