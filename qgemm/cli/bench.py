"""`qgemm bench`."""

import argparse
from pathlib import Path

import torch

from qgemm.cli.values import count
from qgemm.errors import DeviceError, Error
from qgemm.runtime.device import target_of
from qgemm.values import suggestion


def add_layer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--warm", action="store_true", help="only compile and check the layers")
    parser.add_argument("--profile", action="store_true", help="list each layer's kernels")
    parser.add_argument("--tiny", action="store_true", help="try small layers on the CPU")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="by default dense, skinny, swiglu, fused, symmetric, moe, fp8, narrow, skewed, "
        "masked, combine, invariant and scaling; on request layers and host",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the products there")
    parser.add_argument("--runs", type=count, default=3, help="report the median of this many")
    parser.add_argument("--tune-peers", action="store_true", help="autotune quack; takes minutes")
    add_layer_options(parser)
    parser.set_defaults(run=_bench)


def _bench(options: argparse.Namespace) -> bool:
    from qgemm.bench import host, layer_report, layers, report
    from qgemm.bench.families import FAMILIES

    names = options.names or list(FAMILIES)
    known = [*FAMILIES, "host", "layers", *(f"layers.{name}" for name in layers.LAYERS)]
    for name in names:
        if name not in known:
            raise Error(f"{name!r} is not among {', '.join(known)}{suggestion(name, known)}")
    if not (options.tiny and all(name.startswith("layers") for name in names)):
        if not torch.cuda.is_available():
            raise DeviceError("the benchmark needs a GPU and a CUDA build of torch; none was found")
        target_of(torch.cuda.current_device())
    if families := [name for name in names if name in FAMILIES]:
        report.run_benchmark(families, options.runs, options.tune_peers, options.json)
    if "host" in names:
        host.run_host()
    chosen = [name for name in layers.LAYERS if {"layers", f"layers.{name}"} & set(names)]
    flags = options.warm, options.profile, options.tiny
    return not chosen or layer_report.run_layers(chosen, *flags)
