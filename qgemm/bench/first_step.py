"""`qgemm bench first_step`: a decoder's first training step, in a process with empty caches."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch

from qgemm.bench.cases import WORKLOADS
from qgemm.bench.decoder import Decoder
from qgemm.bench.timing import wall_seconds
from qgemm.errors import Error
from qgemm.runtime.workers import python_command

CONTENDERS = ("qgemm", "torch")
_TINY = {"hidden": 64, "inner": 96, "heads": 4, "kv_heads": 2, "vocabulary": 50, "sequence": 8}
_CACHES = (
    "QGEMM_CACHE_DIR", "QGEMM_TUNING_FILE", "CUTE_DSL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR", "CUDA_CACHE_PATH",
)  # fmt: skip
_TOLERANCE = 0.05


def measure(contender: str, tiny: bool) -> dict[str, Any]:
    sizes, device = WORKLOADS["decoder"] | (_TINY if tiny else {}), "cpu" if tiny else "cuda"
    torch.manual_seed(0)
    tokens = sizes.pop("batch") * sizes["sequence"]
    model = Decoder(device=device, **sizes)
    inputs = torch.randint(sizes["vocabulary"], (2, tokens), device=device).unbind()

    @cache  # made in the first step, which thus pays for importing its compiler
    def loss() -> Any:
        if contender == "qgemm":
            return model.fused
        return torch.compile(model.plain, backend="aot_eager" if tiny else "inductor")

    def step() -> None:
        model.zero_grad()
        loss()(*inputs).backward()

    first = wall_seconds(step, 1, device)
    norms = [float(p.grad.float().norm()) for p in model.parameters() if p.grad is not None]
    return {"first": first, "later": wall_seconds(step, 3, device), "gradients": norms}


def main() -> None:
    contender, size, path = sys.argv[1:]
    Path(path).write_text(json.dumps(measure(contender, size == "tiny")))


def in_fresh_process(module: str, *arguments: str) -> Any:
    """What the module's `main` writes, as JSON, to the path that follows its arguments."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        result = Path(folder, "result.json")
        command, environment = python_command(module, *arguments, str(result))
        environment |= {name: str(Path(folder, name.lower())) for name in _CACHES}
        if status := subprocess.run(command, env=environment).returncode:
            raise Error(f"the first step of {', '.join(arguments[:-1])} ended with status {status}")
        return json.loads(result.read_text())


def run_first_step(contenders: Sequence[str], runs: int, tiny: bool) -> None:
    """In turn, since each may compile on all the cores. The first run also reads libraries that
    are not yet in the page cache, so the median of three is fairer."""
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    for name in [*contenders] * runs:
        results[name].append(result := in_fresh_process(__name__, name, "tiny" if tiny else "full"))
        first, later = result["first"], result["later"]
        print(
            f"first_step.{name}: {first:.1f} s; a later step takes {later * 1e3:.1f} ms", flush=True
        )
    if len(results) == len(CONTENDERS):
        ours, theirs = (results[name][0]["gradients"] for name in CONTENDERS)
        if not all(abs(x - y) < _TOLERANCE * y for x, y in zip(ours, theirs, strict=True)):
            raise Error(f"the gradients' norms differ: {ours}, {theirs}")
        ours, theirs = (median(x["first"] for x in results[name]) for name in CONTENDERS)
        print(f"first_step: torch's time over qgemm's is {theirs / ours:.2f}")
