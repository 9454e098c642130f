"""The values that flags take, and tables for the terminal."""

import argparse
from collections.abc import Sequence

from qgemm.lowering.problem import MAX_DIMENSION
from qgemm.planner.report.explain import aligned_lines
from qgemm.planner.target import TARGETS, find_target

TARGET_NAMES = ", ".join(TARGETS)


def size(text: str) -> int:
    if not text.isdecimal() or int(text) > MAX_DIMENSION:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**30")
    return int(text)


def count(text: str) -> int:
    if size(text) == 0:
        raise argparse.ArgumentTypeError("it needs to be at least 1")
    return int(text)


def pair(text: str) -> tuple[int, int]:
    parts = text.replace(",", "x").split("x")
    if len(parts) != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form MxN, such as 128x256")
    return count(parts[0]), count(parts[1])


def add_targets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        action="extend",
        nargs="+",
        metavar="NAME",
        help=f"one or more of {TARGET_NAMES}, or all; default: h100",
    )


def targets(options: argparse.Namespace) -> list[str]:
    names = [name for words in options.target or ["h100"] for name in words.split(",")]
    found = (TARGETS if name == "all" else [find_target(name).name] for name in names)
    return list(dict.fromkeys(name for group in found for name in group))


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    return "\n".join(aligned_lines(rows, right))
