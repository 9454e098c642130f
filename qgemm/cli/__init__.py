"""The `qgemm` command."""

import argparse
import os
import sys
from collections.abc import Sequence

import qgemm
from qgemm.cli import bench, cache, checks, demo, plan, profile, report, tune

_COMMANDS = {
    "plan": ("show how a product would run; needs no GPU", plan.add_options),
    "tune": ("time a product's best plans, and remember the winner", tune.add_options),
    "profile": ("show when each warp role waits and works, and why", profile.add_options),
    "cache": ("show, clear or fill the cache of kernels; needs no GPU", cache.add_options),
    "selftest": ("check a kernel of each family against the reference", checks.add_selftest),
    "stress": ("fuzz, repeat or sanitize kernels", checks.add_stress),
    "bench": ("time qgemm beside torch, and quack if installed", bench.add_options),
    "report": ("check and time this GPU, into one file to send", report.add_options),
    "demo": ("plan, compile and run one product", demo.add_options),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="qgemm", description=qgemm.__doc__)
    parser.add_argument("--version", action="version", version=f"qgemm {qgemm.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (summary, add_options) in _COMMANDS.items():
        add_options(commands.add_parser(name, help=summary, description=summary))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """A command's function returns False if what it checked was wrong."""
    options = _parser().parse_args(arguments)
    try:
        passed = options.run(options) is not False
        sys.stdout.flush()
    except BrokenPipeError:  # as into `head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (qgemm.Error, OSError) as error:
        print(f"qgemm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0 if passed else 1
