"""Fits the cost model's constants to the output of `sweep.py`. It needs no GPU.

Usage: python benchmarks/fit.py SWEEP.jsonl...
Paste the result into `Constants` in qgemm/planner/cost.py.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

import qgemm
from qgemm.planner.cost import CONSTANTS, Constants, forecast
from qgemm.planner.features import Array, CostFeatures
from qgemm.planner.search import workload

ABSOLUTE_WEIGHT = 0.3  # the order of a case's plans matters more than their common scale
PRIOR_WEIGHT = 0.03  # holds a constant that the sweep says little about
OUTLIER = 0.03
NUDGE, ROUNDS = 1e-3, 14


class Measured(NamedTuple):
    plan: qgemm.Plan
    features: CostFeatures
    us: Array

    def predict(self, constants: Constants) -> Array:
        problem, target = self.plan.problem, self.plan.target
        made = forecast(
            problem.desc, self.features, workload(problem), target, target.sms, constants=constants
        )
        return made.us[:, 0]


def read(paths: list[str]) -> dict[str, Measured]:
    rows = defaultdict(list)
    for path in paths:
        for row in map(json.loads, Path(path).read_text().splitlines()):
            rows[f"{Path(path).stem} {row['case']}"].append(
                (qgemm.Plan.from_json(row["plan"]), row["us"])
            )
    return {
        name: Measured(
            runs[0][0],
            CostFeatures.of([p.config for p, _ in runs]),
            np.array([us for _, us in runs]),
        )
        for name, runs in rows.items()
    }


def residuals(cases: list[Measured], logarithms: Array) -> Array:
    parts = [PRIOR_WEIGHT * (logarithms - np.log(CONSTANTS))]
    for case in cases:
        error = np.log(case.predict(Constants(*np.exp(logarithms))) / case.us)
        parts.append(
            (error - (1 - ABSOLUTE_WEIGHT) * error.mean()) * (case.us.min() / case.us) ** 2
        )
    return np.concatenate(parts)


def fit(cases: list[Measured]) -> Constants:
    """Gauss-Newton on the constants' logarithms, with outliers weighted down."""
    logarithms = np.log(CONSTANTS)
    for _ in range(ROUNDS):
        errors = residuals(cases, logarithms)
        nudged = [residuals(cases, logarithms + NUDGE * axis) for axis in np.eye(len(logarithms))]
        weights = 1 / np.sqrt(1 + np.abs(errors) / OUTLIER)
        slopes = ((np.array(nudged) - errors) / NUDGE * weights).T
        logarithms -= np.clip(np.linalg.lstsq(slopes, errors * weights)[0], -0.5, 0.5) / 2
    return Constants(*np.exp(logarithms))


def main() -> None:
    cases = read(sys.argv[1:])
    constants = fit(list(cases.values()))
    for name, case in cases.items():
        predicted = case.predict(constants)
        first = predicted.argmin()
        print(
            f"{name}: the first choice is {case.us[first] / case.us.min() - 1:.1%} off the best, "
            f"predicted {predicted[first]:.1f} us, measured {case.us[first]:.1f}"
        )
    for name, value in constants._asdict().items():
        print(f"{name} = {value:.3g}")


if __name__ == "__main__":
    main()
