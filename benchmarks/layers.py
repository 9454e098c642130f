"""The same as `qgemm bench layers`, or `qgemm bench layers.CASE ...`."""

import argparse

from qgemm.cli import bench, main

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="*", metavar="CASE")
bench.add_layer_options(parser)
options = vars(parser.parse_args())
names = [f"layers.{case}" for case in options.pop("cases")] or ["layers"]
raise SystemExit(main(["bench", *names, *(f"--{flag}" for flag, on in options.items() if on)]))
