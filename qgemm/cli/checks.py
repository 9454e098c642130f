"""`qgemm selftest` and `qgemm stress`."""

import argparse

from qgemm.cli.values import TARGET_NAMES, count, size
from qgemm.testing.families import families
from qgemm.testing.fuzz import run_fuzzer
from qgemm.testing.graph_fuzz import run_graph_fuzzer
from qgemm.testing.repeat import run_repeats
from qgemm.testing.sanitize import run_sanitizer
from qgemm.testing.selftest import run_selftest
from qgemm.testing.session import Session

_TOOLS = ("memcheck", "racecheck", "synccheck")


def _add_patterns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="NAME",
        help="only the families whose names hold one of these",
    )


def _add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", help=f"{TARGET_NAMES}; by default the local GPU. For another, nothing runs"
    )


def _add_limits(parser: argparse.ArgumentParser, seconds: int, what: str, jobs: str) -> None:
    parser.add_argument(
        "--timeout",
        type=count,
        default=seconds,
        metavar="SECONDS",
        help=f"for {what}; default: {seconds}",
    )
    parser.add_argument("--jobs", type=count, metavar="N", help=jobs)


def add_selftest(parser: argparse.ArgumentParser) -> None:
    _add_patterns(parser)
    _add_target(parser)
    _add_limits(parser, 60, "each family", "processes that compile; default: one for each core")
    parser.add_argument("--list", action="store_true", help="only print the families' names")
    parser.set_defaults(run=_selftest)


def _selftest(options: argparse.Namespace) -> bool:
    if not options.list:
        return run_selftest(options.target, options.patterns, options.timeout, options.jobs)
    for family in families(Session.open(options.target).target, options.patterns):
        print(family.name)
    return True


def add_stress(parser: argparse.ArgumentParser) -> None:
    tools = parser.add_subparsers(required=True, metavar="TOOL")

    fuzz = tools.add_parser("fuzz", help="random kernels on random cases, against the reference")
    fuzz.add_argument("--seed", type=size, default=0, help="of the first kernel; default: 0")
    fuzz.add_argument("--kernels", type=count, default=305, metavar="N", help="default: 305")
    which = fuzz.add_mutually_exclusive_group().add_argument
    which("--cases", type=count, default=17, metavar="N", help="for each kernel; default: 17")
    which("--case", type=size, metavar="NUMBER", help="only this one")
    _add_target(fuzz)
    _add_limits(fuzz, 90, "a compilation or a case", "processes; default: one for each core")
    fuzz.set_defaults(run=_fuzz)

    graphs = tools.add_parser("graphs", help="random programs through the torch.compile backend")
    graphs.add_argument("--seed", type=size, default=0, help="of the first program; default: 0")
    graphs.add_argument("--programs", type=count, default=500, metavar="N", help="default: 500")
    graphs.add_argument(
        "--code-every",
        type=count,
        default=5,
        metavar="N",
        help="Inductor generates code for every Nth, and the rest run eagerly; default: 5",
    )
    _add_limits(graphs, 300, "each program", "processes; default: one for each core")
    graphs.set_defaults(run=_graphs)

    repeat = tools.add_parser("repeat", help="one launch of each family, for the same bits")
    _add_patterns(repeat)
    repeat.add_argument("--repeats", type=count, default=10_000, metavar="N", help="default: 10000")
    _add_limits(repeat, 120, "each family", "processes that share the GPU; default: 1")
    repeat.set_defaults(run=lambda o: run_repeats(o.patterns, o.repeats, o.timeout, o.jobs))

    sanitize = tools.add_parser("sanitize", help="each family under compute-sanitizer")
    _add_patterns(sanitize)
    sanitize.add_argument("--tool", action="append", choices=_TOOLS, help="default: all three")
    sanitize.add_argument(
        "--barriers", type=count, default=1024, metavar="N", help="that it tracks; default: 1024"
    )
    _add_limits(sanitize, 1200, "each process", "processes; default: one for each tool")
    sanitize.set_defaults(
        run=lambda o: run_sanitizer(o.patterns, o.tool or _TOOLS, o.timeout, o.barriers, o.jobs)
    )


def _graphs(options: argparse.Namespace) -> bool:
    seeds = range(options.seed, options.seed + options.programs)
    return run_graph_fuzzer(seeds, options.code_every, options.timeout, options.jobs)


def _fuzz(options: argparse.Namespace) -> bool:
    seeds = range(options.seed, options.seed + options.kernels)
    numbers = range(options.cases) if options.case is None else [options.case]
    return run_fuzzer(options.target, seeds, numbers, options.timeout, options.jobs)
