"""Draws the chart of docs/performance.md, and prints its table. It needs matplotlib, and no GPU.

Usage: python benchmarks/chart.py BENCH.json CHART.svg
"""

import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from qgemm.serialization.bench import decode

FAMILIES = ("dense", "skinny", "swiglu", "fused", "symmetric", "moe", "fp8")
MARKERS = {
    "torch": ("s", "#888888"),
    "quack": ("^", "#e69f00"),
    "quack_tuned": ("v", "#d55e00"),
    "qgemm": ("o", "#0072b2"),
}
# From the data sheets of the SXM cards.
BF16_FLOPS_PER_US = 989e6
HBM_BYTES_PER_US = {"H100": 3.35e6, "H200": 4.8e6}
FARTHEST = 4  # times the floor; slower contenders are drawn at the edge

Row = dict[str, Any]


def floor_us(row: Row, gpu: str) -> float:
    """FP8 has twice the rate, and a symmetric product half the work."""
    (bandwidth,) = (rate for name, rate in HBM_BYTES_PER_US.items() if name in gpu)
    rate = BF16_FLOPS_PER_US * (2 if row["case"].startswith(("fp8", "symmetric")) else 1)
    return max(row["flops"] / rate, row["bytes"] / bandwidth)


def print_table(rows: list[Row], gpu: str) -> None:
    print("| case | floor | qgemm | torch | quack | quack, autotuned | best peer / qgemm |")
    print("| --- " * 7 + "|")
    for row in rows:
        times = (row["us"].get(name) for name in ("qgemm", "torch", "quack", "quack_tuned"))
        cells = [f"{us:.1f}" if us else "" for us in (floor_us(row, gpu), *times)]
        print(f"| {' | '.join([row['case'], *cells])} | {row['speedup']:.2f} |")


def draw(rows: list[Row], gpu: str, path: str) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "qgemm", "font.size": 9}
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.2 * len(rows)), layout="constrained")
    for name, (marker, colour) in MARKERS.items():
        timed = [(y, row) for y, row in enumerate(rows) if name in row["us"]]
        ratios = [min(row["us"][name] / floor_us(row, gpu), FARTHEST) for _, row in timed]
        label = name.replace("_tuned", ", autotuned")
        axes.scatter(ratios, [y for y, _ in timed], 26, colour, marker=marker, label=label)
    ticks = {1: "floor", 1.25: "1.25", 1.5: "1.5", 2: "2", 3: "3", FARTHEST: f"{FARTHEST} or more"}
    axes.set(xscale="log", xlim=(1, FARTHEST * 1.05), ylim=(len(rows), -1), axisbelow=True)
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set_xlabel(f"time over the floor on an {gpu}; left is faster")
    axes.minorticks_off()
    axes.grid(color="#e6e6e6")
    figure.legend(loc="outside upper center", ncols=len(MARKERS), frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    source, chart = sys.argv[1:]
    report = decode(Path(source).read_bytes())
    rows = [row for row in report["cases"] if row["case"].split(".")[0] in FAMILIES]
    print_table(rows, report["gpu"])
    draw(rows, report["gpu"], chart)


if __name__ == "__main__":
    main()
