"""Checks, times and reports the benchmark's families."""

import itertools
import statistics
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from qgemm.bench.cases import BenchCase, Contender
from qgemm.bench.families import family_of, select_cases
from qgemm.bench.prepare import prepare
from qgemm.bench.timing import copy_bytes_per_us, input_bytes, input_sets, relative_error
from qgemm.bench.tokens import layer_weights
from qgemm.errors import Error
from qgemm.serialization.bench import encode
from qgemm.tuning.timing import race
from qgemm.version import VERSION

_TOLERANCE = 1e-2  # two bf16 results, one of them rounded twice


def measure(case: BenchCase, runs: int, tune_peers: bool) -> dict[str, Any]:
    calls = input_sets(case)
    expected = case.peers["torch"](calls[0])
    result = case.run(calls[0])
    error = relative_error(result, expected)
    moved = input_bytes(case.select(calls[0])) + result.nbytes
    if not error < _TOLERANCE:
        raise Error(f"{case.name}: qgemm differs from torch by {error:.1e}, so it was not timed")

    peers: dict[str, Contender] = {}
    for name, peer in case.peers.items():
        try:
            if name != "quack_tuned" or tune_peers:
                difference = relative_error(peer(calls[0]), expected)
                if not difference < max(_TOLERANCE, case.peer_tolerance):
                    raise Error(f"it differs from torch by {difference:.1e}")
                peers[name] = peer
        except Exception as failure:  # a peer's failure must not end the run
            print(f"{case.name}: {name} is left out: {failure}")
    for _, baseline in case.baselines:
        baseline(calls[0])
    del expected, result

    contenders = list({"qgemm": case.run, **peers, **dict(case.baselines)}.items())
    samples = []
    for run in range(runs):
        first = run % len(contenders)
        samples.append(race(dict(contenders[first:] + contenders[:first]), calls))
        torch.cuda.empty_cache()
    us = {name: statistics.median(sample[name] for sample in samples) for name, _ in contenders}
    best_peer = min(us[name] for name in peers if name not in case.only_shown)
    return {
        "case": case.name,
        "flops": case.flops,
        "bytes": moved,
        "error": error,
        "us": us,
        "speedup": best_peer / us["qgemm"],
        "floor_us": moved / copy_bytes_per_us() if case.streams_weights else None,
    }


def _line(row: dict[str, Any], is_product: bool) -> str:
    us = row["us"]["qgemm"]
    tflops, terabytes = row["flops"] / us / 1e6, row["bytes"] / us / 1e6
    rate = f"{tflops:4.0f} TFLOP/s" if is_product else f"{terabytes:.2f} TB/s"
    times = "  ".join(f"{name} {us:.1f}" for name, us in row["us"].items())
    floor = f"  floor {row['floor_us']:.1f}" if row["floor_us"] else ""
    return f"{row['case']:36} {row['speedup']:5.3f}x  {rate}  {times}{floor}"


def run_benchmark(
    patterns: Sequence[str], runs: int, tune_peers: bool, output: Path | None
) -> bool:
    """Whether every case was timed. One failure does not end the run."""
    cases = select_cases(patterns)
    gpu = torch.cuda.get_device_name()
    report: dict[str, Any] = {"gpu": gpu, "qgemm": VERSION, "torch": str(torch.__version__)}
    report |= {"runs": runs, "cases": []}

    def save() -> None:
        if output:
            output.write_text(encode(report))

    save()  # an unwritable path fails now, not after the run
    prepare(cases)
    print(f"{gpu}: the best peer's time over qgemm's, qgemm's rate, and microseconds a call")
    if any(case.streams_weights for case in cases):
        print(f"A floor is the tensors' bytes at a copy's {copy_bytes_per_us() / 1e6:.2f} TB/s")
    for family, members in itertools.groupby(cases, lambda case: family_of(case.name)):
        speedups = []
        for case in members:
            try:
                row = measure(case, runs, tune_peers)
            except Exception:
                print(f"{case.name} failed: {traceback.format_exc(-2)}", flush=True)
                continue
            print(_line(row, case.spec is not None), flush=True)
            speedups.append(row["speedup"])
            report["cases"].append(row)
            save()
        if speedups:
            mean, least = statistics.geometric_mean(speedups), min(speedups)
            print(f"{family}: geometric mean {mean:.3f}x, least {least:.3f}x\n", flush=True)
    layer_weights.cache_clear()
    return len(report["cases"]) == len(cases)
