"""Checks whole models, and reports their speed, peak memory and first step."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import metadata, util
from typing import Any

import torch

from qgemm.bench import models
from qgemm.bench.first_step import in_fresh_process
from qgemm.bench.layer_report import peak_bytes, show_kernels
from qgemm.bench.models import STEPS_IN_A_GRAPH, Decoding, Training, Way
from qgemm.bench.timing import relative_error, wall_seconds
from qgemm.errors import Error
from qgemm.tuning.timing import capture, replay_us, take_turns

_STOCK = Way()
# A wrong model is off by about 1. Rounding sends a few tokens to other experts.
_TOLERANCE, _WITH_EXPERTS = 0.08, 0.3


def _checked_runs(name: str, step: str, ways: Mapping[str, Way], tiny: bool) -> dict[str, Any]:
    stock = models.stock_model(name, tiny)
    start: Any = (
        Training if step == "train" else partial(Decoding, batch=int(step.partition("_")[2]))
    )
    tolerance = _WITH_EXPERTS if hasattr(stock.config, "num_experts") else _TOLERANCE
    usual, runs = start(models.prepared(stock, _STOCK), _STOCK, tiny).outcome(), {}
    for label, way in ways.items():
        try:
            model, expected = models.prepared(stock, way), usual
            if "weights" in (way.accelerate or {}):
                expected = start(models.with_values_of(stock, model), _STOCK, tiny).outcome()
            run = start(model, way, tiny)
            found = run.outcome()
            error = (
                (found - expected).abs().max()
                if step == "train"
                else relative_error(found, expected)
            )
            if not error < tolerance:
                raise Error(
                    f"{label} differs from the stock model by {error:.2g}, so it was not timed"
                )
            runs[label] = run
        except Exception:
            traceback.print_exc()
    return runs


def _replay_seconds(run: Decoding, graph: torch.cuda.CUDAGraph) -> float:
    run.rewind()
    return replay_us(graph) * 1e-6 / STEPS_IN_A_GRAPH


def _timer(run: Any, tiny: bool) -> Callable[[], float]:
    if tiny:
        return partial(wall_seconds, run.outcome, 1, "cpu")
    if isinstance(run, Training):
        return partial(wall_seconds, run.step, 2)
    run.outcome()  # a second call may compile again, which a capture forbids
    graph = capture({"steps": lambda _: run.step()}, [None] * STEPS_IN_A_GRAPH)["steps"]
    return partial(_replay_seconds, run, graph)


def _show(ways: Mapping[str, Way], seconds: Mapping[str, float], peaks: Mapping[str, int]) -> None:
    peers = [label for label in seconds if ways[label].is_peer]
    best = min(peers, key=seconds.__getitem__, default=None)
    for label, taken in seconds.items():
        line, target = f"  {label}: {taken * 1e3:,.3f} ms", ways[label].target
        if best is not None:
            line += f", speed {seconds[best] / taken:.2f}" + (
                f" (target {target})" if target else ""
            )
        if label in peaks:
            line += f"; peak {peaks[label] / 2**20:,.0f} MiB"
            line += "" if best is None else f", {peaks[label] / peaks[best]:.2f} of the best peer's"
        print(line, flush=True)


def _report(case: str, tune: bool, warm: bool, profile: bool, tiny: bool) -> bool:
    name, step = case.split(".")
    ways, size = models.ways_for(name, step, tune), "tiny" if tiny else "full"
    if step == "first_step":
        _show(ways, {x: in_fresh_process(models.__name__, name, x, size) for x in ways}, {})
        return True
    torch.compiler.reset()  # every contender compiles the same functions
    runs = _checked_runs(name, step, ways, tiny)
    if not warm:
        seconds = take_turns({label: _timer(run, tiny) for label, run in runs.items()})
        measured = runs if step == "train" and not tiny else {}
        _show(ways, seconds, {label: peak_bytes(run.step) for label, run in measured.items()})
        for label, run in runs.items() if profile else ():
            show_kernels(label, run.outcome, least_us=20 if step == "train" else 0)
    return len(runs) == len(ways)


def run_models(cases: Sequence[str], tune: bool, warm: bool, profile: bool, tiny: bool) -> bool:
    """One failure does not end the run."""
    if util.find_spec("transformers") is None:
        raise Error("qgemm bench models needs transformers; pip install it")
    versions = f"torch {torch.__version__} and transformers {metadata.version('transformers')}"
    print("CPU" if tiny else torch.cuda.get_device_name(), "with", versions)
    passed = True
    for case in cases:
        print(f"models.{case}", flush=True)
        try:
            passed &= _report(case, tune, warm, profile, tiny)
        except Exception:
            traceback.print_exc()
            passed = False
    return passed
