"""`qgemm bench host`: what qgemm costs the host."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from typing import Any

import torch

import qgemm
import qgemm.torch as qt
from qgemm.bench.cases import randn
from qgemm.bench.layers import torch_experts
from qgemm.bench.packed import choices

_FIRST_CALL = """
import time, torch
a = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
start = time.perf_counter()
import qgemm
imported = time.perf_counter()
qgemm.matmul(qgemm.Spec(), a=a, b=a.mT)
torch.cuda.synchronize()
print(f"import {imported - start:.2f} s, first call {time.perf_counter() - imported:.2f} s")
"""


def _decoding_calls() -> dict[str, Any]:
    """So small that the host bounds them."""
    layer = qt.Experts(8, 128, 128, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    up, down = layer.parameters()
    gate_up, back = (qgemm.PackedWeight.quantize(w, "int4") for w in (up, down))
    packed = qt.PackedExperts(gate_up, back)
    x, (ids, weights) = randn(8, 128), choices(8, 8, 2).values()
    spec, weight = qgemm.Spec(), qgemm.PackedWeight.quantize(down[0], "int4")
    return {
        "qgemm, a packed weight": lambda: qgemm.matmul(spec, {"a": x, "b": weight}),
        "route": lambda: qgemm.route(ids, 8),
        "an expert layer in torch": lambda: torch_experts(x, ids, weights, up, down),
        "Experts": lambda: layer(x, ids, weights),
        "PackedExperts": lambda: packed(x, ids, weights),
    }


def run_host() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for process in ("empty cache", "second process"):
            print(f"{process}: ", end="", flush=True)
            environment = os.environ | {"QGEMM_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", _FIRST_CALL], env=environment, check=True)

    a, b, out = (torch.randn(128, 128, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    spec, b = qgemm.Spec(), b.mT
    calls = {
        "torch": lambda: a @ b,
        "qgemm": lambda: qgemm.matmul(spec, {"a": a, "b": b}),
        "qgemm, a new Spec each call": lambda: qgemm.matmul(qgemm.Spec(), {"a": a, "b": b}),
        "qgemm, with out": lambda: qgemm.matmul(spec, {"a": a, "b": b, "out": out}),
    }
    calls |= _decoding_calls()
    for name, call in calls.items():
        # Short bursts, which never fill the GPU's queue.
        bursts = timeit.repeat(call, torch.cuda.synchronize, repeat=11, number=500)
        print(f"{name}: {statistics.median(bursts) / 500 * 1e6:.1f} us an eager call")

    x, w = (torch.empty(m, 4096, device="cuda", dtype=torch.bfloat16) for m in (16384, 4096))
    start = time.perf_counter()
    plans = [qgemm.plan(spec, {"a": x[:m], "b": w.mT}) for m in range(1, 16385, 8)]
    each = (time.perf_counter() - start) / len(plans) * 1e3
    print(f"a new m: {each:.2f} ms of planning; {len({p.config for p in plans})} kernels in all")
