"""Which of a product's sizes count its tokens, and the kernels that other counts would take."""

from typing import Any

import numpy as np

from qgemm.lowering.problem import Problem
from qgemm.planner.config.kernel import KernelConfig
from qgemm.planner.cost import forecast
from qgemm.planner.cost.grid import Workload
from qgemm.planner.features import Array
from qgemm.planner.pins import Pins
from qgemm.planner.portfolio import (
    PortfolioKey,
    portfolio_for,
    portfolio_key,
    portfolio_of,
    tokens_along_k,
)
from qgemm.planner.search import workload
from qgemm.planner.target import Target

MOST_TOKENS = 16384
_LADDER = np.unique(np.geomspace(1, MOST_TOKENS, 160).round())


def token_sizes(problem: Problem) -> tuple[str, ...]:
    """Fields of the problem."""
    if problem.expected_rows is not None:
        return ("expected_rows",)
    if tokens_along_k(problem.desc):
        return ("k",)
    return ("m", "n") if problem.desc.symmetric else ("m",)


def choices(
    problem: Problem, target: Target, sizes: tuple[str, ...], counts: Array
) -> list[KernelConfig]:
    """What `make_plan` picks for each count, if nothing else about the problem changes."""
    row: Any = counts[None].astype(float)
    work = workload(problem)._replace(**dict.fromkeys(sizes, row))
    return fastest(portfolio_key(problem, target, Pins()), work, len(counts))


def fastest(key: PortfolioKey, work: Workload, alternatives: int = 1) -> list[KernelConfig]:
    """Of a portfolio without pins: one for each of the alternative sizes in `work`."""
    pool = portfolio_of(key)
    us = forecast(key.desc, pool.features, work, key.target, key.target.sms).us
    return [pool.entries[row].config for row in np.broadcast_to(us.argmin(axis=0), alternatives)]


def distances(problem: Problem, target: Target) -> dict[KernelConfig, float]:
    """For each kernel of the portfolio, the factor from this token count to one that it serves."""
    sizes = token_sizes(problem)
    tokens = max(getattr(problem, sizes[0]), 1)
    factors = np.maximum(_LADDER / tokens, tokens / _LADDER)
    found = dict.fromkeys(portfolio_for(problem, target, Pins()).configs, float(factors.max()))
    for config, factor in zip(choices(problem, target, sizes, _LADDER), factors, strict=True):
        found[config] = min(found[config], float(factor))
    return found
