"""The few kernels that serve a product at every token count, so that a server seldom compiles.

They follow from the product's other sizes and the target alone, so a size gets the same plan, and
the same bits, in every process.
"""

from functools import lru_cache

import numpy as np

from qgemm.frontend.call import SCALE_KEYS
from qgemm.lowering.problem import GemmDesc, Problem
from qgemm.planner.cost import Workload, forecast
from qgemm.planner.features import Array
from qgemm.planner.pins import Pins
from qgemm.planner.search import Candidates, Needs, legal_candidates, needs, usable_sms, workload
from qgemm.planner.target import Target
from qgemm.values import round_up

MAX_KERNELS = 24
# The token counts to serve: any at all, but powers of two are the commonest.
_TOKENS = np.array([[1, *[8 << i for i in range(12)], *np.geomspace(20, 16384, 115).round()]])
_WEIGHTS = np.array([2] * 13 + [1] * 115)
# A symmetric result is as wide as a layer, not as a batch.
_WIDTHS = np.array([[factor << power for power in range(7, 13) for factor in (2, 3)]])
_K_BITS = 4  # of a fixed K, that tell portfolios apart
_WORTH_A_KERNEL = 0.01  # the least that one must lower the summed regret


def kernel_budget(desc: GemmDesc) -> int:
    """The size of a portfolio, such that all token counts together take at most MAX_KERNELS.

    A single row makes a column-major tensor row-major, which is one more kernel. The token count
    also decides whether a column-major output or `Tile` is aligned, which doubles the rest.
    """
    if any(s.order == "col" for s in desc.storages[2:] if s.name not in SCALE_KEYS):
        return MAX_KERNELS // 2 - 1
    return MAX_KERNELS - (desc.storage["a"].order == "col")


def tokens_along_k(desc: GemmDesc) -> bool:
    """As in a weight's gradient, where neither operand has K contiguous."""
    return desc.varlen == "k" or (desc.storage["a"].order, desc.storage["b"].order) == (
        "col",
        "row",
    )


def portfolio_for(problem: Problem, target: Target, pins: Pins) -> Candidates:
    along_k, k = tokens_along_k(problem.desc), problem.k
    fixed = workload(problem)._replace(
        m=problem.m if along_k else None,
        n=None if problem.desc.symmetric and not along_k else problem.n,
        k=None if along_k else round_up(k, 1 << max(k.bit_length() - _K_BITS, 0)),
        expected_rows=None,
    )
    return _portfolio(problem.desc, target, pins, needs(problem, target, pins), fixed)


@lru_cache(maxsize=4096)
def _portfolio(
    desc: GemmDesc, target: Target, pins: Pins, needs: Needs, fixed: Workload
) -> Candidates:
    pool = legal_candidates(desc, target, pins, needs)
    ladder, weights = (_WIDTHS, np.ones(_WIDTHS.size)) if fixed.n is None else (_TOKENS, _WEIGHTS)
    ladder = ladder.astype(float)
    if desc.varlen in ("m", "k"):  # every other entry then counts the tokens of one group
        ladder[:, 1::2] = np.minimum(ladder[:, 1::2], 4096) * fixed.batches
    m, n, k = (ladder if size is None else size for size in (fixed.m, fixed.n, fixed.k))
    work, sms = fixed._replace(m=m, n=n, k=k), usable_sms(target, pins)
    times = np.log(forecast(desc, pool.features, work, target, sms, None, pins.split_k).us)
    regret = times - times.min(axis=0)
    rows = _cover((regret + 10 * regret**2) * weights, kernel_budget(desc))
    return Candidates.of([pool.configs[row] for row in rows])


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
