"""Fits the cost model's constants to the output of `sweep.py`. It needs no GPU.

Usage: python benchmarks/fit.py SWEEP.jsonl...
Paste the result into `Constants` in qgemm/planner/cost/constants.py, and run `fit_correction.py`.
"""

import fileinput
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import qgemm
from qgemm.planner.arch.registry import candidate
from qgemm.planner.config.kernel import Candidate, TileConfig
from qgemm.planner.cost import Forecast, forecast
from qgemm.planner.cost.constants import CONSTANTS, Constants
from qgemm.planner.features import Array, CostFeatures
from qgemm.planner.search import workload

ABSOLUTE_WEIGHT = 0.3  # the order of a case's plans matters more than their common scale
REGRET_WEIGHT, NEAR_TIE = 6, 0.01  # of how slow the first choice is, with near ties shared
# These hold a constant that the sweep says little about. It has few long epilogues.
PRIORS = np.array([2 if name == "issue_cycles" else 0.1 for name in Constants._fields])
OUTLIER = 0.03
NUDGE, ROUNDS = 1e-3, 20
HEAVY_ROWS, HEAVY_US = 128, 10
# Heavy products seldom come alone, so the GPU is mostly at its power limit. At 0.75, one best plan
# in 70 would be over 8% off on a rested GPU.
THROTTLED_WEIGHT = 0.6
REVISION = 1  # of the kernels. Raise it after a change that moves many times by a few percent.


class Case(NamedTuple):
    name: str
    plan: qgemm.Plan  # for its problem and target
    candidates: list[Candidate]
    us: Array
    placed: Array  # whether each was, when it was timed
    throttled_us: Array | None = None  # at the power limit, where `us` is of a rested GPU
    is_current: bool = True  # or of an earlier revision
    swizzles: Array | None = None  # a column of those that they had, if the sweep says

    @property
    def typical_us(self) -> Array:
        """A weighted geometric mean of the two, at the level of the rested times."""
        if self.throttled_us is None:
            return self.us
        slowing = np.log(self.throttled_us / self.us)
        return self.us * np.exp((slowing - slowing.mean()) * THROTTLED_WEIGHT)


def is_heavy(plan: qgemm.Plan) -> bool:
    """Whether such products, one after another, hold a GPU at its power limit."""
    return plan.problem.m >= HEAVY_ROWS and plan.estimate.modelled_us >= HEAVY_US


def read_case(line: str) -> Case:
    row = json.loads(line)
    plan = qgemm.Plan.from_json(row["plan"])
    tilings = map(TileConfig.from_lists, row["tilings"])
    timed = [candidate(plan.problem.desc, tiling, plan.target) for tiling in tilings]
    placed = row.get("placed", [False] * len(timed))  # older sweeps do not say
    throttled = np.array(row["throttled_us"]) if row.get("throttled_us") else None
    us, is_current = np.array(row["us"]), row.get("revision", 0) == REVISION
    swizzles = np.array(row["swizzles"])[:, None] if "swizzles" in row else None
    return Case(row["case"], plan, timed, us, np.array(placed), throttled, is_current, swizzles)


def read_cases(paths: list[str], wanted: Callable[[str], bool] = bool) -> list[Case]:
    """Those whose names are wanted. A path may end in `.bz2`."""
    with fileinput.input(paths, openhook=fileinput.hook_compressed, encoding="utf-8") as lines:
        return [read_case(line) for line in lines if wanted(json.loads(line)["case"])]


class Sweep:
    """The measured plans of all cases, end to end. Cases of one kind share a forecast."""

    def __init__(self, cases: list[Case]) -> None:
        kinds = defaultdict(list)
        for case in cases:
            problem, target = case.plan.problem, case.plan.target
            has_bands = case.swizzles is not None
            kinds[problem.desc, target, problem.batches, problem.expected_rows, has_bands] += [case]
        self.cases = [case for kind in kinds.values() for case in kind]
        self._forecasts = [self._joined(kind) for kind in kinds.values()]
        self._counts = np.array([len(case.us) for case in self.cases])
        self.starts = np.cumsum(self._counts) - self._counts
        self.us = np.concatenate([case.us for case in self.cases])

    @staticmethod
    def _joined(kind: list[Case]) -> Callable[..., Forecast]:
        each = [workload(case.plan.problem) for case in kind for _ in case.us]
        names = "m", "n", "k", "straddles"
        sizes = {name: np.array([[getattr(work, name)] for work in each]) for name in names}
        features = CostFeatures.of([x for case in kind for x in case.candidates])
        bands = None if kind[0].swizzles is None else np.concatenate([x.swizzles for x in kind])
        desc, target = kind[0].plan.problem.desc, kind[0].plan.target
        work = each[0]._replace(**sizes)
        return partial(forecast, desc, features, work, target, target.sms, bands)

    def predict(self, constants: Constants) -> Array:
        return np.concatenate([x(constants=constants).modelled_us[:, 0] for x in self._forecasts])

    def by_case(self, reduction: np.ufunc, values: Array) -> Array:
        return np.repeat(reduction.reduceat(values, self.starts), self._counts)

    def residuals(self, logarithms: Array) -> Array:
        """Plans count by how near the best they are, by the clock or by the model."""
        predicted = self.predict(Constants(*np.exp(logarithms)))
        error = np.log(predicted / self.us)
        near = np.maximum(*(self.by_case(np.minimum, x) / x for x in (self.us, predicted))) ** 4
        common = self.by_case(np.add, error * near) / self.by_case(np.add, near)
        odds = (self.by_case(np.minimum, predicted) / predicted) ** (1 / NEAR_TIE)
        regret = np.log(self.us / self.by_case(np.minimum, self.us))
        expected = np.add.reduceat(odds * regret / self.by_case(np.add, odds), self.starts)
        prior = PRIORS * (logarithms - np.log(CONSTANTS))
        misfit = (error - (1 - ABSOLUTE_WEIGHT) * common) * near
        return np.concatenate([prior, misfit, REGRET_WEIGHT * expected])


def fit(sweep: Sweep) -> Constants:
    """Gauss-Newton on the constants' logarithms, with outliers weighted down."""
    logarithms = np.log(CONSTANTS)
    for _ in range(ROUNDS):
        errors = sweep.residuals(logarithms)
        nudged = [sweep.residuals(logarithms + NUDGE * axis) for axis in np.eye(len(logarithms))]
        weights = 1 / np.sqrt(1 + np.abs(errors) / OUTLIER)
        slopes = ((np.array(nudged) - errors) / NUDGE * weights).T
        logarithms -= np.clip(np.linalg.lstsq(slopes, errors * weights)[0], -0.5, 0.5) / 2
    return Constants(*np.exp(logarithms))


def main() -> None:
    sweep = Sweep(read_cases(sys.argv[1:]))
    constants = fit(sweep)
    predictions = np.split(sweep.predict(constants), sweep.starts[1:])
    for case, predicted in zip(sweep.cases, predictions, strict=True):
        first = predicted.argmin()
        print(
            f"{case.name}: the first choice is {case.us[first] / case.us.min() - 1:.1%} off the "
            f"best, predicted {predicted[first]:.1f} us, measured {case.us[first]:.1f}"
        )
    for name, value in constants._asdict().items():
        print(f"{name} = {value:.3g}")


if __name__ == "__main__":
    main()
