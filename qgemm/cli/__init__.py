"""The `qgemm` command."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

import qgemm
from qgemm.frontend.problem import MAX_DIMENSION
from qgemm.planner.blueprint import SCHEDULERS, SCHEDULES
from qgemm.planner.search import Pins

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The built-in epilogues that need nothing but the operands.
_EPILOGUES = (
    "linear", "relu", "squared_relu", "gelu", "gelu_tanh", "silu",
    "swiglu", "geglu", "reglu", "clamped_swiglu",
)  # fmt: skip


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) > MAX_DIMENSION:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**30")
    return int(text)


def _count(text: str) -> int:
    if _size(text) == 0:
        raise argparse.ArgumentTypeError("it needs to be at least 1")
    return int(text)


def _pair(text: str) -> tuple[int, int]:
    parts = text.replace(",", "x").split("x")
    if len(parts) != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form MxN, such as 128x256")
    return _count(parts[0]), _count(parts[1])


def _add_plan(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("product").add_argument
    add(
        "--m",
        type=_size,
        required=True,
        help="rows: in all for --varlen m, the capacity for masked",
    )
    add("--n", type=_size, required=True)
    add("--k", type=_size, required=True, help="in all for --varlen k")
    add("--batch", "--groups", type=_size, dest="groups", help="the number of batches or groups")
    add("--dtype", choices=("bf16", "fp16"), default="bf16")
    add("--out-dtype", choices=_DTYPES)
    add("--a-layout", choices=("row", "col"), help="default: row, or col for --varlen k")
    add("--b-layout", choices=("row", "col"), help="default: col, or row for --varlen k")
    add("--out-layout", choices=("row", "col"), default="row")
    add(
        "--epilogue",
        choices=_EPILOGUES,
        default="linear",
        metavar="NAME",
        help=", ".join(_EPILOGUES),
    )
    add("--symmetric", action="store_true")
    add("--varlen", choices=("m", "k", "masked"))
    add("--expected-rows", type=_size, help="of a masked group")
    add("--gather", action="store_true")
    add("--scatter", action="store_true")
    add = parser.add_argument_group("pins").add_argument
    add("--tile", type=_pair, metavar="MxN")
    add("--cluster", type=_pair, metavar="MxN")
    add("--schedule", choices=SCHEDULES)
    add("--scheduler", choices=SCHEDULERS)
    for pin in ("--stages", "--split-k", "--swizzle", "--max-sms"):
        add(pin, type=_count)
    parser.add_argument("--target", default="h100", help="h100 or h200")
    parser.add_argument("--json", action="store_true", help="print what Plan.to_json gives")
    parser.set_defaults(run=_plan)


def _meta_tensors(options: argparse.Namespace) -> dict[str, Any]:
    varlen, groups, (m, n, k) = options.varlen, options.groups, (options.m, options.n, options.k)
    if varlen and groups is None:
        raise qgemm.SpecError(f"--varlen {varlen} needs --groups")
    if (groups or 1) * max(m * k, k * n, m * n) >= 2**60:
        raise qgemm.SpecError("the tensors would have 2**60 elements or more")

    def matrix(batched: bool, rows: int, columns: int, layout: str) -> torch.Tensor:
        batch = (groups,) if batched and groups is not None else ()
        shape = (rows, columns) if layout == "row" else (columns, rows)
        tensor = torch.empty(*batch, *shape, dtype=_DTYPES[options.dtype], device="meta")
        return tensor if layout == "row" else tensor.mT

    def indices(length: int) -> torch.Tensor:
        return torch.empty(length, dtype=torch.int32, device="meta")

    a_layout, b_layout = ("col", "row") if varlen == "k" else ("row", "col")
    tensors: dict[str, Any] = {
        "a": matrix(varlen in (None, "masked"), m, k, options.a_layout or a_layout),
        "b": matrix(varlen != "k", k, n, options.b_layout or b_layout),
        "expected_rows": options.expected_rows,
    }
    if varlen:
        tensors["counts" if varlen == "masked" else "offs"] = indices(groups)
    if options.gather:
        tensors["a_index"] = indices(k if varlen == "k" else m)
    return tensors


def _plan(options: argparse.Namespace) -> None:
    described = {
        "out_layout": options.out_layout,
        "out_dtype": _DTYPES.get(options.out_dtype),
        "epilogue": getattr(qgemm.epilogues, options.epilogue),
        **{name: getattr(options, name) for name in ("varlen", "gather", "symmetric")},
    }
    spec, tensors = qgemm.Spec(**described, scatter=options.scatter), _meta_tensors(options)
    if options.scatter:
        tensors["out"] = qgemm.matmul(qgemm.Spec(**described), tensors)
        tensors["out_index"] = torch.empty(options.m, dtype=torch.int32, device="meta")
    pins = {field.name: getattr(options, field.name) for field in fields(Pins)}
    plan = qgemm.plan(spec, tensors, options.target, **pins)
    print(plan.to_json() if options.json else plan.explain())


def _bench(options: argparse.Namespace) -> None:
    from qgemm.bench.report import run_benchmark

    run_benchmark(options.families, options.runs, options.tune_peers, options.json)


def _demo(options: argparse.Namespace) -> None:
    from qgemm.demo import run_demo

    run_demo()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="qgemm", description=qgemm.__doc__)
    parser.add_argument("--version", action="version", version=f"qgemm {qgemm.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_plan(commands.add_parser("plan", help="show how a product would run; needs no GPU"))
    bench = commands.add_parser("bench", help="time qgemm beside torch, and quack if installed")
    bench.add_argument(
        "families",
        nargs="*",
        metavar="FAMILY",
        help="dense, skinny, swiglu, fused, symmetric, moe, fp8, narrow, skewed, masked or "
        "combine; by default all",
    )
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    bench.add_argument("--runs", type=_count, default=3, help="report the median of this many")
    bench.add_argument(
        "--tune-peers", action="store_true", help="autotune quack too; takes minutes"
    )
    bench.set_defaults(run=_bench)
    commands.add_parser("demo", help="plan, compile and run one product").set_defaults(run=_demo)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (qgemm.Error, OSError) as error:
        print(f"qgemm: {error}", file=sys.stderr)
        return 1
    return 0
