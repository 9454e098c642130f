"""`qgemm bench`."""

import argparse
from pathlib import Path

import torch

from qgemm.cli.values import count
from qgemm.environment import no_background_jobs
from qgemm.errors import DeviceError, Error
from qgemm.runtime.device import target_of
from qgemm.values import suggestion


def add_layer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--warm", action="store_true", help="only compile and check the layers")
    parser.add_argument("--profile", action="store_true", help="list each layer's kernels")
    parser.add_argument(
        "--tiny", action="store_true", help="try layers, models, first_step on the CPU"
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="by default dense, skinny, swiglu, fused, symmetric, moe, fp8, narrow, skewed, "
        "masked, combine, invariant and scaling; on request tokens, constant_b, fp8_block, "
        "w4, route, layouts, block_scaled, reduce, sample, dropout, layers, models, first_step "
        "and host. tokens.4096x4096 or 'tokens.*.16' names some cases",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the products there")
    parser.add_argument("--runs", type=count, default=3, help="report the median of this many")
    parser.add_argument(
        "--tune-peers", action="store_true", help="autotune the peers; takes minutes"
    )
    add_layer_options(parser)
    parser.set_defaults(run=_bench)


def _bench(options: argparse.Namespace) -> bool:
    from qgemm.bench import first_step, host, layer_report, layers, model_report, models, report
    from qgemm.bench.families import BY_DEFAULT, FAMILIES, family_of, matches

    names = options.names or BY_DEFAULT
    others = {"layers": list(layers.LAYERS), "first_step": list(first_step.CONTENDERS), "host": []}
    others["models"] = models.CASES
    known = [*FAMILIES, *others, *(f"{f}.{case}" for f, cases in others.items() for case in cases)]
    for name in names:
        is_other = family_of(name) in others and any(matches(x, name) for x in known)
        if family_of(name) not in FAMILIES and not is_other:
            raise Error(f"{name!r} is not among {', '.join(known)}{suggestion(name, known)}")
    if not (options.tiny and set(map(family_of, names)) <= {"layers", "models", "first_step"}):
        if not torch.cuda.is_available():
            raise DeviceError("the benchmark needs a GPU and a CUDA build of torch; none was found")
        target_of(torch.cuda.current_device())

    def chosen(family: str) -> list[str]:
        return [x for x in others[family] if any(matches(f"{family}.{x}", name) for name in names)]

    passed = True
    with no_background_jobs():
        if products := [name for name in names if family_of(name) in FAMILIES]:
            passed &= report.run_benchmark(products, options.runs, options.tune_peers, options.json)
        if whole := chosen("layers"):
            passed &= layer_report.run_layers(whole, options.warm, options.profile, options.tiny)
        if "host" in names:
            host.run_host()
    if cases := chosen("models"):  # a model's kernels compile in the background, as a user's do
        flags = options.tune_peers, options.warm, options.profile, options.tiny
        passed &= model_report.run_models(cases, *flags)
    first_step.run_first_step(chosen("first_step"), options.runs, options.tiny)
    return passed
