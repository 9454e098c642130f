"""The few kernels that serve a product at every token count, so that a server seldom compiles.

They follow from the product's other sizes and the target alone, so a size gets the same plan, and
the same bits, in every process.
"""

from typing import NamedTuple

import numpy as np

from qgemm.frontend.call import SCALE_KEYS
from qgemm.lowering.problem import GemmDesc, Problem
from qgemm.planner.cost import forecast
from qgemm.planner.cost.grid import Workload
from qgemm.planner.features import Array
from qgemm.planner.pins import Pins
from qgemm.planner.search import Candidates, Needs, legal_candidates, needs, usable_sms, workload
from qgemm.planner.target import Target
from qgemm.values import BoundedCache, ceil_div, round_up

MAX_KERNELS = 24
# The token counts to serve: any at all, but powers of two are the commonest. The best kernel
# changes most often between 128 and 4,096.
_RANGES = (20, 128, 16), (128, 4096, 84), (4096, 16384, 15)
_ANY = np.concatenate([np.geomspace(*x, endpoint=False).round() for x in _RANGES])
_TOKENS = np.array([1, *[8 << i for i in range(12)], *_ANY])
_WEIGHTS = np.array([2] * 13 + [1] * _ANY.size)
# A symmetric result, or a weight's gradient, has as many rows as a layer is wide.
_WIDTHS = np.array([factor << power for power in range(7, 13) for factor in (2, 3)], float)
_DEPTHS = np.array([256, 1024, 4096, 16384], float)  # where K is not fixed either
_K_BITS = 4  # of a fixed K, that tell portfolios apart
_WORTH_A_KERNEL = 0.01  # the least that one must lower the summed regret
_CONFIGS_AT_ONCE = 120  # larger arrays leave the CPU's cache, and malloc maps fresh pages for each


class PortfolioKey(NamedTuple):
    """All that a portfolio follows from."""

    desc: GemmDesc
    target: Target
    pins: Pins
    needs: Needs
    fixed: Workload  # with None for each size that varies


known_portfolios: BoundedCache[Candidates] = BoundedCache()


def kernel_budget(desc: GemmDesc) -> int:
    """The size of a portfolio, such that all token counts together take at most MAX_KERNELS.

    A single row makes a column-major tensor row-major, which is one more kernel. The token count
    also decides whether a column-major output or `Tile` is aligned, which doubles the rest.
    """
    fixed = (*SCALE_KEYS, *["b2"] * desc.has_second_product)
    if any(s.order == "col" for s in desc.storages[2:] if s.name not in fixed):
        return MAX_KERNELS // 2 - 1
    return MAX_KERNELS - (desc.storage["a"].order == "col")


def tokens_along_k(desc: GemmDesc) -> bool:
    """As in a weight's gradient. Unless K is ragged, such a portfolio also serves every m."""
    orders = desc.storage["a"].order, desc.storage["b"].order
    return desc.varlen == "k" or (desc.varlen is None and orders == ("col", "row"))


def portfolio_for(problem: Problem, target: Target, pins: Pins) -> Candidates:
    return portfolio_of(portfolio_key(problem, target, pins))


def portfolio_of(key: PortfolioKey) -> Candidates:
    return known_portfolios.get(key) or known_portfolios.keep(key, _search(*key))


def portfolio_key(problem: Problem, target: Target, pins: Pins) -> PortfolioKey:
    desc, k = problem.desc, problem.k
    fixed = workload(problem)._replace(
        m=problem.m if desc.varlen == "k" else None,
        n=None if desc.symmetric and desc.varlen != "k" else problem.n,
        k=None if tokens_along_k(desc) else round_up(k, 1 << max(k.bit_length() - _K_BITS, 0)),
        batches=max(problem.batches, 1),
        expected_rows=None,
    )
    return PortfolioKey(desc, target, pins, needs(problem, target, pins), fixed)


def _sizes_to_serve(desc: GemmDesc, fixed: Workload) -> tuple[Workload, Array]:
    """Fills in the sizes that are None with rows of alternatives, and weighs those."""
    tokens, weights = _TOKENS.copy(), _WEIGHTS
    if desc.varlen in ("m", "k"):  # every other entry then counts the tokens of one group
        tokens[1::2] = np.minimum(tokens[1::2], 4096) * fixed.batches
    if desc.varlen == "k":
        return fixed._replace(k=tokens), weights
    widths, depths = (x.ravel() for x in np.meshgrid(_WIDTHS, _DEPTHS))
    if fixed.n is None:
        m, k = (widths, depths) if fixed.k is None else (_WIDTHS, fixed.k)
        return fixed._replace(m=m, n=m, k=k), np.ones(m.size)
    if fixed.k is None:
        m, k = np.r_[tokens, widths], np.r_[np.resize(_DEPTHS[1:3], tokens.size), depths]
        return fixed._replace(m=m, k=k), np.r_[weights, np.full(widths.size, 4)]
    return fixed._replace(m=tokens), weights


def _search(
    desc: GemmDesc, target: Target, pins: Pins, needs: Needs, fixed: Workload
) -> Candidates:
    pool, sms = legal_candidates(desc, target, pins, needs), usable_sms(target, pins)
    work, weights = _sizes_to_serve(desc, fixed)
    times = np.empty((len(pool.entries), len(weights)))
    parts = ceil_div(len(pool.entries), _CONFIGS_AT_ONCE)
    for first in range(parts):  # each samples the whole pool, so few of it are near its fastest
        part = pool.features.take(slice(first, None, parts))
        times[first::parts] = np.log(forecast(desc, part, work, target, sms, None, pins.split_k).us)
    regret = np.full((len(pool.configs), len(weights)), np.inf)
    np.minimum.at(regret, pool.kernels, times - times.min(axis=0))  # with its best trim
    chosen = _cover((regret + 10 * regret**2) * weights, kernel_budget(desc))
    return Candidates.of([pool.entries[i] for i in np.flatnonzero(np.isin(pool.kernels, chosen))])


def _cover(loss: Array, budget: int) -> list[int]:
    """The rows that leave the least loss in each column: greedy picks, then swaps."""
    useful = np.flatnonzero(loss.min(axis=1) < 0.2)
    loss = loss[useful]

    def remaining(rows: list[int]) -> Array:
        return loss[rows].min(axis=0, initial=np.inf)

    def best_addition(rows: list[int]) -> int:
        return int(np.minimum(loss, remaining(rows)).sum(axis=1).argmin())

    chosen: list[int] = []
    while len(chosen) < budget:
        more = [*chosen, best_addition(chosen)]
        if remaining(chosen).sum() - remaining(more).sum() < _WORTH_A_KERNEL:
            break
        chosen = more
    for _ in range(2 * len(chosen)):
        chosen = [*chosen[1:], best_addition(chosen[1:])]
    return sorted({int(useful[chosen[i]]) for i in loss[chosen].argmin(axis=0)})
